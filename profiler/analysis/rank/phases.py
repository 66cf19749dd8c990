"""Tell which part of the training program each operator or stretch of Python belongs to.

Each step is split into data, forward, backward, optimizer, communication and the rest. The optimizer, Python loops over
small operators, and Python that prepares a batch are also told apart within their causes, since each has its own fix.
"""

from dataclasses import dataclass

import numpy as np

from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.intervals import Intervals, has_any_between, last_at_or_before
from profiler.analysis.rank.rank_trace import LONG_STRETCH_NS, SMALL_WORK_NS, RankTrace
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Breakdown, OptimizerCalls, PythonRole, Step
from profiler.trace import classify
from profiler.trace.classify import Kind, ServingStepKind
from profiler.trace.table import Ints

# Operators this close belong to one phase, with the Python between them.
_PHASE_GAP_NS = 1_000_000
# A loop calls an operator at least this often. A model's own code repeats one less often without a layer in between.
_MIN_LOOP_TURNS = 16
# Gathering its parameters and their state takes an optimizer a few milliseconds of Python, whatever it then does.
_OPTIMIZER_PYTHON_NS = 10 * LONG_STRETCH_NS
# A gap in a loop that is shorter than this can be the scheduler's doing.
_SCHEDULER_GAP_NS = 10 * LONG_STRETCH_NS

# The landmarks between which a stretch of Python can lie. The edge is the start or the end of the trace.
_LAYER = 0
_BACKWARD = 1
_OPTIMIZER = 2
_FETCH = 3
_EDGE = 4


@dataclass
class Loops:
    """Python loops over small operators, outside any layer."""

    operators: Ints
    """The host nodes of the operators that they call."""
    time: Intervals


def split_steps(
    trace: RankTrace, windows: StepWindows, communication: Intervals, kinds: list[ServingStepKind | None]
) -> list[Step]:
    """Return the steps with their time by phase. Each instant goes to the first phase that claims it."""
    start = windows.real_start
    end = windows.real_end
    marked_ns = windows.end - windows.start
    # On a GPU the phases are those of the GPU's step, scaled to the length of the host's mark.
    us_per_ns = marked_ns / np.maximum(end - start, 1) / 1e3
    phases = {"communication": communication} | _follow_kernels(trace, _host_phases(trace))
    claimed = Intervals.none()
    claimed_ns = np.zeros_like(start)
    breakdowns = {}
    for phase, time in phases.items():
        earlier_ns = claimed_ns
        claimed |= time
        claimed_ns = claimed.within(start, end)
        breakdowns[f"{phase}_us"] = (claimed_ns - earlier_ns) * us_per_ns
    breakdowns["other_us"] = np.maximum(marked_ns / 1e3 - claimed_ns * us_per_ns, 0)
    gc_us = trace.garbage_collection.within(windows.start, windows.end) / 1e3
    return [
        Step(
            step=number,
            duration_us=float(marked_ns[index] / 1e3),
            start_us=float(windows.start[index] / 1e3),
            complete=bool(windows.complete[index]),
            breakdown=Breakdown(**{name: round(float(values[index]), 3) for name, values in breakdowns.items()}),
            gc_us=float(gc_us[index]),
            kind=kinds[index],
        )
        for index, number in enumerate(windows.numbers or [0])
    ]


def optimizer_time(trace: RankTrace) -> Intervals:
    """Return the host's time in the optimizer's own work."""
    optimizer = trace.time_named(classify.is_optimizer)
    backward = trace.time_named(classify.is_backward)
    if not len(backward.end):
        return optimizer
    # With a closure, as under Lightning, forward and backward run inside the optimizer's range.
    backward_end = backward.end[last_at_or_before(backward.end, optimizer.end)]
    has_closure = (optimizer.start < backward_end) & (backward_end <= optimizer.end)
    return Intervals(np.where(has_closure, backward_end, optimizer.start), optimizer.end)


