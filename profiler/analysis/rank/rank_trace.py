"""One rank's trace with the links between its events, which every part of the analysis shares.

Events on the host form a call tree, and are known by their nodes in it. Events on a GPU (kernels and copies) are known
by their index in `device_rows`, and each is linked to the host call that launched it. A negative node means that there
is none, so `np.append(values, default)[nodes]` looks values up with a default.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np

from profiler.analysis.rank.intervals import Intervals, last_at_or_before
from profiler.analysis.rank.nesting import NO_NODE, CallTree, Floats, on_axis
from profiler.analysis.rank_summary import Event
from profiler.records.capture_notes import CaptureNotes, read_notes
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints, Mask

SMALL_WORK_NS = 20_000
"""An operator that works for less than this at a stretch costs more to issue than to run."""
LONG_STRETCH_NS = 1_000_000
"""Python between two operators takes less. A longer stretch is something else that the program does."""

# Two indexes fit in one 64-bit key, with this many bits for the second.
_PAIR_BITS = 32


class RankTrace:
    """A rank's events, and what is derived from them for several users. Most of it is computed on first use."""

    def __init__(self, table: EventTable) -> None:
        self.table = table
        self.host = CallTree(table, table.of_kind(Kind.OPERATOR, Kind.ANNOTATION, Kind.RUNTIME))
        self.device_rows = np.flatnonzero(table.of_kind(Kind.KERNEL, Kind.COPY))
        is_kernel = table.kind[self.device_rows] == Kind.KERNEL
        communicates = table.name_flags(classify.is_communication_kernel)[table.name[self.device_rows]]
        self.is_device_communication = is_kernel & communicates
        self.is_device_compute = is_kernel & ~communicates
        self.is_device_copy = ~is_kernel

    # The trace as a whole.

    @cached_property
    def notes(self) -> CaptureNotes:
        """What one of our own captures has noted. Another tool's trace has only the defaults."""
        return read_notes(self.table.metadata.get("stepProfiler"))

    @property
    def has_device(self) -> bool:
        return len(self.device_rows) > 0

    @cached_property
    def has_backward(self) -> bool:
        return bool(self.table.name_flags(classify.is_backward).any())

    @property
    def host_queues_launches(self) -> bool:
        """Whether a launch first waits for a thread of the host, as it does on Ascend."""
        return bool(self.table.meta("", "hostQueuesLaunches", bool))

    @cached_property
    def end_ns(self) -> int:
        """When the last event ends."""
        return int(self.table.end(self.table.kind != Kind.IGNORED).max(initial=0))

    # The host.

    def host_named(self, test: classify.NameTest) -> Mask:
        """Return for each host node whether its name passes the test."""
        return self.table.name_flags(test)[self.host.name]

    def host_time(self, nodes: Ints | Mask, bridge: int = 0) -> Intervals:
        """Return the time that these host nodes cover, with gaps of up to `bridge` closed."""
        return Intervals.of(self.table, self.host.rows[nodes], bridge)

    def time_named(self, test: classify.NameTest, bridge: int = 0) -> Intervals:
        """Return the time of all host nodes whose name passes the test."""
        return self.host_time(self.host_named(test), bridge)

    def host_start(self, nodes: Ints | Mask) -> Ints:
        """Return the time at which each of these host nodes starts."""
        return self.table.start[self.host.rows[nodes]]

    def callers(self, nodes: Ints) -> Ints:
        """Return for each node the operator around it that the program called, or else the node itself."""
        top = self.host.nearest(nodes, self.host.mask_of(self.top_operators))
        return np.where(top >= 0, top, nodes)

    @cached_property
    def self_time(self) -> Floats:
        return self.host.self_time()

    @cached_property
    def top_operators(self) -> Ints:
        """The nodes of the `aten::` operators that the program called itself."""
        return self.host.outermost(self.host_named(classify.is_tensor_operator) & self.on_working_thread)

    @cached_property
    def on_working_thread(self) -> Mask:
        """A flag for each host node. It is False on gloo's own threads, whose operators are part of a collective."""
        table = self.table
        is_gloo_lane = np.zeros(len(table.lanes), bool)
        is_gloo_lane[table.lane[table.named(classify.is_host_collective)]] = True
        is_gloo_lane[table.lane[table.named(classify.is_on_training_thread)]] = False
        return ~is_gloo_lane[table.lane[self.host.rows]]

    @cached_property
    def on_program_thread(self) -> Mask:
        """Whether each host node is on the thread that steps, or on one that runs backward or launches kernels for it.

        If the thread that steps runs no operator, all threads that do run one count.
        """
        table = self.table
        lane = table.lane[self.host.rows]
        is_operator = self.host.kind == Kind.OPERATOR
        is_program_lane = np.zeros(len(table.lanes), bool)
        is_program_lane[table.lane[table.of_kind(Kind.STEP)]] = True
        if not (is_program_lane[lane] & is_operator).any():
            is_work = (is_operator | self.host_named(classify.is_data_wait)) & self.on_working_thread
            is_program_lane[lane[is_work]] = True
        is_program_lane[lane[self.host_named(classify.is_backward)]] = True
        kernel_launches = self.launch[(self.launch >= 0) & ~self.is_device_copy]
        is_program_lane[lane[kernel_launches]] = True
        return is_program_lane[lane]

    @cached_property
    def program_lanes(self) -> Ints:
        """The lanes of the nodes that are `on_program_thread`, in ascending order."""
        return np.flatnonzero(np.bincount(self.table.lane[self.host.rows[self.on_program_thread]]))

    @cached_property
    def data_wait(self) -> Intervals:
        return self.time_named(classify.is_data_wait)

    @cached_property
    def garbage_collection(self) -> Intervals:
        return Intervals.of(self.table, self.table.of_kind(Kind.GC))

    # The GPU.

    @cached_property
    def launch(self) -> Ints:
        """For each device event, the host node that launched it. Some vendors link them by torch's external id."""
        table = self.table
        launch = np.full(len(self.device_rows), NO_NODE)
        if self.has_device:
            is_runtime_call = self.host.kind == Kind.RUNTIME
            has_no_correlation = table.correlation[self.host.rows] < 0
            self._link_launches(launch, table.correlation, is_runtime_call, first_valid_id=0)
            self._link_launches(launch, table.external, is_runtime_call & has_no_correlation, first_valid_id=1)
            self._link_launches(launch, table.external, ~is_runtime_call, first_valid_id=1)
        return launch

    def _link_launches(self, launch: Ints, ids: Ints, is_candidate: Mask, first_valid_id: int) -> None:
        """Fill in each missing entry of `launch` with the first candidate node that has the device event's id."""
        nodes = np.flatnonzero(is_candidate)
        unlinked = np.flatnonzero((launch < 0) & (ids[self.device_rows] >= first_valid_id))
        if not len(nodes) or not len(unlinked):
            return
        host_ids = ids[self.host.rows[nodes]]
        device_ids = ids[self.device_rows[unlinked]]
        order = np.argsort(host_ids, kind="stable")
        match = order[np.minimum(np.searchsorted(host_ids[order], device_ids), len(order) - 1)]
        launch[unlinked] = np.where(host_ids[match] == device_ids, nodes[match], NO_NODE)

    @cached_property
    def launch_time(self) -> Ints:
        """When each device event was launched. It belongs to that step, and may run during the next."""
        is_linked = self.launch >= 0
        rows = self.device_rows.copy()
        rows[is_linked] = self.host.rows[self.launch[is_linked]]
        return self.table.start[rows]

    @cached_property
    def launching_operator(self) -> Ints:
        """For each device event, the innermost operator or range around its launch."""
        return self.host.nearest(self.launch, self.host.kind != Kind.RUNTIME)

    @cached_property
    def is_from_graph(self) -> Mask:
        """Whether each device event was launched by the replay of a CUDA graph."""
        return np.append(self.host_named(classify.is_graph_launch), False)[self.launch]

    @cached_property
    def kernel_operator(self) -> Ints:
        """Like `launching_operator`, but a graph's kernel has the operator that it was captured from, if known."""
        return _operators_with_replays(self)

    @cached_property
    def device_time(self) -> Floats:
        """For each host node, the device time of all that was launched inside it."""
        return self.host.roll_up(self.launch, self.table.duration[self.device_rows])

    def time_on_device(self, is_chosen: Mask) -> Intervals:
        """Return the time that the chosen device events cover."""
        return Intervals.of(self.table, self.device_rows[is_chosen])

    @cached_property
    def device_compute(self) -> Intervals:
        return self.time_on_device(self.is_device_compute)

    @cached_property
    def device_busy(self) -> Intervals:
        return Intervals.of(self.table, self.device_rows)

    # Collectives.

    @cached_property
    def collective_rows(self) -> Ints:
        """The rows of communication kernels and of collectives on the host, by start."""
        on_host = self.host.rows[self.host_named(classify.is_host_collective)]
        return sorted_by_start(self.table, np.append(self.device_rows[self.is_device_communication], on_host))

    @cached_property
    def collective_callers(self) -> Ints:
        """For each of `collective_rows`, the row of its call if it is a send or a receive on the host, and else -1."""
        host = self.host
        rows = self.collective_rows
        calls = np.flatnonzero(self.host_named(classify.is_point_to_point_call))
        if not len(calls):
            return np.full(len(rows), -1)
        # Its range begins inside the call and outlives it, so the call is not its parent.
        position = on_axis(self.table.lane[rows], self.table.start[rows])
        call = calls[last_at_or_before(host.start[calls], position)]
        is_inside = (host.start[call] <= position) & (position <= host.start[call] + host.duration[call])
        return np.where(is_inside, host.rows[call], -1)

    @cached_property
    def collective_starts(self) -> Ints:
        """When each of `collective_rows` starts. A send is under way before its range, so it counts from its call."""
        return self.table.start[np.where(self.collective_callers >= 0, self.collective_callers, self.collective_rows)]


