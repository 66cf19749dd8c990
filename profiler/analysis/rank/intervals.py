"""Sets of time, as sorted and disjoint intervals of nanoseconds."""

from dataclasses import dataclass

import numpy as np

from profiler.trace.table import EventTable, Ints, Mask

# This stands for infinity. It is later than any time in a trace, and sums with it still fit in 64 bits.
_FAR = 1 << 60


@dataclass(frozen=True)
class Intervals:
    """A set of time. The operators `|`, `&`, `-` and `~` give the union, intersection, difference and complement."""

    start: Ints
    end: Ints

    @classmethod
    def covering(cls, start: Ints, end: Ints, bridge: int = 0) -> "Intervals":
        """Return the union of intervals in any order, with gaps of up to `bridge` closed."""
        if not len(start):
            return cls(start, end)
        order = np.argsort(start, kind="stable")
        start = start[order]
        latest_end = np.maximum.accumulate(end[order])
        after_gap = np.flatnonzero(start[1:] > latest_end[:-1] + bridge) + 1
        return cls(start[np.append(0, after_gap)], latest_end[np.append(after_gap - 1, len(start) - 1)])

    @classmethod
    def of(cls, table: EventTable, rows: Ints | Mask, bridge: int = 0) -> "Intervals":
        """Return the time that these events cover."""
        return cls.covering(table.start[rows], table.end(rows), bridge)

    @classmethod
    def none(cls) -> "Intervals":
        """Return the empty set."""
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int64))

    @property
    def lengths(self) -> Ints:
        return self.end - self.start

    @property
    def total(self) -> int:
        return int(self.lengths.sum())

    def __or__(self, other: "Intervals") -> "Intervals":
        if not len(self.start):
            return other
        if not len(other.start):
            return self
        return Intervals.covering(np.append(self.start, other.start), np.append(self.end, other.end))

    def __invert__(self) -> "Intervals":
        return Intervals(np.append(-_FAR, self.end), np.append(self.start, _FAR))

    def __and__(self, other: "Intervals") -> "Intervals":
        outside = ~self | ~other
        return Intervals(outside.end[:-1], outside.start[1:])

    def __sub__(self, other: "Intervals") -> "Intervals":
        return self & ~other

    def where(self, is_kept: Mask) -> "Intervals":
        """Return the intervals whose flag is set."""
        return Intervals(self.start[is_kept], self.end[is_kept])

    def within(self, start: Ints, end: Ints) -> Ints:
        """Return how much of each given interval this set covers."""
        return self._total_before(end) - self._total_before(start)

    def holds(self, times: Ints) -> Mask:
        """Return whether each time lies in this set."""
        return self.within(times, times + 1) > 0

    def has_start(self, times: Ints) -> Mask:
        """Return whether an interval starts exactly at each time."""
        return np.append(self.start, _FAR)[np.searchsorted(self.start, times)] == times

    def time_after(self, start: Ints, amount: Ints) -> Ints:
        """Return when this set has covered `amount` more since each `start`, or else when it ends."""
        if not len(self.start):
            return start
        covered = np.cumsum(self.lengths)
        wanted = self._total_before(start) + amount
        index = np.minimum(np.searchsorted(covered, wanted), len(covered) - 1)
        return np.maximum(self.end[index] - np.maximum(covered[index] - wanted, 0), start)

    def _total_before(self, times: Ints) -> Ints:
        if not len(self.start):
            return np.zeros(len(times), np.int64)
        lengths = self.lengths
        index = last_at_or_before(self.start, times)
        return (np.cumsum(lengths) - lengths)[index] + np.clip(times - self.start[index], 0, lengths[index])


def last_at_or_before(ascending: Ints, values: Ints) -> Ints:
    """Return for each value the index of the last entry that is no larger, or 0 if there is none."""
    return np.maximum(np.searchsorted(ascending, values, "right") - 1, 0)


def has_any_between(ascending: Ints, start: Ints, end: Ints) -> Mask:
    """Return for each pair of `start` and `end` whether an entry lies at or after the first and before the second."""
    return np.searchsorted(ascending, end) > np.searchsorted(ascending, start)
