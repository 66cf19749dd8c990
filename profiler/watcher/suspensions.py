"""When the job was suspended. That time is no hang, and a step that holds it is not slow."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A scheduler suspends the watcher along with the job. It then finds itself at least this much overdue.
_OVERDUE_NS = 500_000_000


class _Span(NamedTuple):
    """It began after `start` and ended before `end`, and took `least_ns` or more."""

    start: int
    end: int
    least_ns: int


class Suspensions:
    def __init__(self) -> None:
        self.is_suspended = False
        self._looked_at = 0
        self._spans: deque[_Span] = deque(maxlen=64)

    @property
    def is_lasting(self) -> bool:
        """Debuggers and samplers stop a process for moments."""
        return self.is_suspended and self._spans[-1].least_ns > _OVERDUE_NS

    def observe(self, now: int, planned_seconds: float, is_suspended: bool) -> None:
        """`planned_seconds` is how long the watcher meant to wait since the last call."""
        before, self._looked_at = self._looked_at or now, now
        overdue = now - before - int(planned_seconds * 1e9)
        if self.is_suspended:
            span = self._spans.pop()
            self._spans.append(_Span(span.start, now, span.least_ns + (now - before) * is_suspended))
        elif is_suspended or overdue > _OVERDUE_NS:
            self._spans.append(_Span(before, now, max(overdue, 0)))
        self.is_suspended = is_suspended

    def running_ns(self, began: int, now: int) -> int:
        """The part of that time in which the job could run."""
        return now - began - sum(max(span.end - max(span.start, began), 0) for span in self._spans)

    def interrupted(self, ends: NDArray[np.int64], durations: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of these steps hold one. A step that is too short for that ran while only the watcher stood still."""
        found = np.zeros(len(ends), bool)
        for start, end, least_ns in self._spans:
            if end > ends[0] - durations[0]:
                found |= (ends > start) & (ends - durations < end) & (durations > least_ns)
        return found
