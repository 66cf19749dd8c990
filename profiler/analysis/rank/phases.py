"""Split each step into data, forward, backward, optimizer, communication and the rest."""

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Breakdown, Step
from profiler.trace import classify
from profiler.trace.classify import Kind

# Operators this close belong to one phase, with the Python between them.
_PHASE_GAP_NS = 1_000_000


def split_steps(activity: Activity, windows: StepWindows, communication: Intervals) -> list[Step]:
    """Each instant goes to the first phase that claims it."""
    start, end, marked = windows.own_start, windows.own_end, windows.end - windows.start
    scale = marked / np.maximum(end - start, 1) / 1e3
    claimed, parts, before = Intervals.none(), {}, np.zeros_like(start)
    for phase, time in {"communication": communication, **_follow_kernels(activity, _host_phases(activity))}.items():
        claimed |= time
        so_far = claimed.within(start, end)
        parts[f"{phase}_us"], before = (so_far - before) * scale, so_far
    parts["other_us"] = np.maximum(marked / 1e3 - before * scale, 0)
    collecting = activity.garbage_collection.within(windows.start, windows.end) / 1e3
    return [
        Step(
            step=number,
            duration_us=float(marked[index] / 1e3),
            start_us=float(windows.start[index] / 1e3),
            complete=bool(windows.complete[index]),
            breakdown=Breakdown(**{name: round(float(values[index]), 3) for name, values in parts.items()}),
            gc_us=float(collecting[index]),
            kind=windows.kinds[index],
        )
        for index, number in enumerate(windows.numbers or [0])
    ]


def _follow_kernels(activity: Activity, phases: dict[str, Intervals]) -> dict[str, Intervals]:
    """The device's busy time goes to the phase that launched the work, and its idle time to what the host was doing."""
    if not activity.has_device:
        return phases
    is_open, followed = (activity.launch >= 0) & ~activity.is_device_communication, {}
    busy = Intervals.of(activity.table, activity.device_rows[~activity.is_device_communication])
    for phase, on_host in phases.items():
        is_own = is_open & on_host.holds(activity.issued)
        is_open &= ~is_own
        followed[phase] = Intervals.of(activity.table, activity.device_rows[is_own]) | (on_host - busy)
    return followed


def optimizer_time(activity: Activity) -> Intervals:
    optimizer = activity.host_time(activity.host_named(classify.is_optimizer))
    backward = activity.host_time(activity.host_named(classify.is_backward))
    if not len(backward.end):
        return optimizer
    # With a closure, as under Lightning, forward and backward run inside the optimizer's range.
    last = backward.end[np.maximum(np.searchsorted(backward.end, optimizer.end, "right") - 1, 0)]
    return Intervals(np.where((optimizer.start < last) & (last <= optimizer.end), last, optimizer.start), optimizer.end)


def _host_phases(activity: Activity) -> dict[str, Intervals]:
    host = activity.host
    backward = activity.host_time(activity.host_named(classify.is_backward), _PHASE_GAP_NS)
    # Whatever else computes is the forward pass, the loss included.
    operators = activity.host_time(
        host.outermost((host.kind == Kind.OPERATOR) & activity.on_working_thread), _PHASE_GAP_NS
    )
    forward = operators | activity.host_time(activity.host_named(classify.is_forward_range))
    return {
        "data": activity.data_wait,
        "optimizer": optimizer_time(activity),
        "backward": backward,
        "forward": forward,
    }
