"""The little state that the hot path touches."""

import sys
from collections import deque

NEVER = sys.maxsize


class StepClock:
    __slots__ = ("marks", "step", "thread", "timings", "wake")

    def __init__(self, step: int = 0) -> None:
        self.step = step
        # step() does nothing but count until it gets here. Background threads may lower it.
        self.wake = NEVER
        # With the monitor on: (step, when it began), (step, name, nanoseconds), and the thread that steps.
        self.marks: deque[tuple[int, int]] | None = None
        self.timings: deque[tuple[int, str, int]] | None = None
        self.thread = 0
