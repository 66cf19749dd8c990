"""
The time of the thread that steps, as a tree of Python functions, for a flame graph.

Time by source line where there are samples, and else by function where there are stacks.

Time by module, where Python stacks were recorded: forward, backward and recomputation, on host and device.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.device import heaviest
from profiler.analysis.rank.locator import NOWHERE, Locator, Sampled
from profiler.analysis.rank.nesting import NO_NODE, CallTree
from profiler.analysis.rank_summary import CodeTime, PythonCall
from profiler.common.stacks import Location, name_line
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints

_MAX_ROWS = 1000
_FORWARD, _BACKWARD, _RECOMPUTE = range(3)


class Modules:
    def __init__(self, activity: Activity) -> None:
        table = activity.table
        self._activity, self._table = activity, table
        is_call = table.of_kind(Kind.PYTHON) & table.named(classify.is_module_call)
        is_node = table.of_kind(Kind.OPERATOR) & table.named(classify.is_autograd_node) & is_call.any()
        self._tree = tree = CallTree(table, is_call | is_node)
        self._is_call = tree.kind == Kind.PYTHON
        self._given = table.meta("stepProfiler", "module_names", dict) or {}
        in_backward = tree.nearest(np.arange(len(tree)), ~self._is_call) >= 0
        self._phase = np.where(self._is_call, np.where(in_backward, _RECOMPUTE, _FORWARD), _BACKWARD)
        self._call = np.where(self._is_call, np.arange(len(tree)), NO_NODE)
        """For each node, the call of a module that it is, or that it differentiates."""
        if len(tree):
            self._call[~self._is_call] = self._differentiated(np.flatnonzero(~self._is_call))

    def names_at(self, positions: Ints) -> list[str | None]:
        """Of the innermost module at each position of `on_axis`."""
        calls = np.append(self._call, NO_NODE)[self._tree.enclosing(positions)]
        labels = {name: self._name(name)[0] for name in set(self._tree.name[calls[calls >= 0]].tolist())}
        return [labels.get(name) for name in np.append(self._tree.name, -1)[calls].tolist()]

    def summarise(self) -> list[CodeTime]:
        """A module's time includes that of the modules which it calls."""
        activity, tree, size = self._activity, self._tree, len(self._table.names)
        if not len(tree):
            return []
        launch = activity.launch[activity.launch >= 0]
        on_device = np.bincount(
            tree.enclosing(activity.host.start[launch]) + 1,
            self._table.duration[activity.device_rows[activity.launch >= 0]],
            len(tree) + 1,
        )[1:]
        totals, calls = np.zeros((2, 3, size)), self._call
        nodes = np.flatnonzero(calls >= 0)
        calls, own = calls[nodes], np.stack([tree.self_time(), on_device])
        callers, counted = self._callers(), [np.full(len(nodes), -1)]
        while len(nodes):
            # A module that calls itself would otherwise count that time twice.
            is_new = (np.array(counted) != tree.name[calls]).all(0)
            for side in range(2):
                np.add.at(totals[side], (self._phase[nodes], tree.name[calls]), own[side, nodes] * is_new)
            goes_on = callers[calls] >= 0
            counted = [names[goes_on] for names in (*counted[-64:], tree.name[calls])]
            nodes, calls = nodes[goes_on], callers[calls][goes_on]
        count, totals = np.bincount(tree.name[self._phase == _FORWARD], minlength=size), np.round(totals / 1e3, 3)
        names = np.unique(tree.name[self._is_call])
        is_called = self._is_call & (callers >= 0) & (tree.name[callers] != tree.name)
        parents = heaviest(tree.name[is_called], tree.name[callers[is_called]], tree.duration[is_called])
        rows = []
        for at in names[np.argsort(-totals.sum((0, 1))[names], kind="stable")[:_MAX_ROWS]].tolist():
            (name, kind), (host, device) = self._name(at), np.round(totals[:, :, at].sum(1), 3).tolist()
            by_phase: list[Any] = totals[:, :, at].ravel().tolist()
            row = CodeTime(name, int(count[at]), host, device, kind, *by_phase)
            row.parent, row.event = self._name(parents[at])[0] if at in parents else None, self._table.names[at]
            rows.append(row)
        return rows

    def _callers(self) -> Ints:
        """A module that is recomputed belongs to whatever called it in the forward pass."""
        tree = self._tree
        is_called = (tree.parent >= 0) & self._is_call[tree.parent]
        forward = np.flatnonzero(self._phase == _FORWARD)[::-1]
        of_name = np.full(len(self._table.names), NO_NODE)
        of_name[tree.name[forward]] = np.where(is_called, tree.parent, NO_NODE)[forward]
        return np.where(is_called, tree.parent, np.where(self._phase == _RECOMPUTE, of_name[tree.name], NO_NODE))

    def _differentiated(self, nodes: Ints) -> Ints:
        """Several operators see one sequence number, and the last of them made the node."""
        host, table, tree = self._activity.host, self._table, self._tree
        sequence = table.sequence[host.rows]
        forward = np.flatnonzero((sequence >= 0) & ~self._activity.host_named(classify.is_backward))
        if not len(forward):
            return np.full(len(nodes), NO_NODE)
        forward = forward[np.lexsort((table.start[host.rows[forward]], sequence[forward]))]
        wanted = table.sequence[tree.rows[nodes]]
        made_by = forward[np.maximum(np.searchsorted(sequence[forward], wanted, "right") - 1, 0)]
        call = tree.enclosing(host.start[made_by])
        return np.where((sequence[made_by] == wanted) & (call >= 0) & self._is_call[call], call, NO_NODE)

    def _name(self, name: int) -> tuple[str, str]:
        """With its class. An index says little by itself, so the class then follows it."""
        label = self._table.names[name].removeprefix(classify.MODULE_PREFIX)
        kind, given = re.sub(r"_\d+$", "", label), self._given.get(label)
        if not given or not isinstance(given, str):
            return label, kind
        return f"{given} ({kind})" if given.rpartition(".")[2].isdecimal() else given, kind


