"""Sets of time, as sorted and disjoint intervals."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from profiler.trace.table import EventTable, Ints, Mask

_FAR = 1 << 60


@dataclass(frozen=True)
class Intervals:
    start: Ints
    end: Ints

    @classmethod
    def covering(cls, start: Ints, end: Ints, bridge: int = 0) -> "Intervals":
        """The union, with gaps of up to `bridge` closed."""
        if not len(start):
            return cls(start, end)
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        opens = np.flatnonzero(start[1:] > reach[:-1] + bridge) + 1
        return cls(start[np.append(0, opens)], reach[np.append(opens - 1, len(start) - 1)])

    @classmethod
    def of(cls, table: EventTable, rows: Ints | Mask, bridge: int = 0) -> "Intervals":
        return cls.covering(table.start[rows], table.end(rows), bridge)

    @classmethod
    def none(cls) -> "Intervals":
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int64))

    def where(self, is_kept: Mask) -> "Intervals":
        return Intervals(self.start[is_kept], self.end[is_kept])

    def has_start(self, times: Ints) -> Mask:
        return np.append(self.start, _FAR)[np.searchsorted(self.start, times)] == times

    def time_after(self, start: Ints, amount: Ints) -> Ints:
        """When this set has covered `amount` more since `start`, or else when it ends."""
        if not len(self.start):
            return start
        covered, wanted = np.cumsum(self.end - self.start), self._before(start) + amount
        index = np.minimum(np.searchsorted(covered, wanted), len(covered) - 1)
        return np.maximum(self.end[index] - np.maximum(covered[index] - wanted, 0), start)

    @property
    def total(self) -> int:
        return int((self.end - self.start).sum())

    def __or__(self, other: "Intervals") -> "Intervals":
        if not len(self.start) or not len(other.start):
            return self if len(self.start) else other
        return Intervals.covering(np.append(self.start, other.start), np.append(self.end, other.end))

    def __invert__(self) -> "Intervals":
        return Intervals(np.append(-_FAR, self.end), np.append(self.start, _FAR))

    def __and__(self, other: "Intervals") -> "Intervals":
        outside = ~self | ~other
        return Intervals(outside.end[:-1], outside.start[1:])

    def __sub__(self, other: "Intervals") -> "Intervals":
        return self & ~other

    def within(self, start: Ints, end: Ints) -> Ints:
        """How much of each given interval this set covers."""
        return self._before(end) - self._before(start)

    def holds(self, times: Ints) -> Mask:
        return self.within(times, times + 1) > 0

    def _before(self, times: Ints) -> Any:
        if not len(self.start):
            return np.zeros(len(times), np.int64)
        lengths = self.end - self.start
        index = np.maximum(np.searchsorted(self.start, times, "right") - 1, 0)
        return (np.cumsum(lengths) - lengths)[index] + np.clip(times - self.start[index], 0, lengths[index])
