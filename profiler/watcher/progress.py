"""Know when the job last made progress, and when it was suspended and could make none.

Progress is a step, a batch, a pass, a collective, bytes written, compiling or importing. signs_of_work.py adds the work
that the job waits for. The time of a suspension is no hang, and a step that holds one is not slow.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from profiler.common.stacks import is_importing
from profiler.records.journal import TIMER, Entries
from profiler.records.journal_notes import StackSample
from profiler.watcher.activities import is_compiling, is_saving, position_in_model
from profiler.watcher.job_process import Process
from profiler.watcher.steps import Span

# A log that says "still waiting" writes less than this in a hang.
MIN_PROGRESS_BYTES = 256 * 1024
# A scheduler suspends the watcher along with the job. It then finds itself at least this much overdue.
_OVERDUE_NS = 500_000_000
# These bound the watcher's memory.
_MAX_HANGS = 8
_MAX_SUSPENSIONS = 64
# This is the end of a hang that lasts.
_NEVER_NS = 1 << 62


class _WrittenBytes(NamedTuple):
    total: int
    progress_ns: int
    """When the job had last made progress at that reading."""


class _Suspension(NamedTuple):
    """A suspension that began after `start_ns`, ended before `end_ns`, and took `min_length_ns` or more."""

    start_ns: int
    end_ns: int
    min_length_ns: int


class Progress:
    """The time of the job's latest sign of life."""

    def __init__(self, began_ns: int, process: Process) -> None:
        self.latest_ns = began_ns
        self.hangs: list[Span] = []
        """When each of the latest hangs began and ended. The end of one that lasts lies in the future."""
        self._process = process
        self._position_hash = hash(())
        self._is_saving = False
        self._written: _WrittenBytes | None = None

    def note(self, time_ns: int) -> None:
        """Note progress at that time, which ends a hang that lasts."""
        if time_ns <= self.latest_ns:
            return
        self.latest_ns = time_ns
        if self.hangs and self.hangs[-1][1] == _NEVER_NS:
            self.hangs[-1] = (self.hangs[-1][0], time_ns)

    def note_hang(self, began_ns: int) -> None:
        end_ns = self.latest_ns if self.latest_ns > began_ns else _NEVER_NS
        # The wall clock holds this list too, so it is changed in place.
        self.hangs.append((began_ns, end_ns))
        del self.hangs[:-_MAX_HANGS]

    def take_entries(self, entries: Entries) -> None:
        """Note the edges of steps and phases as progress. The first ends a hang."""
        times_ns = entries["at"][(entries["kind"] != TIMER) & (entries["at"] > self.latest_ns)]
        if len(times_ns):
            self.note(int(times_ns.min()))
            self.note(int(times_ns.max()))

    def take_sample(self, sample: StackSample) -> None:
        """Note progress if the stack has moved on, in compiling, in importing or from module to module.

        Without attach(), samples that move from module to module are the only sign of forward passes.
        """
        stack = sample.stack
        if is_compiling(stack) or is_importing(stack):
            position_hash = hash(stack[-1])
        else:
            position_hash = hash(position_in_model(stack))
        if position_hash != self._position_hash:
            self.note(sample.at)
        self._position_hash = position_hash
        self._is_saving = is_saving(stack)

    def check_written_bytes(self, now: int) -> None:
        """Note progress if the job has written enough since it fell quiet. In a checkpoint, any byte is enough."""
        total = self._process.written_bytes()
        if total is None:
            return
        if self._written is None or self._written.progress_ns != self.latest_ns:
            self._written = _WrittenBytes(total, self.latest_ns)
            return
        min_bytes = 1 if self._is_saving else MIN_PROGRESS_BYTES
        if total - self._written.total >= min_bytes:
            self.note(now)
            self._written = _WrittenBytes(total, self.latest_ns)


class Suspensions:
    """The latest times at which the job, or the watcher with it, was stopped from outside."""

    def __init__(self) -> None:
        self.is_suspended = False
        self._observed_ns = 0
        self._suspensions: deque[_Suspension] = deque(maxlen=_MAX_SUSPENSIONS)

    @property
    def is_lasting(self) -> bool:
        """Whether the job is suspended, and for longer than the moments for which debuggers and samplers stop it."""
        return self.is_suspended and self._suspensions[-1].min_length_ns > _OVERDUE_NS

    def observe(self, now: int, planned_seconds: float, is_suspended: bool) -> None:
        """Take the job's state. `planned_seconds` is how long the watcher meant to wait since the last call."""
        previous_ns = self._observed_ns or now
        self._observed_ns = now
        overdue_ns = now - previous_ns - int(planned_seconds * 1e9)
        if self.is_suspended:
            start_ns, _, min_length_ns = self._suspensions.pop()
            if is_suspended:
                min_length_ns += now - previous_ns
            self._suspensions.append(_Suspension(start_ns, now, min_length_ns))
        elif is_suspended or overdue_ns > _OVERDUE_NS:
            self._suspensions.append(_Suspension(previous_ns, now, max(overdue_ns, 0)))
        self.is_suspended = is_suspended

    def running_ns(self, began_ns: int, now: int) -> int:
        """Return the part of that time in which the job could run."""
        running_ns = now - began_ns
        for suspension in self._suspensions:
            running_ns -= max(suspension.end_ns - max(suspension.start_ns, began_ns), 0)
        return running_ns

    def is_interrupted(self, ends: NDArray[np.int64], durations: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return, for each step, whether it holds a suspension.

        A step that is too short for that ran while only the watcher stood still.
        """
        is_interrupted = np.zeros(len(ends), bool)
        for start_ns, end_ns, min_length_ns in self._suspensions:
            if end_ns > ends[0] - durations[0]:
                is_interrupted |= (ends > start_ns) & (ends - durations < end_ns) & (durations > min_length_ns)
        return is_interrupted
