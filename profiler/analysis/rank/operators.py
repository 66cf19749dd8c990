"""Operators by name and by input shape."""

from typing import Any

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.operator_costs import cost_of
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Operator, OperatorShape
from profiler.trace.classify import HEAVY_KINDS, Kind, operator_kind
from profiler.trace.table import ARGUMENTS_MARK, Ints

MAX_SHAPES = 500


def shape_text(text: bytes) -> str:
    return b"".join(text.partition(ARGUMENTS_MARK)[0].split()).decode(errors="replace").replace(",", ", ")


def group(keys: Ints, limit: int) -> tuple[Ints, Ints]:
    """The distinct keys, and each key's index among them. Without a sort where the keys are few enough."""
    if limit > 1 << 22:
        return np.unique(keys, return_inverse=True)
    is_used = np.zeros(limit, bool)
    is_used[keys] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.int32) - 1)[keys]


def summarise_operators(
    activity: Activity, windows: StepWindows, sources: dict[int, str]
) -> tuple[list[Operator], list[OperatorShape], float]:
    """Also returns the floating-point operations of one step."""
    table, host = activity.table, activity.host
    width = len(table.texts)
    keys, index = group(host.name.astype(np.int64) * width + table.dims[host.rows], len(table.names) * width)
    name, dims = np.divmod(keys, width)
    # An operator that calls its own overload would otherwise count that time twice.
    is_outer = (host.parent < 0) | (host.name[host.parent] != host.name)
    count = np.bincount(index, minlength=len(keys))
    self_host = np.bincount(index, activity.self_time, len(keys)) / 1e3
    total_host = np.bincount(index, host.duration * is_outer, len(keys)) / 1e3
    device = self_device = np.zeros(len(keys))
    if activity.has_device:
        device = np.bincount(index, activity.device_time * is_outer, len(keys)) / 1e3
        is_owned = activity.launching_operator >= 0
        self_device = (
            np.bincount(
                index[activity.launching_operator[is_owned]], table.duration[activity.device_rows[is_owned]], len(keys)
            )
            / 1e3
        )
    # One such operator can lie inside another, as attention's do, and as any does under autocast. It counts once.
    is_heavy = table.name_flags(lambda name: operator_kind(name) in HEAVY_KINDS)
    does_work = np.zeros(len(host), bool)
    does_work[host.outermost(is_heavy[host.name])] = True
    working, flops = np.bincount(index, does_work, len(keys)), np.zeros(len(keys))
    for at in np.flatnonzero(working).tolist():
        cost = cost_of(table.names[name[at]], table.texts[dims[at]])
        flops[at] = cost.flops * working[at] if cost else 0
    flops[~np.isfinite(flops)] = 0
    measured = np.bincount(index, does_work & (table.start < windows.cutoff)[host.rows], len(keys))
    step_flops = float((flops / np.maximum(working, 1) * measured).sum() / windows.complete.sum())

    def by_name(values: Any) -> list[float]:
        return list(np.bincount(name, values, len(table.names)).tolist())

    each_step = _each_step(activity, windows)
    is_range, is_operator = np.zeros((2, len(table.names)), bool)
    is_range[host.name[host.kind == Kind.ANNOTATION]] = is_operator[host.name[host.kind == Kind.OPERATOR]] = True
    columns = zip(*map(by_name, (count, self_host, total_host, device, self_device, flops)), strict=True)
    operators = [
        Operator(
            table.names[at],
            int(calls),
            _ns(own),
            _ns(total),
            _ns(on_device),
            _ns(own_device),
            not is_operator[at],
            *_rate(work, on_device or total),
            sources.get(at),
            *map(_ns, each_step[:, at]),
        )
        for at, (calls, own, total, on_device, own_device, work) in enumerate(columns)
        if is_range[at] or is_operator[at]
    ]
    shaped = np.flatnonzero((dims != 0) & is_operator[name])
    shapes = [
        OperatorShape(
            table.names[name[at]],
            shape_text(table.texts[dims[at]]),
            int(count[at]),
            _ns(self_host[at]),
            _ns(total_host[at]),
            _ns(device[at]),
            *_rate(flops[at], device[at] or total_host[at]),
        )
        for at in shaped[np.argsort(-(total_host + device)[shaped], kind="stable")[:MAX_SHAPES]].tolist()
    ]
    return (
        sorted(operators, key=lambda operator: (-operator.self_device_us, -operator.self_host_us, operator.name)),
        shapes,
        step_flops,
    )


def _each_step(activity: Activity, windows: StepWindows) -> Any:
    """Calls, self host time and self device time by name, as means over the complete steps."""
    table, host, size = activity.table, activity.host, len(activity.table.names)
    is_measured = (table.start < windows.cutoff)[host.rows]
    is_owned = activity.launching_operator >= 0
    owners, on_device = activity.launching_operator[is_owned], table.duration[activity.device_rows[is_owned]]
    totals = (
        np.bincount(host.name, is_measured, size),
        np.bincount(host.name, activity.self_time * is_measured, size) / 1e3,
        np.bincount(host.name[owners], on_device * is_measured[owners], size) / 1e3,
    )
    return np.array(totals) / windows.complete.sum()


def _ns(microseconds: float) -> float:
    return round(float(microseconds), 3)


def _rate(flops: float, microseconds: float) -> tuple[float | None, float | None]:
    return float(flops) or None, float(flops / microseconds * 1e6) if flops and microseconds else None
