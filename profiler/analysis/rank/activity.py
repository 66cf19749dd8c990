"""
Which name has most of a cause's time, and which of its events shows that best.

The structures that every part of one rank's analysis shares.

Find the operators of a CUDA graph's kernels. A replay runs none, but the trace may hold an earlier run of them.
"""

from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np

from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.nesting import NO_NODE, CallTree, on_axis
from profiler.analysis.rank_summary import Event
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints, Mask


def operators_of_replays(table: EventTable, host: CallTree, rows: Ints, launch: Ints, operator: Ints) -> Ints:
    """`rows` are the device's events, with the host nodes of their `launch` and their `operator`.

    Returns `operator`, changed for each replayed kernel whose origin is found.
    """
    is_kernel = table.kind[rows] == Kind.KERNEL
    is_replayed = np.append(table.name_flags(classify.is_graph_launch)[host.name], False)[launch] & is_kernel
    if not is_replayed.any():
        return operator
    in_order = np.argsort(table.start[rows], kind="stable")
    is_eager = is_kernel & ~is_replayed & np.append(host.kind == Kind.OPERATOR, False)[operator]
    eager, replayed = in_order[is_eager[in_order]], in_order[is_replayed[in_order]]
    names, captures = table.name[rows].astype(np.int32), _captures(table, host)
    eager_names, by_name = (
        names[eager].tobytes(),
        _only_operator_of_each_kernel(table, host, names[eager], operator[eager]),
    )
    found, origins = operator.copy(), dict[bytes, Ints]()
    replayed = replayed[np.argsort(launch[replayed], kind="stable")]
    for own in np.split(replayed, np.flatnonzero(np.diff(launch[replayed])) + 1):
        sequence = names[own].tobytes()
        if sequence not in origins:
            first, offset = divmod(eager_names.find(sequence), names.itemsize)
            same_length = [one for one in captures if len(one) == len(own)]
            if offset == 0:
                origins[sequence] = operator[eager[first : first + len(own)]]
            elif len(same_length) == 1:
                origins[sequence] = same_length[0]
            else:
                origins[sequence] = np.array([by_name.get(name, NO_NODE) for name in names[own].tolist()])
        found[own] = np.where(origins[sequence] >= 0, origins[sequence], operator[own])
    return found


def _captures(table: EventTable, host: CallTree) -> list[Ints]:
    """For each capture of a graph, the operator of each of its launches, in order."""

    def starts_of(pattern: classify.NameTest) -> tuple[Ints, Ints]:
        nodes = np.flatnonzero(table.name_flags(pattern)[host.name])
        nodes = nodes[np.argsort(table.start[host.rows[nodes]], kind="stable")]
        return nodes, table.start[host.rows[nodes]]

    (launches, at), (_, begins), (_, ends) = map(
        starts_of, (classify.is_launch_call, classify.begins_graph_capture, classify.ends_graph_capture)
    )
    spans = zip(np.searchsorted(at, begins), np.searchsorted(at, ends), strict=False)
    return [host.nearest(launches[first:last], host.kind == Kind.OPERATOR) for first, last in spans]


def _only_operator_of_each_kernel(table: EventTable, host: CallTree, names: Ints, operators: Ints) -> dict[int, int]:
    """One kernel can serve many shapes, and its name then says nothing of which."""
    calls: defaultdict[int, dict[tuple[int, int], int]] = defaultdict(dict)
    columns = (names, host.name[operators], table.dims[host.rows[operators]], operators)
    for kernel, name, dims, node in zip(*(column.tolist() for column in columns), strict=True):
        calls[kernel][name, dims] = node
    return {kernel: next(iter(own.values())) for kernel, own in calls.items() if len(own) == 1}


