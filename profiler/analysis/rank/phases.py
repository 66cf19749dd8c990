"""
Which part of the program an operator or a stretch of Python belongs to. Each part has a fix of its own.

Split each step into data, forward, backward, optimizer, communication and the rest.
"""

from dataclasses import dataclass

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Breakdown, OptimizerCalls, Step
from profiler.analysis.thresholds import LONG_STRETCH_NS, MIN_LOOP_TURNS, SMALL_WORK_NS
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import Ints, Mask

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


_LAYER, _BACKWARD, _OPTIMIZER, _FETCH, _EDGE = range(5)


@dataclass
class Loops:
    """Python loops over small operators, outside any layer."""

    operators: Ints
    """Host nodes."""
    time: Intervals


def split_off_optimizer(activity: Activity, causes: Causes, steps: int) -> OptimizerCalls | None:
    """None if no optimizer steps, or if it is fused or compiled already."""
    table, host = activity.table, activity.host
    ranges = np.flatnonzero(activity.host_named(classify.optimizer_step))
    time = optimizer_time(activity) & activity.host_time(ranges)
    inside = activity.top_operators[time.holds(table.start[host.rows[activity.top_operators]])]
    counts = np.bincount(host.name[inside])
    calls = {table.names[name]: int(counts[name]) for name in np.flatnonzero(counts)}
    is_compiled = time.holds(table.start[table.named(classify.is_compiled_code)]).any()
    # Gathering its parameters and their state takes an optimizer a few milliseconds of Python, whatever it then does.
    python = causes.of("python") & optimizer_time(activity)
    causes.move(python.where(python.end - python.start < 10 * LONG_STRETCH_NS), "python", "optimizer_ops")
    if not calls or is_compiled or any(map(classify.is_fused_optimizer, calls)):
        return None
    work = time
    if activity.has_device:
        work = Intervals.of(table, activity.device_rows[activity.is_device_compute & time.holds(activity.issued)])
    causes.move(time, "small_ops", "optimizer_ops")
    for cause in ("compute", "unfused") if activity.has_device else ("compute", "unfused", "copies"):
        causes.move(work, cause, "optimizer_compute")
    found = classify.optimizer_step(table.names[host.name[ranges[host.duration[ranges].argmax()]]])
    is_foreach = any(map(classify.is_foreach, calls))
    updates = [count for name, count in calls.items() if classify.is_foreach(name) or name.endswith("_")] or [1]
    usual = int(np.median(updates)) if is_foreach else min(updates)
    return OptimizerCalls(
        name=found[1] if found else "",
        tensors=0 if is_foreach else round(usual / steps),
        operators_per_tensor=round(sum(updates) / usual, 1),
        is_foreach=is_foreach,
    )


def find_loops(activity: Activity) -> Loops:
    """Long runs of a few operators between two layers, with their part of the backward pass."""
    table, host = activity.table, activity.host
    top = activity.top_operators
    starts = table.start[host.rows[top]]
    is_backward = activity.host_named(classify.is_backward)
    elsewhere = activity.host_time(is_backward) | optimizer_time(activity) | activity.data_wait
    is_break = activity.host_named(classify.is_layer)[top] | elsewhere.holds(starts)
    run = np.cumsum(is_break | np.append(True, np.diff(table.lane[host.rows[top]]) != 0)[: len(top)])
    _, index, counts = np.unique(run * len(table.names) + host.name[top], return_inverse=True, return_counts=True)
    is_looped = (counts[index] >= MIN_LOOP_TURNS) & ~is_break
    operators = top[is_looped]
    if not len(operators):
        return Loops(operators, Intervals.none())
    sequence = table.sequence[host.rows]
    # Several operators see one sequence number, and the last of them made the backward node.
    own = np.setdiff1d(sequence[operators], np.append(sequence[top[~is_looped & ~elsewhere.holds(starts)]], -1))
    backward = np.flatnonzero(activity.host_named(classify.is_autograd_node) & np.isin(sequence, own))
    # The Python between two turns is the loop's too.
    goes_on = is_looped[:-1] & is_looped[1:] & (run[:-1] == run[1:])
    between = Intervals.covering(starts[:-1][goes_on], starts[1:][goes_on])
    return Loops(operators, between | activity.host_time(np.append(operators, backward), bridge=SMALL_WORK_NS))


def split_off_loops(causes: Causes, loops: Loops) -> None:
    """A few short gaps in a loop of thousands of operators are the scheduler's doing, and go when the loop does."""
    causes.move(loops.time, "small_ops", "looped_ops")
    gaps = causes.of("python") & loops.time
    if len(gaps.start) * MIN_LOOP_TURNS < len(loops.operators):
        causes.move(gaps.where(gaps.end - gaps.start < 10 * LONG_STRETCH_NS), "python", "looped_ops")


def python_roles(activity: Activity, python: Intervals) -> dict[str, Intervals]:
    """The stretches that prepare a batch, and those that run beside the training. See `Place.role`."""
    table = activity.table
    marks = {
        _LAYER: activity.host_time(activity.host_named(classify.is_layer)),
        _BACKWARD: activity.host_time(activity.host_named(classify.is_backward)),
        _OPTIMIZER: activity.host_time(activity.host_named(classify.optimizer_step)),
        _FETCH: activity.data_wait,
    }
    marks[_LAYER] = marks[_LAYER].where(~(marks[_BACKWARD] | marks[_FETCH]).holds(marks[_LAYER].start))
    at = np.concatenate([time.start for time in marks.values()])
    order = np.argsort(at, kind="stable")
    at, kind = at[order], np.repeat(list(marks), [len(time.start) for time in marks.values()])[order]
    following = np.searchsorted(at, python.start, "right")
    before, after = np.append(_EDGE, kind)[following], np.append(kind, _EDGE)[following]
    made = np.sort(table.start[table.named(classify.is_tensor_from_python)])
    makes_tensor = np.searchsorted(made, np.append(at, 0)[following]) > np.searchsorted(made, python.start)
    prepares: Mask = (after == _LAYER) & (before != _LAYER) & makes_tensor
    trains = bool(len(marks[_BACKWARD].start))
    # Once the next batch is being put together, what follows may be needed for it.
    top = activity.host.rows[activity.top_operators]
    begun = np.sort(table.start[top[table.named(classify.is_batch_maker)[top]]])
    has_batch = np.searchsorted(begun, python.start) > np.searchsorted(begun, np.append(0, at)[following])
    is_beside = trains & ~prepares & ~has_batch & np.isin(before, (_OPTIMIZER, _EDGE)) & (after != _BACKWARD)
    return {"prepares": python.where(prepares), "beside": python.where(is_beside)}
