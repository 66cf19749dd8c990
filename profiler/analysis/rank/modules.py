"""Time by module, where Python stacks were recorded: forward, backward and recomputation, on host and device."""

import re
from typing import Any

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.device import heaviest
from profiler.analysis.rank.nesting import NO_NODE, CallTree
from profiler.analysis.rank_summary import CodeTime
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import Ints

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
