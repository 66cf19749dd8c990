"""Add stretches of time up into a record of bounded size, one after the other."""

import copy

from profiler.store.attempt import Spent, TimeSpent
from profiler.watcher.activities import Doing

_MOST_PARTS, _MOST_SLICES = 60, 120


class TimeBook:
    def __init__(self, spent: TimeSpent) -> None:
        self.spent, self.seconds = spent, spent.seconds
        self._parts = {Doing(part.activity, part.where, part.detail): part for part in spent.parts}

    def copy(self) -> "TimeBook":
        return TimeBook(copy.deepcopy(self.spent))

    def add(self, doing: Doing, seconds: float) -> None:
        if seconds <= 0:
            return
        if doing not in self._parts and len(self._parts) >= _MOST_PARTS:
            doing = Doing(doing.activity)
        if doing not in self._parts:
            self._parts[doing] = Spent(doing.activity, 0, doing.where, doing.detail)
            self.spent.parts.append(self._parts[doing])
        self._parts[doing].seconds += seconds
        self._add_to_chart(doing.activity, self.seconds, self.seconds + seconds)
        self.seconds += seconds

    def _add_to_chart(self, activity: str, start: float, end: float) -> None:
        spent = self.spent
        while end >= _MOST_SLICES * spent.slice_seconds:
            pairs = zip(spent.slices[::2], [*spent.slices[1::2], {}], strict=False)
            spent.slices = [
                {name: one.get(name, 0) + other.get(name, 0) for name in one | other} for one, other in pairs
            ]
            spent.slice_seconds *= 2
        width = spent.slice_seconds
        for at in range(int(start / width), int(end / width) + 1):
            spent.slices += [{} for _ in range(at + 1 - len(spent.slices))]
            own = max(min(end, (at + 1) * width) - max(start, at * width), 0)
            spent.slices[at][activity] = spent.slices[at].get(activity, 0) + own
