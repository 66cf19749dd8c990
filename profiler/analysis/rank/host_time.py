"""
What the program's threads are doing at each moment.

Tell one-off work from work that every step does: it is far slower than later calls of the same operator.
"""

from functools import cached_property

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.thresholds import LONG_STRETCH_NS, ONE_OFF_RATIO, SMALL_WORK_NS
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import Ints, Mask


def is_one_off(activity: Activity, windows: StepWindows, nodes: Ints, lengths: Ints) -> Mask:
    """For each stretch of these lengths that these host operators spend on work of their own."""
    table, host = activity.table, activity.host
    own = np.bincount(nodes, lengths, len(host))
    found = np.zeros(len(host), bool)
    has_steps = windows.complete.sum() > 1
    in_first_step = table.start[host.rows] < windows.end[0]
    slow = np.flatnonzero((own >= LONG_STRETCH_NS) & in_first_step)
    # Such an operator computes nothing on the host, so its inputs' sizes cannot be why it is slow.
    only_launches = activity.device_time > 0 if activity.has_device else np.zeros(len(host), bool)
    dims = table.dims[host.rows]
    for name in np.unique(host.name[slow]).tolist():
        calls = np.flatnonzero(host.name == name)
        calls = calls[np.argsort(table.start[host.rows[calls]], kind="stable")]
        for node in slow[host.name[slow] == name].tolist():
            later = calls[int(np.flatnonzero(calls == node)[0]) + 1 :]
            if has_steps:
                later = later[~in_first_step[later]]
            if not only_launches[node]:
                later = later[(dims[later] == dims[node]) & bool(dims[node] or has_steps)]
            if len(later):
                # Within one step, other shapes' first calls may be slow too.
                usual = np.median(own[later]) if only_launches[node] and not has_steps else own[later].max()
                found[node] = own[node] >= ONE_OFF_RATIO * max(usual, 1)
            else:
                found[node] = only_launches[node] and not classify.is_collective_call(table.names[name])
    return found[nodes]


# No allocation takes this long. The first call into a library, often a free, is where that library starts.
_STARTUP_NS = 200_000_000
_WAKE_UP_NS = 5_000_000