def split_off_optimizer(trace: RankTrace, causes: Causes, steps: int) -> OptimizerCalls | None:
    """Move the optimizer's time to causes of its own, and describe its calls.

    Returns None if no optimizer steps, or if it is fused or compiled already. Only its Python is moved then.
    """
    table = trace.table
    host = trace.host
    in_optimizer = optimizer_time(trace)
    python = causes.of("python") & in_optimizer
    causes.move(python.where(python.lengths < _OPTIMIZER_PYTHON_NS), "python", "optimizer_ops")

    step_ranges = np.flatnonzero(trace.host_named(classify.optimizer_step))
    stepping = in_optimizer & trace.host_time(step_ranges)
    operators = trace.top_operators[stepping.holds(trace.host_start(trace.top_operators))]
    counts = np.bincount(host.name[operators])
    call_counts = {table.names[name]: int(counts[name]) for name in np.flatnonzero(counts)}
    is_compiled = stepping.holds(table.start[table.named(classify.is_compiled_code)]).any()
    if not call_counts or is_compiled or any(map(classify.is_fused_optimizer, call_counts)):
        return None

    causes.move(stepping, "small_ops", "optimizer_ops")
    if trace.has_device:
        kernels = trace.time_on_device(trace.is_device_compute & stepping.holds(trace.launch_time))
        for cause in ("compute", "unfused"):
            causes.move(kernels, cause, "optimizer_compute")
    else:
        for cause in ("compute", "unfused", "copies"):
            causes.move(stepping, cause, "optimizer_compute")
    longest_range = step_ranges[host.duration[step_ranges].argmax()]
    return _describe_optimizer(table.names[host.name[longest_range]], call_counts, steps)


def find_loops(trace: RankTrace) -> Loops:
    """Find long runs of a few operators between two layers, with their part of the backward pass."""
    table = trace.table
    host = trace.host
    top = trace.top_operators
    starts = trace.host_start(top)
    outside_forward = trace.time_named(classify.is_backward) | optimizer_time(trace) | trace.data_wait
    is_outside_forward = outside_forward.holds(starts)
    ends_run = trace.host_named(classify.is_layer)[top] | is_outside_forward
    begins_lane = np.append(True, np.diff(table.lane[host.rows[top]]) != 0)[: len(top)]
    run = np.cumsum(ends_run | begins_lane)
    _, index, counts = np.unique(run * len(table.names) + host.name[top], return_inverse=True, return_counts=True)
    is_looped = (counts[index] >= _MIN_LOOP_TURNS) & ~ends_run
    operators = top[is_looped]
    if not len(operators):
        return Loops(operators, Intervals.none())

    # Several operators see one sequence number, and the last of them made the backward node.
    sequence = table.sequence[host.rows]
    other_numbers = np.append(sequence[top[~is_looped & ~is_outside_forward]], -1)
    looped_numbers = np.setdiff1d(sequence[operators], other_numbers)
    backward = np.flatnonzero(trace.host_named(classify.is_autograd_node) & np.isin(sequence, looped_numbers))
    # The Python between two turns is the loop's too.
    goes_on = is_looped[:-1] & is_looped[1:] & (run[:-1] == run[1:])
    between_turns = Intervals.covering(starts[:-1][goes_on], starts[1:][goes_on])
    return Loops(operators, between_turns | trace.host_time(np.append(operators, backward), bridge=SMALL_WORK_NS))


def split_off_loops(causes: Causes, loops: Loops) -> None:
    """Move the loops' time to the cause `looped_ops`."""
    causes.move(loops.time, "small_ops", "looped_ops")
    # A few short gaps in a loop of thousands of operators are the scheduler's doing, and go when the loop does.
    gaps = causes.of("python") & loops.time
    if len(gaps.start) * _MIN_LOOP_TURNS < len(loops.operators):
        causes.move(gaps.where(gaps.lengths < _SCHEDULER_GAP_NS), "python", "looped_ops")


