"""Work out what the program's threads are doing on the host at each moment.

The sets of time here may overlap. `causes.py` decides which of them a moment counts for.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from profiler.analysis.rank.intervals import Intervals, has_any_between
from profiler.analysis.rank.rank_trace import LONG_STRETCH_NS, SMALL_WORK_NS, RankTrace
from profiler.analysis.rank.steps import StepWindows
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import Ints, Mask

# No allocation takes this long. The first call into a library, often a free, is where that library starts.
_LIBRARY_STARTUP_NS = 200_000_000
# A thread that waits for a collective goes on within this time of the collective's end.
_WAKE_UP_NS = 5_000_000
# A gap that ends before its all-reduce does was a wait for it, if it is this many times as long as what remains.
_MIN_WAIT_TO_REMAINDER = 10
# A call that takes this many times as long as later ones of its operator did one-off work.
_ONE_OFF_RATIO = 10


class _Stretches(NamedTuple):
    """Stretches of time in which an operator works outside all of its children."""

    start: Ints
    end: Ints
    node: Ints

    def where(self, is_kept: Mask) -> "_Stretches":
        return _Stretches(self.start[is_kept], self.end[is_kept], self.node[is_kept])

    def time(self) -> Intervals:
        return Intervals.covering(self.start, self.end)


class HostTime:
    """The host's time by kind of work. Properties named `..._calls` or `..._operators` hold host nodes."""

    def __init__(self, trace: RankTrace, windows: StepWindows) -> None:
        self._trace = trace
        self._windows = windows
        self._host = trace.host
        self._table = trace.table
        self._is_runtime_call = (trace.host.kind == Kind.RUNTIME) & trace.on_program_thread

    @cached_property
    def compiling(self) -> Intervals:
        return self._trace.time_named(classify.is_compilation)

    # Calls into the GPU's runtime.

    @cached_property
    def allocator_calls(self) -> Ints:
        calls = np.flatnonzero(self._is_runtime_call & self._trace.host_named(classify.is_allocator_call))
        return calls[self._time_with_idle_device(calls) < _LIBRARY_STARTUP_NS]

    @cached_property
    def startup_calls(self) -> Ints:
        """The calls that keep the GPU idle for long while a library starts or a kernel is loaded."""
        trace = self._trace
        is_startup = trace.host_named(classify.is_startup_call) | trace.host_named(classify.is_allocator_call)
        is_startup[self.allocator_calls] = False
        # A kernel is loaded when it is first launched.
        _, first_of_each_name = np.unique(self._table.name[trace.device_rows], return_index=True)
        first_launches = trace.launch[first_of_each_name]
        first_launches = first_launches[first_launches >= 0]
        is_startup[first_launches[trace.host_named(classify.is_launch_call)[first_launches]]] = True
        calls = np.flatnonzero(self._is_runtime_call & is_startup)
        return calls[self._time_with_idle_device(calls) >= LONG_STRETCH_NS]

    @cached_property
    def blocking_calls(self) -> Ints:
        """Synchronisations, and copies that did not return until they had begun, as with `.cpu()` and `.to()`."""
        trace = self._trace
        is_blocking = trace.host_named(classify.is_synchronize_call)
        is_copy = trace.is_device_copy & (trace.launch >= 0)
        calls = trace.launch[is_copy]
        has_waited = self._table.end(self._host.rows[calls]) > self._table.start[trace.device_rows[is_copy]]
        is_blocking[calls[has_waited & trace.host_named(classify.is_copy_call)[calls]]] = True
        return np.flatnonzero(self._is_runtime_call & is_blocking)

    def _time_with_idle_device(self, nodes: Ints) -> Ints:
        start = self._trace.host_start(nodes)
        duration = self._host.duration[nodes]
        return duration - self._trace.device_busy.within(start, start + duration)

    # The operators' own work.

    @cached_property
    def one_off(self) -> Intervals:
        """The time of work that is done once and not in every step, such as tuning a kernel."""
        return self._long_stretches.where(self._is_one_off).time()

    @cached_property
    def one_off_operators(self) -> Ints:
        return np.unique(self._long_stretches.node[self._is_one_off])

    @cached_property
    def python_inside_operators(self) -> Intervals:
        """On a GPU, what takes long in a compiled region or an autograd function is its Python."""
        nodes = self._long_stretches.node
        is_tensor_operator = self._trace.host_named(classify.is_tensor_operator)[nodes]
        return self._long_stretches.where(~self._is_one_off & ~is_tensor_operator & self._launches_kernels).time()

    @cached_property
    def reading_scalars(self) -> Intervals:
        stretches = self._long_stretches
        return stretches.where(self._trace.host_named(classify.is_scalar_read)[stretches.node]).time()

    @cached_property
    def computing(self) -> Intervals:
        return self._computing_stretches.time()

    @cached_property
    def computing_operators(self) -> Ints:
        return np.flatnonzero(np.bincount(self._computing_callers))

    @cached_property
    def copying(self) -> Intervals:
        """The part of `computing` that only copies. Copies inside a matmul or the like are part of its work."""
        return self._computing_stretches.where(self._is_copying).time()

    @cached_property
    def copying_operators(self) -> Ints:
        return np.flatnonzero(np.bincount(self._computing_callers[self._is_copying]))

    @cached_property
    def _long_stretches(self) -> _Stretches:
        trace = self._trace
        stretches = _Stretches(*self._host.long_stretches(LONG_STRETCH_NS if trace.has_device else SMALL_WORK_NS))
        nodes = stretches.node
        is_work = (self._host.kind[nodes] == Kind.OPERATOR) & trace.on_program_thread[nodes]
        return stretches.where(is_work & ~trace.host_named(classify.is_dispatch_only)[nodes])

    @cached_property
    def _is_one_off(self) -> Mask:
        """A flag for each of the long stretches."""
        return _find_one_off_work(self._trace, self._windows, self._long_stretches)

    @cached_property
    def _launches_kernels(self) -> Mask:
        """Whether the operator of each long stretch launches computation on a GPU."""
        nodes = self._long_stretches.node
        if not self._trace.has_device:
            return np.zeros(len(nodes), bool)
        launches = self._trace.launch[self._trace.is_device_compute]
        return self._host.roll_up(launches, np.ones(len(launches)))[nodes] > 0

    @cached_property
    def _computing_stretches(self) -> _Stretches:
        """The stretches in which the host computes. An operator that launches kernels computes on the GPU."""
        return self._long_stretches.where(~self._is_one_off & ~self._launches_kernels)

    @cached_property
    def _computing_callers(self) -> Ints:
        return self._trace.callers(self._computing_stretches.node)

    @cached_property
    def _is_copying(self) -> Mask:
        """A flag for each of the computing stretches."""
        return self._trace.host_named(classify.is_copy_operator)[self._computing_callers]

    # The time between operators.

    @cached_property
    def between_operators(self) -> Intervals:
        trace = self._trace
        is_busy = (self._host.kind != Kind.ANNOTATION) & ~trace.host_named(classify.is_dispatch_only)
        is_busy |= trace.host_named(classify.is_explicit_wait) | trace.host_named(classify.is_collective_call)
        return ~trace.host_time(self._host.outermost(is_busy & trace.on_program_thread))

    def long_gaps(self, explained: Intervals) -> Intervals:
        """Return the stretches between operators that are still long once the explained time is taken out."""
        gaps = self.between_operators
        unexplained = gaps.where(gaps.lengths >= LONG_STRETCH_NS) - explained
        return unexplained.where(unexplained.lengths >= LONG_STRETCH_NS)

    @cached_property
    def with_missing_events(self) -> Intervals:
        """The time in which events were lost, which shows as a jump in torch's numbers for a thread's events."""
        table = self._table
        rows = np.flatnonzero((table.index >= 0) & table.of_kind(Kind.OPERATOR, Kind.ANNOTATION, Kind.STEP))
        lane = table.lane[rows]
        index = table.index[rows]
        if (np.diff(index)[np.diff(lane) == 0] != 1).any():
            rows = rows[np.lexsort((index, lane))]
        is_jump = (np.diff(table.lane[rows]) == 0) & (np.diff(table.index[rows]) > 1)
        start = table.start[rows[:-1][is_jump]]
        end = table.start[rows[1:][is_jump]]
        return Intervals.covering(start, np.maximum(start, end))

    # Collectives on the host.

    @cached_property
    def in_communication(self) -> Intervals:
        """The time spent waiting for a collective on the host, or inside the call that begins one."""
        trace = self._trace
        rows = trace.collective_rows[self._table.kind[trace.collective_rows] != Kind.KERNEL]
        if not len(rows):
            return Intervals.none()
        marked_waits = trace.host_time(trace.host_named(classify.is_explicit_wait) & trace.on_program_thread)
        calls = trace.host_time(trace.host_named(classify.is_collective_call) & trace.on_program_thread)
        return (
            marked_waits
            | (calls - self.computing)
            | self._unmarked_waits(rows, marked_waits)
            | self._waits_that_end_early(rows, marked_waits)
        )

    def _unmarked_waits(self, rows: Ints, marked_waits: Intervals) -> Intervals:
        """Return the waits that nothing marks. Each shows as a gap between operators in which a collective ends."""
        gaps = self.between_operators
        end = self._table.end(rows)
        gap = np.maximum(np.searchsorted(gaps.start, end, "left") - 1, 0)
        gap_start = gaps.start[gap]
        gap_end = gaps.end[gap]
        is_wait = end <= gap_end
        if self._trace.notes.marks_waits:
            # Then only waits in C++ have no mark, and the program goes on as soon as those end.
            is_wait &= gap_end - end < np.maximum(end - gap_start, _WAKE_UP_NS)
            is_wait &= ~marked_waits.has_start(gap_end)
            end = gap_end
        return Intervals.covering(np.maximum(gap_start, self._table.start[rows])[is_wait], end[is_wait])

    def _waits_that_end_early(self, rows: Ints, marked_waits: Intervals) -> Intervals:
        """Return the waits for an all-reduce that end before the all-reduce does.

        DDP's all-reduce wakes the program before its own end is recorded, and the program may take its core. Other
        calls are left out: a send stays open through the work that follows it, and ends soon after.
        """
        table = self._table
        is_all_reduce = table.name_flags(lambda name: classify.collective_kind(name) == "all_reduce")
        rows = rows[is_all_reduce[table.name[rows]]]
        gaps = self.between_operators
        gaps = gaps.where(gaps.lengths >= _WAKE_UP_NS)
        if not len(gaps.end):
            return Intervals.none()
        end = table.end(rows)
        gap = np.maximum(np.searchsorted(gaps.end, end, "left") - 1, 0)
        wait_start = np.maximum(gaps.start[gap], table.start[rows])
        wait_end = gaps.end[gap]
        ends_soon = end - wait_end < np.minimum((wait_end - wait_start) / _MIN_WAIT_TO_REMAINDER, _WAKE_UP_NS)
        # DDP copies a bucket's gradients out as soon as its wait for that bucket is over.
        copies = np.sort(table.start[table.named(classify.is_copy_out_of_bucket)])
        is_followed_by_copy = has_any_between(copies, wait_end, wait_end + LONG_STRETCH_NS)
        is_wait = (wait_start < wait_end) & (wait_end < end) & (ends_soon | is_followed_by_copy)
        is_wait &= ~marked_waits.has_start(wait_end)
        return Intervals.covering(wait_start[is_wait], wait_end[is_wait])


