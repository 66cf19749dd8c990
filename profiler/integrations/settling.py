"""Whether a job has got so much faster since its capture that it should be captured again."""

import time
from collections import deque
from itertools import pairwise
from statistics import median

# Without a config, `profiler run` captures these steps, so that a job of a dozen has its answer too.
FIRST_STEP, CAPTURED_STEPS = 5, 5
_FASTER, _LEAST_CHANGE_SECONDS = 0.75, 0.002
_MOST_CAPTURES, _LAST_STEP = 3, 1000


class Settling:
    """Compilation, autotuning and cold caches can slow a job's first hundreds of steps."""

    def __init__(self) -> None:
        self._ends: deque[float] = deque(maxlen=CAPTURED_STEPS + 1)
        self._step, self._captures = 0, 1
        self._captured_pace = 0.0

    def wants_capture(self) -> bool:
        """Call at the end of each step."""
        self._step += 1
        if self._step > _LAST_STEP or self._captures >= _MOST_CAPTURES:
            return False
        self._ends.append(time.perf_counter())
        steps = [after - before for before, after in pairwise(self._ends)]
        if self._step == FIRST_STEP:
            self._captured_pace = median(steps)
        if self._step <= FIRST_STEP + CAPTURED_STEPS or len(steps) < CAPTURED_STEPS:
            return False
        # Workers that deliver in bursts make single steps fast, so all of the latest must be.
        if max(steps) > min(_FASTER * self._captured_pace, self._captured_pace - _LEAST_CHANGE_SECONDS):
            return False
        self._captured_pace, self._captures = median(steps), self._captures + 1
        return True