def sorted_by_start(table: EventTable, rows: Ints) -> Ints:
    return rows[np.argsort(table.start[rows], kind="stable")]


def costliest_event(table: EventTable, rows: Ints, times: Ints) -> Event:
    """Return the costliest event of the name that has most time. `times` is the time that each row stands for."""
    name = np.bincount(table.name[rows], times + 1).argmax()
    row = rows[np.where(table.name[rows] == name, times, -1).argmax()]
    return Event(table.names[name], float(table.start[row] / 1e3))


def pack_pairs(first: Ints, second: Ints) -> Ints:
    """Return one key for each pair of indexes, so that numpy can sort and count the pairs."""
    return (first.astype(np.int64) << _PAIR_BITS) + second


def unpack_pair(key: int) -> tuple[int, int]:
    return divmod(key, 1 << _PAIR_BITS)


def heaviest(keys: Ints, values: Ints, weights: Ints) -> dict[int, int]:
    """Return for each key the value that has the most weight with it."""
    pairs, index = np.unique(pack_pairs(keys, values), return_inverse=True)
    lightest_first = pairs[np.argsort(np.bincount(index, weights, len(pairs)), kind="stable")]
    return dict(map(unpack_pair, lightest_first.tolist()))


def _operators_with_replays(trace: RankTrace) -> Ints:
    """Return `launching_operator`, changed for each kernel of a CUDA graph whose origin is found.

    A replay runs no operator, but the trace may hold an earlier run of the same operators.
    """
    table = trace.table
    rows = trace.device_rows
    operators = trace.launching_operator
    is_kernel = ~trace.is_device_copy
    is_replayed = trace.is_from_graph & is_kernel
    if not is_replayed.any():
        return operators
    is_eager = is_kernel & ~is_replayed & np.append(trace.host.kind == Kind.OPERATOR, False)[operators]
    by_start = np.argsort(table.start[rows], kind="stable")
    eager = by_start[is_eager[by_start]]
    names = table.name[rows].astype(np.int32)
    origins = _GraphOrigins(trace, names[eager], operators[eager])

    replayed = by_start[is_replayed[by_start]]
    replayed = replayed[np.argsort(trace.launch[replayed], kind="stable")]
    result = operators.copy()
    for replay in np.split(replayed, np.flatnonzero(np.diff(trace.launch[replayed])) + 1):
        origin = origins.operators_of(names[replay])
        result[replay] = np.where(origin >= 0, origin, operators[replay])
    return result


