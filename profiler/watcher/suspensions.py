"""When the job was suspended. That time is no hang, and a step that holds it is not slow."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

# A scheduler suspends the watcher along with the job. It then finds itself at least this much overdue.
_OVERDUE_NS = 1_000_000_000


class Suspensions:
    def __init__(self, look_seconds: float) -> None:
        self.since: int | None = None
        """While the job is seen to be suspended, the last time at which it was not."""
        self._look_ns = int(look_seconds * 1e9)
        self._looked_at: int | None = None
        self._past: deque[tuple[int, int]] = deque(maxlen=64)

    @property
    def is_lasting(self) -> bool:
        """Debuggers and samplers stop a process for moments."""
        return self.since is not None and (self._looked_at or 0) - self.since > _OVERDUE_NS

    def observe(self, now: int, is_suspended: bool) -> None:
        before, self._looked_at = self._looked_at or now, now
        if self.since is None and (is_suspended or now - before > self._look_ns + _OVERDUE_NS):
            self.since = before
        if self.since is not None and not is_suspended:
            self._past.append((self.since, now))
            self.since = None

    def running_ns(self, began: int, now: int) -> int:
        """The part of that time in which the job could run."""
        spans = [*self._past, *([(self.since, now)] if self.since is not None else [])]
        return now - began - sum(max(end - max(start, began), 0) for start, end in spans)

    def interrupted(self, ends: NDArray[np.int64], durations: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of these steps hold one. A step that is too short for that ran while only the watcher stood still."""
        found = np.zeros(len(ends), bool)
        for start, end in self._past:
            if end > ends[0] - durations[0]:
                found |= (ends > start) & (ends - durations < end) & (durations > end - start - 3 * self._look_ns)
        return found
