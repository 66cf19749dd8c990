"""The structures that every part of one rank's analysis shares."""

from functools import cached_property
from typing import Any

import numpy as np

from profiler.analysis.rank.graph_kernels import operators_of_replays
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.nesting import NO_NODE, CallTree, on_axis
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints, Mask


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