_MAX_ROWS_OF_SOURCES = 300


def summarise_sources(activity: Activity, sampled: Sampled, locator: Locator) -> tuple[list[CodeTime], dict[int, str]]:
    """Also returns, for each operator's name, the place that has most of its time."""
    host, rows = activity.host, defaultdict[str, Counter[str]](Counter)

    def add(spots: np.ndarray, **columns: np.ndarray) -> None:
        for column, values in columns.items():
            for spot, total in enumerate(np.bincount(spots + 1, values)[1:].tolist()):
                if total:
                    rows[locator.spots[spot].where][column] += total

    busiest: dict[int, int] = {}
    has_stacks, has_samples = len(locator.functions) > 0, len(sampled.at) > 0
    if has_stacks or (has_samples and activity.has_device):
        top = host.outermost(host.kind == Kind.OPERATOR)
        spots = locator.of_calls(top)
        add(spots, device=activity.device_time[top])
        if not has_samples:
            add(spots, count=np.ones(len(top)), host=host.duration[top])
        inner = np.flatnonzero(host.kind == Kind.OPERATOR)
        of_inner = spots[np.searchsorted(top, inner, "right") - 1]
        busiest = heaviest(
            *(values[of_inner != NOWHERE] for values in (host.name[inner], of_inner, host.duration[inner]))
        )
    if has_samples:
        spots, weight = locator.of_stacks(sampled.stack), sampled.weight
        add(spots, count=np.ones(len(spots)), host=weight)
        nodes, pieces = np.where(spots == NOWHERE, -1, locator.sampled_operators), []
        while (is_open := nodes >= 0).any():
            pieces.append((host.name[nodes[is_open]], spots[is_open], weight[is_open]))
            nodes = np.where(is_open, host.parent[nodes], -1)
        busiest |= heaviest(*map(np.concatenate, zip(*pieces, strict=True))) if pieces else {}
    times = [
        CodeTime(where, round(row["count"]), round(row["host"] / 1e3, 3), round(row["device"] / 1e3, 3))
        for where, row in rows.items()
    ]
    times.sort(key=lambda time: -time.host_us - time.device_us)
    return times[:_MAX_ROWS_OF_SOURCES], {name: locator.spots[spot].where for name, spot in busiest.items()}