class Activity:
    def __init__(self, table: EventTable) -> None:
        self.table = table
        self.host = CallTree(table, table.of_kind(Kind.OPERATOR, Kind.ANNOTATION, Kind.RUNTIME))
        self.device_rows = np.flatnonzero(table.of_kind(Kind.KERNEL, Kind.COPY))
        is_kernel = table.kind[self.device_rows] == Kind.KERNEL
        self.is_device_communication = (
            is_kernel & table.name_flags(classify.is_communication_kernel)[table.name[self.device_rows]]
        )
        self.is_device_compute = is_kernel & ~self.is_device_communication
        self.is_device_copy = ~is_kernel

    @property
    def has_device(self) -> bool:
        return len(self.device_rows) > 0

    def host_named(self, test: classify.NameTest) -> Mask:
        return self.table.name_flags(test)[self.host.name]

    def host_time(self, nodes: Ints | Mask, bridge: int = 0) -> Intervals:
        return Intervals.of(self.table, self.host.rows[nodes], bridge)

    @cached_property
    def self_time(self) -> Any:
        return self.host.self_time()

    @cached_property
    def launch(self) -> Ints:
        """For each device event, the host node that launched it. Some vendors link them by torch's external id."""
        table, is_call = self.table, self.host.kind == Kind.RUNTIME
        launch = np.full(len(self.device_rows), NO_NODE)
        if self.has_device:
            has_no_correlation = table.correlation[self.host.rows] < 0
            for ids, least, candidates in (
                (table.correlation, 0, is_call),
                (table.external, 1, is_call & has_no_correlation),
                (table.external, 1, ~is_call),
            ):
                nodes, open_ = (
                    np.flatnonzero(candidates),
                    np.flatnonzero((launch < 0) & (ids[self.device_rows] >= least)),
                )
                if len(nodes) and len(open_):
                    known, wanted = ids[self.host.rows[nodes]], ids[self.device_rows[open_]]
                    order = np.argsort(known, kind="stable")
                    match = order[np.minimum(np.searchsorted(known[order], wanted), len(order) - 1)]
                    launch[open_] = np.where(known[match] == wanted, nodes[match], NO_NODE)
        return launch

    @cached_property
    def issued(self) -> Ints:
        """When each device event was launched. It belongs to that step, and may run during the next."""
        rows = self.device_rows.copy()
        rows[self.launch >= 0] = self.host.rows[self.launch[self.launch >= 0]]
        return self.table.start[rows]

    @cached_property
    def launching_operator(self) -> Ints:
        return self.host.nearest(self.launch, self.host.kind != Kind.RUNTIME)

    @cached_property
    def kernel_operator(self) -> Ints:
        """The same, but for a graph's kernel the operator that it was captured from, where the trace shows that."""
        return operators_of_replays(self.table, self.host, self.device_rows, self.launch, self.launching_operator)

    @cached_property
    def device_time(self) -> Any:
        """For each host node, the device time of all that was launched inside it."""
        return self.host.roll_up(self.launch, self.table.duration[self.device_rows])

    @cached_property
    def top_operators(self) -> Ints:
        """The `aten::` operators that the program called itself."""
        return self.host.outermost(self.host_named(classify.is_tensor_operator) & self.on_working_thread)

    @cached_property
    def on_working_thread(self) -> Mask:
        """False on gloo's own threads, whose operators are part of a collective."""
        table = self.table
        is_helper = np.zeros(len(table.lanes), bool)
        is_helper[table.lane[table.named(classify.is_host_collective)]] = True
        is_helper[table.lane[table.named(classify.is_on_training_thread)]] = False
        return ~is_helper[table.lane[self.host.rows]]

    @cached_property
    def on_program_thread(self) -> Mask:
        """The thread that steps, with those that work for it. If that one runs no operator, all that do."""
        table, host = self.table, self.host
        lane, is_operator = table.lane[host.rows], host.kind == Kind.OPERATOR
        is_program = np.zeros(len(table.lanes), bool)
        is_program[table.lane[table.of_kind(Kind.STEP)]] = True
        if not (is_program[lane] & is_operator).any():
            is_program[lane[(is_operator | self.host_named(classify.is_data_wait)) & self.on_working_thread]] = True
        is_program[lane[self.host_named(classify.is_backward)]] = True
        is_program[lane[self.launch[self.launch >= 0][~self.is_device_copy[self.launch >= 0]]]] = True
        return is_program[lane]

    def callers(self, nodes: Ints) -> Ints:
        """For each node, the operator that the program called, or else the node itself."""
        is_top = np.zeros(len(self.host), bool)
        is_top[self.top_operators] = True
        top = self.host.nearest(nodes, is_top)
        return np.where(top >= 0, top, nodes)

    @cached_property
    def data_wait(self) -> Intervals:
        return self.host_time(self.host_named(classify.is_data_wait))

    @cached_property
    def garbage_collection(self) -> Intervals:
        return Intervals.of(self.table, self.table.of_kind(Kind.GC))

    @cached_property
    def device_compute(self) -> Intervals:
        return Intervals.of(self.table, self.device_rows[self.is_device_compute])

    @cached_property
    def device_busy(self) -> Intervals:
        return Intervals.of(self.table, self.device_rows)

    @cached_property
    def collective_callers(self) -> Ints:
        """For each of `collective_rows` that is a send or a receive on the host, the row of its call. Else -1."""
        table, host, rows = self.table, self.host, self.collective_rows
        calls = np.flatnonzero(self.host_named(classify.is_point_to_point_call))
        if not len(calls):
            return np.full(len(rows), -1)
        # Its range begins inside the call and outlives it, so the call is not its parent.
        position = on_axis(table.lane[rows], table.start[rows])
        call = calls[np.maximum(np.searchsorted(host.start[calls], position, "right") - 1, 0)]
        return np.where(
            (host.start[call] <= position) & (position <= host.start[call] + host.duration[call]), host.rows[call], -1
        )

    @cached_property
    def collective_starts(self) -> Ints:
        """A send is under way before its range begins, so it counts from its call."""
        return self.table.start[np.where(self.collective_callers >= 0, self.collective_callers, self.collective_rows)]

    @cached_property
    def collective_rows(self) -> Ints:
        """Communication kernels and host collectives, by start."""
        on_host = self.host.rows[self.host_named(classify.is_host_collective)]
        rows = np.append(self.device_rows[self.is_device_communication], on_host)
        return rows[np.argsort(self.table.start[rows], kind="stable")]


def costliest_event(table: EventTable, rows: Ints, times: Ints) -> Event:
    """`times` is what each of the rows stands for. Of the name that has most of it, the row that has most."""
    name = np.bincount(table.name[rows], times + 1).argmax()
    row = rows[np.where(table.name[rows] == name, times, -1).argmax()]
    return Event(table.names[name], float(table.start[row] / 1e3))


def typical_event(table: EventTable, rows: Ints) -> Event:
    """Of many calls that are each small, the one in the middle."""
    row = rows[len(rows) // 2]
    return Event(table.names[table.name[row]], float(table.start[row] / 1e3))
