"""The little state that the hot path touches."""

import sys
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns

from profiler.records.journal import STEP, TIMER, WriteEntry

NEVER = sys.maxsize


class StepClock:
    __slots__ = ("is_recording", "number_of", "step", "wake", "words", "write")

    def __init__(self, step: int = 0) -> None:
        self.step = step
        # The next step at which step() calls the session. Until then it only counts. Any thread may lower it.
        self.wake = NEVER
        # Whether a window is being recorded, so that spans must open a range.
        self.is_recording = False
        self.leave_journal()

    def leave_journal(self) -> None:
        # With the monitor on, these write an entry in the journal and give the number of a timer's name.
        self.write: WriteEntry | None = None
        self.number_of: Callable[[str], int] = len
        # With a watcher, these are the journal's words, in which step() tells it the step.
        self.words: memoryview | list[int] = [0] * (STEP + 3)

    def add_timing(self, timer: str, nanoseconds: int) -> None:
        if write := self.write:
            write(TIMER, self.number_of(timer), self.step, get_ident(), monotonic_ns(), nanoseconds)
