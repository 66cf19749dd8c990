"""The structures that every part of one rank's analysis shares."""

from functools import cached_property
from typing import Any

import numpy as np

from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.nesting import NO_NODE, CallTree
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints, Mask

# Python between two operators takes less than this. A longer gap is a wait.
_DISPATCH_GAP_NS = 200_000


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

    def host_named(self, test: Any) -> Mask:
        return self.table.name_flags(test)[self.host.name]

    def host_time(self, nodes: Ints | Mask, bridge: int = 0) -> Intervals:
        return Intervals.of(self.table, self.host.rows[nodes], bridge)

    @cached_property
    def self_time(self) -> Any:
        return self.host.self_time()

    @cached_property
    def launch(self) -> Ints:
        """For each device event, the host node that launched it."""
        calls = np.flatnonzero(self.host.kind == Kind.RUNTIME)
        wanted = self.table.correlation[self.device_rows]
        if not len(calls):
            return np.full(len(wanted), NO_NODE)
        ids = self.table.correlation[self.host.rows[calls]]
        order = np.argsort(ids, kind="stable")
        match = order[np.minimum(np.searchsorted(ids[order], wanted), len(order) - 1)]
        return np.where((ids[match] == wanted) & (wanted >= 0), calls[match], NO_NODE)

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
    def host_compute(self) -> Intervals:
        """When the host was at work rather than waiting for a collective."""
        is_leaf = np.append(self.host.parent[1:] != np.arange(len(self.host) - 1), True)[: len(self.host)]
        other = is_leaf & (self.host.kind == Kind.OPERATOR) & self.on_working_thread
        other &= ~self.host_named(lambda name: classify.is_tensor_operator(name) or classify.is_dispatch_only(name))
        return self.host_time(np.append(self.top_operators, np.flatnonzero(other)), _DISPATCH_GAP_NS)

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
    def collective_rows(self) -> Ints:
        """Communication kernels and host collectives, by start."""
        on_host = self.host.rows[self.host_named(classify.is_host_collective)]
        rows = np.append(self.device_rows[self.is_device_communication], on_host)
        return rows[np.argsort(self.table.start[rows], kind="stable")]

    @cached_property
    def exposed_communication(self) -> Intervals:
        """Communication that no work hides."""
        rows = self.collective_rows
        on_device = self.table.kind[rows] == Kind.KERNEL
        exposed = Intervals.of(self.table, rows[on_device]) - self.device_compute
        if on_device.all():
            return exposed
        working = self.host_compute | self.data_wait | self.garbage_collection | self.device_compute
        return exposed | (Intervals.of(self.table, rows[~on_device]) - working)