def _find_one_off_work(trace: RankTrace, windows: StepWindows, stretches: _Stretches) -> Mask:
    """Return whether each stretch is one-off work: a call in the first step that is far slower than later ones."""
    table = trace.table
    host = trace.host
    work_ns = np.bincount(stretches.node, stretches.end - stretches.start, len(host))
    has_later_steps = windows.measured_count > 1
    in_first_step = table.start[host.rows] < windows.end[0]
    slow = np.flatnonzero((work_ns >= LONG_STRETCH_NS) & in_first_step)
    # Such an operator computes nothing on the host, so its inputs' sizes cannot be why it is slow.
    only_launches = trace.device_time > 0 if trace.has_device else np.zeros(len(host), bool)
    dims = table.dims[host.rows]

    def comparable_calls(node: int, calls: Ints) -> Ints:
        later = calls[int(np.flatnonzero(calls == node)[0]) + 1 :]
        if has_later_steps:
            later = later[~in_first_step[later]]
        if only_launches[node]:
            return later
        # Without shapes, the other calls of the same step may have had smaller inputs.
        if not dims[node] and not has_later_steps:
            return later[:0]
        return later[dims[later] == dims[node]]

    is_one_off = np.zeros(len(host), bool)
    for name in np.unique(host.name[slow]).tolist():
        calls = np.flatnonzero(host.name == name)
        calls = calls[np.argsort(trace.host_start(calls), kind="stable")]
        for node in slow[host.name[slow] == name].tolist():
            later = comparable_calls(node, calls)
            if not len(later):
                is_one_off[node] = only_launches[node] and not classify.is_collective_call(table.names[name])
                continue
            if only_launches[node] and not has_later_steps:
                # Within one step, other shapes' first calls may be slow too.
                usual_ns = np.median(work_ns[later])
            else:
                usual_ns = work_ns[later].max()
            is_one_off[node] = work_ns[node] >= _ONE_OFF_RATIO * max(usual_ns, 1)
    return is_one_off[stretches.node]
