"""
When the job last made progress: a step, a batch, a pass, a collective, bytes written, compiling or importing.

When the job was suspended. That time is no hang, and a step that holds it is not slow.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from profiler.records.journal import TIMER, Entries
from profiler.records.journal_notes import StackSample
from profiler.watcher.activities import is_compiling, is_importing, is_saving, modules_in
from profiler.watcher.job_process import Process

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


# A log that says "still waiting" writes less than this in a hang.
_MIN_BYTES = 256 * 1024
_MAX_HANGS, _NEVER = 8, 1 << 62


class Progress:
    def __init__(self, began_ns: int, process: Process) -> None:
        self.at = began_ns
        self.hangs: list[tuple[int, int]] = []
        """When each of the latest began and ended. The end of one that lasts lies in the future."""
        self._process, self._position, self._is_saving = process, hash(()), False
        self._written: tuple[int, int] | None = None
        """The bytes written so far, and when the job had last made progress then."""

    def note(self, at: int) -> None:
        if at > self.at and self.hangs and self.hangs[-1][1] == _NEVER:
            self.hangs[-1] = (self.hangs[-1][0], at)
        self.at = max(self.at, at)

    def note_hang(self, began: int) -> None:
        self.hangs[:] = [*self.hangs[1 - _MAX_HANGS :], (began, _NEVER if self.at <= began else self.at)]

    def take_entries(self, entries: Entries) -> None:
        times = entries["at"][(entries["kind"] != TIMER) & (entries["at"] > self.at)]
        if len(times):
            self.note(int(times.min()))
            self.note(int(times.max()))

    def take_sample(self, sample: StackSample) -> None:
        """Without attach(), samples that move from module to module are the only sign of forward passes."""
        stack = sample.stack
        position = hash(stack[-1] if is_compiling(stack) or is_importing(stack) else modules_in(stack))
        if position != self._position:
            self.note(sample.at)
        self._position, self._is_saving = position, is_saving(stack)

    def look_at_files(self, now: int) -> None:
        """While the job is otherwise quiet."""
        if (written := self._process.written_bytes()) is None:
            return
        if self._written is None or self._written[1] != self.at:
            self._written = (written, self.at)
        elif written - self._written[0] >= (1 if self._is_saving else _MIN_BYTES):
            self.note(now)
            self._written = (written, self.at)
