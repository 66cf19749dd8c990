"""Steps that never count as slow: the first ones, and those that the profiler or the trainer made long."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from profiler.config.schema import StaticParam
from profiler.schedule import Window, scheduled_window

# The export falls in the step after a window, and other ranks may wait for it a step later still.
_STEPS_AFTER = 2


class IgnoredSteps:
    def __init__(self, first_counted_step: int, schedule: StaticParam | None) -> None:
        self._first_counted_step = first_counted_step
        self._schedule = schedule
        self._ranges: deque[tuple[int, int]] = deque(maxlen=256)
        self._windows: deque[range] = deque(maxlen=16)

    def add_window(self, warm_up_from: int, end: int) -> None:
        self._ranges.append((warm_up_from, end + _STEPS_AFTER))
        self._windows.append(range(warm_up_from, end + _STEPS_AFTER))

    def is_captured(self, step: int) -> bool:
        return any(step in window for window in self._windows) or bool(self.scheduled_between(step, step + 1))

    def add_step(self, step: int) -> None:
        if (step, step + 1) not in self._ranges:
            self._ranges.append((step, step + 1))

    def scheduled_between(self, first: int, last: int) -> list[Window]:
        windows: list[Window] = []
        step = first - _STEPS_AFTER
        while self._schedule and (window := scheduled_window(self._schedule, step)) and window.warm_up_from <= last:
            windows.append(window)
            step = window.end
        return windows

    def counts(self, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
        first, last = int(steps.min()), int(steps.max())
        scheduled = [(window.warm_up_from, window.end + _STEPS_AFTER) for window in self.scheduled_between(first, last)]
        counted = steps >= self._first_counted_step
        for start, end in [*self._ranges, *scheduled]:
            if start <= last and end > first:
                counted &= (steps < start) | (steps >= end)
        return counted
