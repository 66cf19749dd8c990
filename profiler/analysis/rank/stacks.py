"""Time by module and by source line, where Python stacks were recorded."""

import re
from dataclasses import dataclass, field

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.device import heaviest
from profiler.analysis.rank.nesting import CallTree
from profiler.analysis.summary import CodeTime
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import Ints
from profiler.user_code import is_user_code

_FRAME = re.compile(r"(.+\.py)\((\d+)\): (.+)")
_MAX_ROWS = 300


@dataclass
class CodeTimes:
    modules: list[CodeTime] = field(default_factory=list)
    sources: list[CodeTime] = field(default_factory=list)
    operator_sources: dict[int, str] = field(default_factory=dict)


def summarise_stacks(activity: Activity) -> CodeTimes:
    table, host = activity.table, activity.host
    is_python = table.of_kind(Kind.PYTHON)
    if not is_python.any():
        return CodeTimes()
    top = host.outermost(host.kind == Kind.OPERATOR)
    device = activity.device_time[top]

    modules = CallTree(table, is_python & table.named(classify.is_module_call))
    in_modules = modules.roll_up(modules.enclosing(host.start[top]), device)
    module_times = _add_up(
        [name.removeprefix(classify.MODULE_PREFIX) for name in table.names], modules.name, modules.duration, in_modules
    )

    places = [_user_place(name) for name in table.names]
    frames = CallTree(table, is_python & table.named(_user_place))
    frame = frames.enclosing(host.start)
    is_placed = frame >= 0
    placed = top[is_placed[top]]
    source_times = _add_up(places, frames.name[frame[placed]], host.duration[placed], device[is_placed[top]])
    busiest = heaviest(host.name[is_placed], frames.name[frame[is_placed]], host.duration[is_placed])
    return CodeTimes(module_times, source_times, {operator: places[name] for operator, name in busiest.items()})


def _user_place(name: str) -> str:
    frame = _FRAME.fullmatch(name)
    if frame is None or not is_user_code(frame[1]):
        return ""
    return f"{frame[1]}:{frame[2]} in {frame[3]}"


def _add_up(labels: list[str], name: Ints, host: Ints, device: Ints) -> list[CodeTime]:
    count, host_us, device_us = (
        np.bincount(name, weights, len(labels)) for weights in (None, host / 1e3, device / 1e3)
    )
    order = [at for at in np.argsort(-(host_us + device_us))[:_MAX_ROWS] if count[at]]
    return [
        CodeTime(labels[at], int(count[at]), round(float(host_us[at]), 3), round(float(device_us[at]), 3))
        for at in order
    ]