_MAX_CALLS, _MAX_DEPTH, _MIN_SHARE = 1000, 200, 0.001
_FRAME = re.compile(r"(.+\.py)\(\d+\): (.+)")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_is_our_wrapper = re.compile(
    r"/profiler/capture/(private/|torch_compat/|probes/|collectors/|monitor|recorders/|spans\.py)"
).search
# The number of its caller, its name, and its nanoseconds. Callers come first. One without a name is passed over.
_Node = tuple[int, str, float]


def python_calls(table: EventTable, sampled: Sampled) -> list[PythonCall]:
    is_call = table.of_kind(Kind.PYTHON)
    on_stepping_thread = is_call & np.isin(table.lane, table.lane[table.of_kind(Kind.STEP)])
    if is_call.any():
        return _merged(_from_stacks(table, on_stepping_thread if on_stepping_thread.any() else is_call))
    stacks = sampled.samples.stacks
    files = ["" if _is_our_wrapper(file) else file for file in stacks.files]
    return _merged(
        (
            frame.caller,
            files[frame.file] and sampled.names.files.name_line(Location(files[frame.file], None, frame.function)),
            sampled.names.time_through(at),
        )
        for at, frame in enumerate(stacks.frames)
    )


def _from_stacks(table: EventTable, chosen: np.ndarray) -> list[_Node]:
    tree, nodes = CallTree(table, chosen), list[_Node]()
    depth, numbers = tree.depth(), np.full(len(tree) + 1, -1, np.int64)
    for level in range(min(int(depth.max()) + 1, _MAX_DEPTH)):
        own = np.flatnonzero(depth == level)
        pairs, index = np.unique(((numbers[tree.parent[own]] + 1) << 32) + tree.name[own], return_inverse=True)
        numbers[own] = len(nodes) + index
        for pair, time in zip(pairs.tolist(), np.bincount(index, tree.duration[own]).tolist(), strict=True):
            name = table.names[pair & 0xFFFFFFFF]
            frame = _FRAME.fullmatch(name)
            nodes.append(
                (
                    (pair >> 32) - 1,
                    name_line(Location(frame[1], None, frame[2])) if frame else _ADDRESS.sub("", name),
                    time,
                )
            )
    return nodes


def _merged(nodes: Iterable[_Node]) -> list[PythonCall]:
    """Those with one name and one caller become one, and the smallest are left out."""
    merged: dict[tuple[int, str], int] = {}
    calls, numbers = list[PythonCall](), list[int]()
    for caller, name, time in nodes:
        key = (numbers[caller] if caller >= 0 else -1, name)
        if not name:
            numbers.append(key[0])
            continue
        if key not in merged:
            merged[key] = len(calls)
            calls.append(PythonCall(*key, 0.0))
        numbers.append(merged[key])
        calls[merged[key]].time_us += time / 1e3
    least = _MIN_SHARE * sum(call.time_us for call in calls if call.caller < 0)
    largest = set(sorted(range(len(calls)), key=lambda at: -calls[at].time_us)[:_MAX_CALLS])
    kept, places = list[PythonCall](), {-1: -1}
    for at, call in enumerate(calls):
        if at in largest and call.time_us > least and call.caller in places:
            places[at] = len(kept)
            kept.append(PythonCall(places[call.caller], call.name[:200], round(call.time_us, 1)))
    return kept