class HostTime:
    def __init__(self, activity: Activity, windows: StepWindows) -> None:
        self._windows = windows
        self._activity, self._host, self._table = activity, activity.host, activity.table
        self._is_call = (self._host.kind == Kind.RUNTIME) & activity.on_program_thread

    @cached_property
    def compiling(self) -> Intervals:
        return self._activity.host_time(self._activity.host_named(classify.is_compilation))

    @cached_property
    def allocator_calls(self) -> Ints:
        calls = np.flatnonzero(self._is_call & self._activity.host_named(classify.is_allocator_call))
        return calls[self._unhidden(calls) < _STARTUP_NS]

    @cached_property
    def startup_calls(self) -> Ints:
        activity = self._activity
        is_startup = activity.host_named(classify.is_startup_call) | activity.host_named(classify.is_allocator_call)
        is_startup[self.allocator_calls] = False
        # A kernel is loaded when it is first launched.
        first_uses = activity.launch[np.unique(self._table.name[activity.device_rows], return_index=True)[1]]
        first_uses = first_uses[first_uses >= 0]
        is_startup[first_uses[activity.host_named(classify.is_launch_call)[first_uses]]] = True
        calls = np.flatnonzero(self._is_call & is_startup)
        return calls[self._unhidden(calls) >= LONG_STRETCH_NS]

    @cached_property
    def blocking_calls(self) -> Ints:
        """Synchronisations, and copies that did not return until they had begun, as with `.cpu()` and `.to()`."""
        activity, table = self._activity, self._table
        is_blocking = activity.host_named(classify.is_synchronize_call)
        is_copy = activity.is_device_copy & (activity.launch >= 0)
        calls = activity.launch[is_copy]
        has_waited = table.end(self._host.rows[calls]) > table.start[activity.device_rows[is_copy]]
        is_blocking[calls[has_waited & activity.host_named(classify.is_copy_call)[calls]]] = True
        return np.flatnonzero(self._is_call & is_blocking)

    @cached_property
    def _long_stretches(self) -> tuple[Ints, Ints, Ints, Mask]:
        """Start, end and node of each stretch of an operator's own work, and whether that work is one-off."""
        host, activity = self._host, self._activity
        start, end, node = host.long_stretches(LONG_STRETCH_NS if activity.has_device else SMALL_WORK_NS)
        is_own = (host.kind[node] == Kind.OPERATOR) & activity.on_program_thread[node]
        is_own &= ~activity.host_named(classify.is_dispatch_only)[node]
        start, end, node = start[is_own], end[is_own], node[is_own]
        return start, end, node, is_one_off(activity, self._windows, node, end - start)

    @cached_property
    def one_off(self) -> tuple[Intervals, Ints]:
        """With the operators that do it."""
        start, end, node, is_chosen = self._long_stretches
        return Intervals.covering(start[is_chosen], end[is_chosen]), np.unique(node[is_chosen])

    @cached_property
    def python_inside_operators(self) -> Intervals:
        """Beside a device, what takes long in a compiled region or an autograd function is its Python."""
        start, end, node, is_one_off = self._long_stretches
        is_chosen = ~is_one_off & ~self._activity.host_named(classify.is_tensor_operator)[node] & self._launches(node)
        return Intervals.covering(start[is_chosen], end[is_chosen])

    @cached_property
    def reading_scalars(self) -> Intervals:
        start, end, node, _ = self._long_stretches
        is_chosen = self._activity.host_named(classify.is_scalar_read)[node]
        return Intervals.covering(start[is_chosen], end[is_chosen])

    @cached_property
    def _stretches(self) -> tuple[Ints, Ints, Ints]:
        """Those in which the host computes. An operator that launches kernels computes on the device."""
        start, end, node, is_one_off = self._long_stretches
        is_work = ~is_one_off & ~self._launches(node)
        return start[is_work], end[is_work], node[is_work]

    def _launches(self, nodes: Ints) -> Mask:
        if not self._activity.has_device:
            return np.zeros(len(nodes), bool)
        launched = self._activity.launch[self._activity.is_device_compute]
        return self._host.roll_up(launched, np.ones(len(launched)))[nodes] > 0

    @cached_property
    def computing(self) -> Intervals:
        return Intervals.covering(*self._stretches[:2])

    @cached_property
    def computing_operators(self) -> Ints:
        return np.flatnonzero(np.bincount(self._activity.callers(self._stretches[2])))

    @cached_property
    def copying(self) -> tuple[Intervals, Ints]:
        """With the operators that do it. Copies inside a matmul or the like are part of its work."""
        start, end, node = self._stretches
        callers = self._activity.callers(node)
        is_copy = self._activity.host_named(classify.is_copy_operator)[callers]
        return Intervals.covering(start[is_copy], end[is_copy]), np.flatnonzero(np.bincount(callers[is_copy]))

    @cached_property
    def between_operators(self) -> Intervals:
        host, activity = self._host, self._activity
        is_waiting = activity.host_named(classify.is_explicit_wait)
        is_busy = (host.kind != Kind.ANNOTATION) & ~activity.host_named(classify.is_dispatch_only)
        is_busy |= is_waiting | activity.host_named(classify.is_collective_call)
        return ~activity.host_time(host.outermost(is_busy & activity.on_program_thread))

    @cached_property
    def in_communication(self) -> Intervals:
        """Waiting for a collective on the host, or inside the call that begins one."""
        activity, table = self._activity, self._table
        is_own = activity.on_program_thread
        explicit = activity.host_time(activity.host_named(classify.is_explicit_wait) & is_own)
        rows = activity.collective_rows[table.kind[activity.collective_rows] != Kind.KERNEL]
        if not len(rows):
            return Intervals.none()
        calls = activity.host_time(activity.host_named(classify.is_collective_call) & is_own) - self.computing
        # Where nothing marks a wait, it shows as a gap between operators in which a collective ends.
        gaps, end = self.between_operators, table.end(rows)
        gap = np.maximum(np.searchsorted(gaps.start, end, "left") - 1, 0)
        is_waited = end <= gaps.end[gap]
        if table.meta("stepProfiler", "marks_waits", bool):
            # Then only waits in C++ have no mark, and the program goes on as soon as those end.
            is_waited &= gaps.end[gap] - end < np.maximum(end - gaps.start[gap], _WAKE_UP_NS)
            is_waited &= ~explicit.has_start(gaps.end[gap])
            end = gaps.end[gap]
        unmarked = Intervals.covering(np.maximum(gaps.start[gap], table.start[rows])[is_waited], end[is_waited])
        return explicit | calls | unmarked | self._waits_that_end_early(rows, explicit)

    def _waits_that_end_early(self, rows: Ints, explicit: Intervals) -> Intervals:
        """DDP's all-reduce wakes the program before its own end is recorded, and the program may take its core.

        Other calls are left out: a send stays open through the work that follows it, and ends soon after.
        """
        table = self._table
        rows = rows[table.name_flags(lambda name: classify.collective_kind(name) == "all_reduce")[table.name[rows]]]
        start, end = table.start[rows], table.end(rows)
        gaps = self.between_operators
        gaps = gaps.where(gaps.end - gaps.start >= _WAKE_UP_NS)
        if not len(gaps.end):
            return Intervals.none()
        gap = np.maximum(np.searchsorted(gaps.end, end, "left") - 1, 0)
        first, last = np.maximum(gaps.start[gap], start), gaps.end[gap]
        is_soon = end - last < np.minimum((last - first) / 10, _WAKE_UP_NS)
        # DDP copies a bucket's gradients out as soon as its wait for that bucket is over.
        copies = np.sort(table.start[table.named(classify.is_copy_out_of_bucket)])
        is_followed = np.searchsorted(copies, last + LONG_STRETCH_NS) > np.searchsorted(copies, last)
        is_waited = (first < last) & (last < end) & (is_soon | is_followed) & ~explicit.has_start(last)
        return Intervals.covering(first[is_waited], last[is_waited])

    def long_gaps(self, explained: Intervals) -> Intervals:
        """What is left of the time between operators, as far as it is still long."""
        gaps = self.between_operators
        left = gaps.where(gaps.end - gaps.start >= LONG_STRETCH_NS) - explained
        return left.where(left.end - left.start >= LONG_STRETCH_NS)

    @cached_property
    def with_missing_events(self) -> Intervals:
        """Where the numbers that torch gave a thread's events skip some."""
        table = self._table
        rows = np.flatnonzero((table.index >= 0) & table.of_kind(Kind.OPERATOR, Kind.ANNOTATION, Kind.STEP))
        lane, index = table.lane[rows], table.index[rows]
        if (np.diff(index)[np.diff(lane) == 0] != 1).any():
            rows = rows[np.lexsort((index, lane))]
        skips: Mask = (np.diff(table.lane[rows]) == 0) & (np.diff(table.index[rows]) > 1)
        start, end = table.start[rows[:-1][skips]], table.start[rows[1:][skips]]
        return Intervals.covering(start, np.maximum(start, end))

    def _unhidden(self, nodes: Ints) -> Ints:
        """How long each took while the device was idle."""
        start = self._table.start[self._host.rows[nodes]]
        duration = self._host.duration[nodes]
        return duration - self._activity.device_busy.within(start, start + duration)
