"""Which events lie inside which, with no Python loop over events."""

from typing import Any

import numpy as np

from profiler.trace.table import MAX_TIME_NS, EventTable, Ints, Mask

NO_NODE = -1
_SLICE = 1 << 18


def on_axis(lane: Ints, time: Ints) -> Ints:
    """All lanes laid end to end, so that events on different lanes never overlap."""
    position = lane.astype(np.int64)
    position *= MAX_TIME_NS
    position += time
    return position


class CallTree:
    """Nodes are the chosen events, ordered by lane and start, each parent before its children."""

    def __init__(self, table: EventTable, chosen: Mask) -> None:
        rows = np.flatnonzero(chosen).astype(np.int32)
        start = on_axis(table.lane[rows], table.start[rows])
        order = np.argsort(start, kind="stable")
        self.start, rows = start[order], rows[order]
        del start, order
        # Of events that start together, the longest is the parent.
        is_tied = np.zeros(len(rows), bool)
        is_tied[1:] = self.start[1:] == self.start[:-1]
        is_tied[:-1] |= is_tied[1:].copy()
        tied = rows[is_tied]
        rows[is_tied] = tied[np.lexsort((-table.duration[tied], self.start[is_tied]))]
        self.rows = rows
        self.duration = table.duration[rows]
        self.name = table.name[rows]
        self.kind = table.kind[rows]
        self.parent = _parents(self.start + self.duration)

    def __len__(self) -> int:
        return len(self.rows)

    def self_time(self) -> Any:
        in_children = np.bincount(self.parent + 1, self.duration, len(self) + 1)[1:]
        return np.maximum(np.subtract(self.duration, in_children, out=in_children), 0, out=in_children)

    def long_stretches(self, least: int) -> tuple[Ints, Ints, Ints]:
        """Start, end and node of each stretch of at least `least` that a node spends outside all of its children."""
        end = self.start + self.duration
        next_start = np.append(self.start[1:], np.iinfo(np.int64).max)
        first = np.flatnonzero(np.minimum(next_start, end) - self.start >= least)
        children = np.flatnonzero((self.parent >= 0) & (end[self.parent] - end >= least))
        following = np.maximum(np.searchsorted(self.start, end[children]), children + 1)
        until = np.minimum(next_start[following - 1], end[self.parent[children]])
        children, until = (values[until - end[children] >= least] for values in (children, until))
        return (
            np.append(self.start[first], end[children]) % MAX_TIME_NS,
            np.append(np.minimum(next_start, end)[first], until) % MAX_TIME_NS,
            np.append(first, self.parent[children]),
        )

    def enclosing(self, positions: Ints) -> Ints:
        """The innermost node around each position of `on_axis`."""
        node = np.searchsorted(self.start, positions, "right") - 1
        open_ = np.flatnonzero(node >= 0)
        while len(open_):
            at = node[open_]
            open_ = open_[self.start[at] + self.duration[at] < positions[open_]]
            node[open_] = self.parent[node[open_]]
            open_ = open_[node[open_] >= 0]
        return node

    def nearest(self, nodes: Ints, wanted: Mask) -> Ints:
        """For each node, itself if it is wanted, else its closest wanted ancestor."""
        nodes = nodes.copy()
        open_ = np.flatnonzero(nodes >= 0)
        while len(open_ := open_[~wanted[nodes[open_]]]):
            nodes[open_] = self.parent[nodes[open_]]
            open_ = open_[nodes[open_] >= 0]
        return nodes

    def outermost(self, wanted: Mask) -> Ints:
        """The wanted nodes that lie inside no other wanted node."""
        nodes = np.flatnonzero(wanted)
        end = self.start[nodes] + self.duration[nodes]
        return nodes[end > np.append(-1, np.maximum.accumulate(end)[:-1])] if len(nodes) else nodes

    def roll_up(self, nodes: Ints, amounts: Any) -> Any:
        """Give each amount to its node and to all of that node's ancestors."""
        totals = np.zeros(len(self))
        while (has_node := nodes >= 0).any():
            nodes, inverse = np.unique(nodes[has_node], return_inverse=True)
            amounts = np.bincount(inverse, amounts[has_node])
            totals[nodes] += amounts
            nodes = self.parent[nodes]
        return totals

    def depth(self) -> Ints:
        depth, ancestor = (self.parent >= 0).astype(np.int32), self.parent.copy()
        while len(open_ := np.flatnonzero(ancestor >= 0)):
            above = ancestor[open_]
            depth[open_], ancestor[open_] = depth[open_] + depth[above], ancestor[above]
        return depth


def _parents(end: Ints) -> Ints:
    """The parent is the nearest earlier node that ends no sooner. Each node jumps to its candidate's candidate."""
    parent = np.arange(-1, len(end) - 1, dtype=np.int32)
    for first in range(1, len(end), _SLICE):
        open_ = np.arange(first, min(first + _SLICE, len(end)), dtype=np.int32)
        while len(open_ := open_[end[parent[open_]] < end[open_]]):
            parent[open_] = parent[parent[open_]]
            open_ = open_[parent[open_] >= 0]
    return parent
