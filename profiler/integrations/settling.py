"""When a job's steps have settled, so that it should be captured again."""

import time
from collections import deque
from itertools import pairwise
from statistics import median

# Without a config, `profiler run` captures these steps, so that a job of a dozen has its answer too.
FIRST_STEP, CAPTURED_STEPS = 5, 5
# In its first seconds a job faults its memory in, and our watcher starts beside it. So does the worker after a capture.
_DISTURBED_SECONDS = 3.0
_FASTER, _LEAST_CHANGE_SECONDS = 0.75, 0.002
_SHORT_STEP_SECONDS = 0.1
_MOST_CAPTURES, _LAST_STEP_OF_WARM_UP = 3, 1000
# The pace is timed for this many steps before a later capture.
STEPS_AHEAD = 8


class Settling:
    """Compilation, autotuning and cold caches can slow a job's first hundreds of steps."""

    def __init__(self) -> None:
        self._ends: deque[float] = deque(maxlen=CAPTURED_STEPS + 1)
        self._step, self._captures, self._captured_until = 0, 1, FIRST_STEP + CAPTURED_STEPS
        self._captured_pace = self._quiet_from = 0.0
        self._was_disturbed = False

    def steps_to_capture(self, are_steps_costly: bool) -> int:
        """Call at the end of each step. Mostly it returns 0. Costly steps are captured again only if they change."""
        self._step += 1
        if self._captures >= _MOST_CAPTURES or (self._step > _LAST_STEP_OF_WARM_UP and not self._was_disturbed):
            return 0
        self._ends.append(now := time.perf_counter())
        steps = [after - before for before, after in pairwise(self._ends)]
        if self._step == FIRST_STEP:
            self._captured_pace, self._was_disturbed = median(steps), sum(steps) < _DISTURBED_SECONDS
        if self._step <= self._captured_until:
            self._quiet_from = now + _DISTURBED_SECONDS
            return 0
        # Workers that deliver in bursts make single steps fast, so all of the latest must be.
        is_faster = max(steps) < min(_FASTER * self._captured_pace, self._captured_pace - _LEAST_CHANGE_SECONDS)
        if not (is_faster or (self._was_disturbed and now >= self._quiet_from and not are_steps_costly)):
            return 0
        self._captured_pace, self._was_disturbed = median(steps), now < self._quiet_from
        # Short steps get few stack samples each.
        count = CAPTURED_STEPS * (2 if self._captured_pace < _SHORT_STEP_SECONDS else 1)
        self._captures, self._captured_until = self._captures + 1, self._step + STEPS_AHEAD + count
        return count
