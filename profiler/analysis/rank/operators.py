"""Add up a rank's operators by name and by input shape."""

import numpy as np

from profiler.analysis.rank.nesting import Floats
from profiler.analysis.rank.operator_costs import cost_of
from profiler.analysis.rank.rank_trace import RankTrace
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Operator, OperatorShape
from profiler.trace.classify import TENSOR_CORE_KINDS, Kind, operator_kind
from profiler.trace.table import ARGUMENTS_MARK, Ints

# A summary keeps this many rows of operators by shape.
_MAX_SHAPES = 500
# Up to this many possible keys, a table with one entry for each takes the place of a sort.
_MAX_KEYS_WITHOUT_SORT = 1 << 22


def shape_text(text: bytes) -> str:
    """Return the input shapes in one of `EventTable.texts` as they are shown, such as `[[8, 4], [4, 2]]`."""
    shapes = text.partition(ARGUMENTS_MARK)[0]
    return b"".join(shapes.split()).decode(errors="replace").replace(",", ", ")


class OperatorTotals:
    """The totals of the host's nodes. Each array has one entry for each distinct pair of a name and input shapes."""

    def __init__(self, trace: RankTrace, windows: StepWindows) -> None:
        table = trace.table
        host = trace.host
        self._trace = trace
        self._windows = windows
        shape_count = len(table.texts)
        keys, group = _group(
            host.name.astype(np.int64) * shape_count + table.dims[host.rows], len(table.names) * shape_count
        )
        size = len(keys)
        self._name, self._dims = np.divmod(keys, shape_count)
        self._is_operator_name = np.zeros(len(table.names), bool)
        self._is_operator_name[host.name[host.kind == Kind.OPERATOR]] = True
        self._is_measured = (table.start < windows.cutoff)[host.rows]
        """A flag for each host node."""

        # An operator that calls its own overload would otherwise count that time twice.
        is_outer = (host.parent < 0) | (host.name[host.parent] != host.name)
        self._count = np.bincount(group, minlength=size)
        self._self_host_us = np.bincount(group, trace.self_time, size) / 1e3
        self._total_host_us = np.bincount(group, host.duration * is_outer, size) / 1e3
        self._device_us = np.zeros(size)
        self._self_device_us = np.zeros(size)
        if trace.has_device:
            launchers, device_ns = _launchers_with_device_time(trace)
            self._device_us = np.bincount(group, trace.device_time * is_outer, size) / 1e3
            self._self_device_us = np.bincount(group[launchers], device_ns, size) / 1e3

        # An operator with FLOPs counts once, even inside another, as in attention and always under autocast.
        is_heavy = trace.host_named(lambda name: operator_kind(name) in TENSOR_CORE_KINDS)
        has_flops = host.mask_of(host.outermost(is_heavy))
        calls_with_flops = np.bincount(group, has_flops, size)
        self._flops = self._count_flops(calls_with_flops)
        measured_calls = np.bincount(group, has_flops & self._is_measured, size)
        measured_flops = self._flops / np.maximum(calls_with_flops, 1) * measured_calls
        self.step_flops = float(measured_flops.sum() / windows.measured_count)
        """The floating-point operations of one step."""

    def by_name(self, sources: dict[int, str]) -> list[Operator]:
        """Return the operators and ranges, largest first. `sources` has their places in the code, by name index."""
        host = self._trace.host
        names = self._trace.table.names

        def add_up(values: Ints | Floats) -> list[float]:
            return np.bincount(self._name, values, len(names)).tolist()

        count = add_up(self._count)
        self_host_us = add_up(self._self_host_us)
        total_host_us = add_up(self._total_host_us)
        device_us = add_up(self._device_us)
        self_device_us = add_up(self._self_device_us)
        flops = add_up(self._flops)
        step_count, step_self_host_us, step_self_device_us = self._step_means_by_name()
        is_listed = self._is_operator_name.copy()
        is_listed[host.name[host.kind == Kind.ANNOTATION]] = True
        operators = [
            Operator(
                name=names[name],
                count=int(count[name]),
                self_host_us=_rounded(self_host_us[name]),
                total_host_us=_rounded(total_host_us[name]),
                device_us=_rounded(device_us[name]),
                self_device_us=_rounded(self_device_us[name]),
                is_range=not self._is_operator_name[name],
                flops=float(flops[name]) or None,
                flops_per_second=_per_second(flops[name], device_us[name] or total_host_us[name]),
                source=sources.get(name),
                step_count=_rounded(step_count[name]),
                step_self_host_us=_rounded(step_self_host_us[name]),
                step_self_device_us=_rounded(step_self_device_us[name]),
            )
            for name in np.flatnonzero(is_listed).tolist()
        ]
        return sorted(operators, key=lambda operator: (-operator.self_device_us, -operator.self_host_us, operator.name))

    def by_shape(self) -> list[OperatorShape]:
        """Return the largest operators that have input shapes, with one row for each set of shapes."""
        table = self._trace.table
        groups = np.flatnonzero((self._dims != 0) & self._is_operator_name[self._name])
        groups = groups[np.argsort(-(self._total_host_us + self._device_us)[groups], kind="stable")]
        return [
            OperatorShape(
                name=table.names[self._name[group]],
                shapes=shape_text(table.texts[self._dims[group]]),
                count=int(self._count[group]),
                self_host_us=_rounded(self._self_host_us[group]),
                total_host_us=_rounded(self._total_host_us[group]),
                device_us=_rounded(self._device_us[group]),
                flops=float(self._flops[group]) or None,
                flops_per_second=_per_second(self._flops[group], self._device_us[group] or self._total_host_us[group]),
            )
            for group in groups[:_MAX_SHAPES].tolist()
        ]

    def _count_flops(self, calls: Ints) -> Floats:
        table = self._trace.table
        flops = np.zeros(len(calls))
        for group in np.flatnonzero(calls).tolist():
            if cost := cost_of(table.names[self._name[group]], table.texts[self._dims[group]]):
                flops[group] = cost.flops * calls[group]
        flops[~np.isfinite(flops)] = 0
        return flops

    def _step_means_by_name(self) -> tuple[Floats, Floats, Floats]:
        """Return the calls, the self host time and the self device time of each name in the mean complete step."""
        trace = self._trace
        names = trace.host.name
        size = len(trace.table.names)
        steps = self._windows.measured_count
        launchers, device_ns = _launchers_with_device_time(trace)
        return (
            np.bincount(names, self._is_measured, size) / steps,
            np.bincount(names, trace.self_time * self._is_measured, size) / 1e3 / steps,
            np.bincount(names[launchers], device_ns * self._is_measured[launchers], size) / 1e3 / steps,
        )


def _group(keys: Ints, limit: int) -> tuple[Ints, Ints]:
    """Return the distinct keys, and each key's index among them. All keys are below `limit`."""
    if limit > _MAX_KEYS_WITHOUT_SORT:
        return np.unique(keys, return_inverse=True)
    is_used = np.zeros(limit, bool)
    is_used[keys] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.int32) - 1)[keys]


def _launchers_with_device_time(trace: RankTrace) -> tuple[Ints, Ints]:
    """Return the operator's node and the duration of each device event that an operator launched."""
    has_operator = trace.launching_operator >= 0
    return trace.launching_operator[has_operator], trace.table.duration[trace.device_rows[has_operator]]


def _rounded(value: float) -> float:
    return round(float(value), 3)


def _per_second(flops: float, time_us: float) -> float | None:
    if not flops or not time_us:
        return None
    return float(flops / time_us * 1e6)