class _GraphOrigins:
    """Finds the operators that a CUDA graph's kernels came from."""

    def __init__(self, trace: RankTrace, eager_names: Ints, eager_operators: Ints) -> None:
        """The arrays describe the kernels that operators launched outside any graph, by start."""
        self._eager_sequence = eager_names.tobytes()
        self._eager_operators = eager_operators
        self._captures = _graph_captures(trace)
        self._by_kernel_name = _only_operator_of_each_kernel(trace, eager_names, eager_operators)
        self._cache: dict[bytes, Ints] = {}

    def operators_of(self, kernel_names: Ints) -> Ints:
        """Return the operator's node for each kernel of one replay, or `NO_NODE`."""
        sequence = kernel_names.tobytes()
        if sequence not in self._cache:
            self._cache[sequence] = self._search(kernel_names)
        return self._cache[sequence]

    def _search(self, kernel_names: Ints) -> Ints:
        """Try an eager run of the same kernels, then the only capture of that length, then each kernel's name."""
        first, misalignment = divmod(self._eager_sequence.find(kernel_names.tobytes()), kernel_names.itemsize)
        # Where nothing is found, the position is -1, which leaves a remainder too.
        if misalignment == 0:
            return self._eager_operators[first : first + len(kernel_names)]
        same_length = [capture for capture in self._captures if len(capture) == len(kernel_names)]
        if len(same_length) == 1:
            return same_length[0]
        return np.array([self._by_kernel_name.get(name, NO_NODE) for name in kernel_names.tolist()])