def python_roles(trace: RankTrace, python: Intervals) -> dict[PythonRole, Intervals]:
    """Return the stretches of Python that prepare a batch, and those between two steps' work. See `Place.role`."""
    table = trace.table
    landmark_times, landmark_kinds = _landmarks(trace)
    following = np.searchsorted(landmark_times, python.start, "right")
    kind_before = np.append(_EDGE, landmark_kinds)[following]
    kind_after = np.append(landmark_kinds, _EDGE)[following]
    time_before = np.append(0, landmark_times)[following]
    time_after = np.append(landmark_times, 0)[following]

    new_tensors = np.sort(table.start[table.named(classify.is_tensor_from_python)])
    makes_tensor = has_any_between(new_tensors, python.start, time_after)
    prepares = (kind_after == _LAYER) & (kind_before != _LAYER) & makes_tensor

    # Once the next batch is being put together, what follows may be needed for it.
    top = trace.host.rows[trace.top_operators]
    batch_makers = np.sort(table.start[top[table.named(classify.is_batch_maker)[top]]])
    has_batch = has_any_between(batch_makers, time_before, python.start)
    is_between_steps = np.isin(kind_before, (_OPTIMIZER, _EDGE)) & (kind_after != _BACKWARD)
    trains = (landmark_kinds == _BACKWARD).any()
    is_beside = trains & is_between_steps & ~prepares & ~has_batch
    return {"prepares": python.where(prepares), "beside": python.where(is_beside)}


def _host_phases(trace: RankTrace) -> dict[str, Intervals]:
    """Return the host's time in each phase, in the order in which the phases claim it."""
    host = trace.host
    # Whatever else computes is the forward pass, the loss included.
    operators = host.outermost((host.kind == Kind.OPERATOR) & trace.on_working_thread)
    return {
        "data": trace.data_wait,
        "optimizer": optimizer_time(trace),
        "backward": trace.time_named(classify.is_backward, _PHASE_GAP_NS),
        "forward": trace.host_time(operators, _PHASE_GAP_NS) | trace.time_named(classify.is_forward_range),
    }


def _follow_kernels(trace: RankTrace, host_phases: dict[str, Intervals]) -> dict[str, Intervals]:
    """Give the GPU's busy time to the phase that launched the work, and its idle time to what the host was doing."""
    if not trace.has_device:
        return host_phases
    is_unclaimed = (trace.launch >= 0) & ~trace.is_device_communication
    busy = trace.time_on_device(~trace.is_device_communication)
    phases = {}
    for phase, on_host in host_phases.items():
        is_launched_here = is_unclaimed & on_host.holds(trace.launch_time)
        is_unclaimed &= ~is_launched_here
        phases[phase] = trace.time_on_device(is_launched_here) | (on_host - busy)
    return phases


def _describe_optimizer(range_name: str, call_counts: dict[str, int], steps: int) -> OptimizerCalls:
    """Infer from the calls of each operator how many tensors an optimizer updates, and with how many operators."""
    match = classify.optimizer_step(range_name)
    is_foreach = any(map(classify.is_foreach, call_counts))
    update_counts = [count for name, count in call_counts.items() if classify.is_foreach(name) or name.endswith("_")]
    if not update_counts:
        update_counts = [1]
    usual_count = int(np.median(update_counts)) if is_foreach else min(update_counts)
    return OptimizerCalls(
        name=match[1] if match else "",
        tensors=0 if is_foreach else round(usual_count / steps),
        operators_per_tensor=round(sum(update_counts) / usual_count, 1),
        is_foreach=is_foreach,
    )


def _landmarks(trace: RankTrace) -> tuple[Ints, Ints]:
    """Return the start and the kind of each forward layer, backward pass, optimizer step and fetch, by start."""
    backward = trace.time_named(classify.is_backward)
    layers = trace.time_named(classify.is_layer)
    starts_by_kind = {
        _LAYER: layers.start[~(backward | trace.data_wait).holds(layers.start)],
        _BACKWARD: backward.start,
        _OPTIMIZER: trace.time_named(classify.optimizer_step).start,
        _FETCH: trace.data_wait.start,
    }
    times = np.concatenate(list(starts_by_kind.values()))
    kinds = np.repeat(list(starts_by_kind), [len(starts) for starts in starts_by_kind.values()])
    order = np.argsort(times, kind="stable")
    return times[order], kinds[order]
