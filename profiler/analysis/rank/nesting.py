"""Work out which events lie inside which, with no Python loop over events.

A row is an event's index in the `EventTable`, and a node is its index in a `CallTree`. A lane is a thread or a stream.
"""

import numpy as np
from numpy.typing import NDArray

from profiler.trace.table import MAX_TIME_NS, EventTable, Ints, Mask

Floats = NDArray[np.float64]

NO_NODE = -1
# Parents are found for this many nodes at a time, which bounds the size of the temporary arrays.
_NODES_PER_SLICE = 1 << 18


def on_axis(lane: Ints, time: Ints) -> Ints:
    """Return positions on an axis that lays all lanes end to end, so that events on different lanes never overlap."""
    position = lane.astype(np.int64)
    position *= MAX_TIME_NS
    position += time
    return position


class CallTree:
    """The chosen events as a tree. Its nodes are ordered by lane and start, each parent before its children.

    Each attribute has one entry for each node. `start` is a position of `on_axis`, and not a time.
    """

    def __init__(self, table: EventTable, chosen: Mask) -> None:
        rows = np.flatnonzero(chosen).astype(np.int32)
        start = on_axis(table.lane[rows], table.start[rows])
        order = np.argsort(start, kind="stable")
        self.start = start[order]
        rows = rows[order]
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
        self.parent = _find_parents(self.start + self.duration)

    def __len__(self) -> int:
        return len(self.rows)

    def mask_of(self, nodes: Ints) -> Mask:
        """Return one flag for each node of the tree, which is set for these nodes."""
        mask = np.zeros(len(self), bool)
        mask[nodes] = True
        return mask

    def self_time(self) -> Floats:
        """Return the time that each node spends outside its children."""
        in_children = np.bincount(self.parent + 1, self.duration, len(self) + 1)[1:]
        return np.maximum(np.subtract(self.duration, in_children, out=in_children), 0, out=in_children)

    def long_stretches(self, min_ns: int) -> tuple[Ints, Ints, Ints]:
        """Return start, end and node of each stretch of at least `min_ns` that a node spends outside its children."""
        end = self.start + self.duration
        next_start = np.append(self.start[1:], np.iinfo(np.int64).max)
        # One kind of stretch lasts from a node's start until its first child or its end.
        leading = np.flatnonzero(np.minimum(next_start, end) - self.start >= min_ns)
        # The other lasts from a child's end until the next child or the parent's end.
        children = np.flatnonzero((self.parent >= 0) & (end[self.parent] - end >= min_ns))
        following = np.maximum(np.searchsorted(self.start, end[children]), children + 1)
        until = np.minimum(next_start[following - 1], end[self.parent[children]])
        is_long = until - end[children] >= min_ns
        children = children[is_long]
        return (
            np.append(self.start[leading], end[children]) % MAX_TIME_NS,
            np.append(np.minimum(next_start, end)[leading], until[is_long]) % MAX_TIME_NS,
            np.append(leading, self.parent[children]),
        )

    def enclosing(self, positions: Ints) -> Ints:
        """Return the innermost node around each position of `on_axis`, or `NO_NODE`."""
        nodes = np.searchsorted(self.start, positions, "right") - 1
        pending = np.flatnonzero(nodes >= 0)
        while len(pending):
            candidates = nodes[pending]
            pending = pending[self.start[candidates] + self.duration[candidates] < positions[pending]]
            nodes[pending] = self.parent[nodes[pending]]
            pending = pending[nodes[pending] >= 0]
        return nodes

    def nearest(self, nodes: Ints, wanted: Mask) -> Ints:
        """Return for each node itself if it is wanted, else its closest wanted ancestor, else `NO_NODE`."""
        nodes = nodes.copy()
        pending = np.flatnonzero(nodes >= 0)
        while len(pending):
            pending = pending[~wanted[nodes[pending]]]
            nodes[pending] = self.parent[nodes[pending]]
            pending = pending[nodes[pending] >= 0]
        return nodes

    def outermost(self, wanted: Mask) -> Ints:
        """Return the wanted nodes that lie inside no other wanted node."""
        nodes = np.flatnonzero(wanted)
        if not len(nodes):
            return nodes
        end = self.start[nodes] + self.duration[nodes]
        return nodes[end > np.append(-1, np.maximum.accumulate(end)[:-1])]

    def roll_up(self, nodes: Ints, amounts: Ints | Floats) -> Floats:
        """Give each amount to its node and to all of that node's ancestors, and return every node's total."""
        totals = np.zeros(len(self))
        while (has_node := nodes >= 0).any():
            nodes, index = np.unique(nodes[has_node], return_inverse=True)
            amounts = np.bincount(index, amounts[has_node])
            totals[nodes] += amounts
            nodes = self.parent[nodes]
        return totals

    def depth(self) -> Ints:
        """Return the number of each node's ancestors."""
        depth = (self.parent >= 0).astype(np.int32)
        ancestor = self.parent.copy()
        while len(pending := np.flatnonzero(ancestor >= 0)):
            above = ancestor[pending]
            depth[pending] += depth[above]
            ancestor[pending] = ancestor[above]
        return depth


def _find_parents(end: Ints) -> Ints:
    """Return for each node the nearest earlier one that ends no sooner.

    The first candidate is the node before. While a candidate ends too soon, the node jumps to that one's candidate.
    """
    parent = np.arange(-1, len(end) - 1, dtype=np.int32)
    for first in range(1, len(end), _NODES_PER_SLICE):
        pending = np.arange(first, min(first + _NODES_PER_SLICE, len(end)), dtype=np.int32)
        while len(pending):
            pending = pending[end[parent[pending]] < end[pending]]
            parent[pending] = parent[parent[pending]]
            pending = pending[parent[pending] >= 0]
    return parent
