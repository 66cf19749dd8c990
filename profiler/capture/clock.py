"""The little state that `step()`, spans and the timers of phases touch in every step."""

import sys
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns

from profiler.records.journal import STEP, STEP_BEGAN, THREAD, TIMER, WriteEntry

NEVER = sys.maxsize
"""A step that no job reaches."""

_WORDS_WRITTEN_BY_STEP = max(STEP, STEP_BEGAN, THREAD) + 1


class StepClock:
    """The current step, and the way into the journal. A profiler shares one with its session."""

    __slots__ = ("is_recording", "number_of", "on_model_input", "on_step", "slots", "step", "wake", "write")

    def __init__(self, step: int = 0) -> None:
        self.step = step
        self.wake = NEVER
        """The next step at which step() calls the session. Until then it only counts. Any thread may lower it."""
        self.is_recording = False
        """Whether a window is being recorded, so that spans must open a range."""
        self.leave_journal()

    def leave_journal(self) -> None:
        """Replace what leads into the journal with stand-ins, so that step() works the same way without one."""
        self.write: WriteEntry | None = None
        """With the monitor on, this writes an entry in the journal."""
        self.number_of: Callable[[str], int] = len
        """With the monitor on, this returns the journal's number for a timer's name."""
        self.on_step: Callable[[int, int], None] | None = None
        """While the job may be a server, the monitor has this told of each step that ends, and of its thread."""
        self.on_model_input: Callable[[int], None] | None = None
        """The same for each observed call of the model, which gives it the size of its first tensor."""
        self.slots: memoryview | list[int] = [0] * _WORDS_WRITTEN_BY_STEP
        """With a watcher, these are the journal's slots, in which step() tells it the step."""

    def add_timing(self, timer: str, nanoseconds: int) -> None:
        """Write the duration of something that has just ended in the journal, if the monitor is on."""
        if write := self.write:
            write(TIMER, self.number_of(timer), self.step, get_ident(), monotonic_ns(), nanoseconds)