def _graph_captures(trace: RankTrace) -> list[Ints]:
    """Return for each capture of a CUDA graph the operator of each of its launches, in order."""
    launches = np.flatnonzero(trace.host_named(classify.is_launch_call))
    launches = launches[np.argsort(trace.host_start(launches), kind="stable")]
    launch_times = trace.host_start(launches)
    begins = np.sort(trace.host_start(trace.host_named(classify.begins_graph_capture)))
    ends = np.sort(trace.host_start(trace.host_named(classify.ends_graph_capture)))
    spans = zip(np.searchsorted(launch_times, begins), np.searchsorted(launch_times, ends), strict=False)
    return [trace.host.nearest(launches[first:last], trace.host.kind == Kind.OPERATOR) for first, last in spans]


def _only_operator_of_each_kernel(trace: RankTrace, kernel_names: Ints, operators: Ints) -> dict[int, int]:
    """Return an operator's node for each kernel name that only one operator with one set of shapes launched.

    One kernel can serve many shapes, and its name then says nothing of which.
    """
    calls: defaultdict[int, dict[tuple[int, int], int]] = defaultdict(dict)
    columns = (kernel_names, trace.host.name[operators], trace.table.dims[trace.host.rows[operators]], operators)
    for kernel, name, dims, node in zip(*(column.tolist() for column in columns), strict=True):
        calls[kernel][name, dims] = node
    return {kernel: next(iter(nodes.values())) for kernel, nodes in calls.items() if len(nodes) == 1}
