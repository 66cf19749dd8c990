"""Choose when `profiler run` captures a job again, where the user has not said which steps to capture."""

import time
from collections import deque
from itertools import pairwise
from statistics import median

from profiler.integrations.run_orders import CAPTURED_STEPS, FIRST_STEP

# For this long a job's steps are disturbed: at its start, while it faults its memory in and our watcher starts beside
# it, and after a capture, while our worker starts.
_DISTURBED_SECONDS = 3.0
# Steps have become faster if they take less than this share of the captured ones, and are this much shorter too.
_FASTER_RATIO = 0.75
_MIN_SPEED_UP_SECONDS = 0.002
# Steps shorter than this get few stack samples each, so a later capture takes this many times as many of them.
_SHORT_STEP_SECONDS = 0.1
_SHORT_STEPS_FACTOR = 2
# This includes the first capture.
_MAX_CAPTURES = 3
# After this step, only a capture that was disturbed is still repeated.
_LAST_STEP_OF_WARM_UP = 1000
# A later capture begins this many steps after it was asked for, and the pace is timed meanwhile.
STEPS_AHEAD = 8


class Settling:
    """Decides when a job's steps have settled, so that it should be captured again.

    Compilation, autotuning and cold caches can slow a job's first hundreds of steps. So a capture is repeated if the
    steps have become faster since, or if it was made while the job was disturbed.
    """

    def __init__(self) -> None:
        self._recent_step_ends: deque[float] = deque(maxlen=CAPTURED_STEPS + 1)
        self._step = 0
        self._capture_count = 1
        # The rest describes the latest capture.
        self._last_captured_step = FIRST_STEP + CAPTURED_STEPS
        self._captured_step_seconds = 0.0
        self._disturbed_until = 0.0
        self._was_disturbed = False

    def steps_to_capture(self, are_steps_costly: bool) -> int:
        """Note the end of a step, and return how many steps a new capture should take. Mostly that is 0.

        Steps that are costly to capture are captured again only if they have become faster.
        """
        self._step += 1
        if self._capture_count >= _MAX_CAPTURES:
            return 0
        if self._step > _LAST_STEP_OF_WARM_UP and not self._was_disturbed:
            return 0

        now = time.perf_counter()
        self._recent_step_ends.append(now)
        recent_seconds = [end - start for start, end in pairwise(self._recent_step_ends)]
        if self._step == FIRST_STEP:
            self._captured_step_seconds = median(recent_seconds)
            self._was_disturbed = sum(recent_seconds) < _DISTURBED_SECONDS
        if self._step <= self._last_captured_step:
            self._disturbed_until = now + _DISTURBED_SECONDS
            return 0

        is_disturbed = now < self._disturbed_until
        has_calmed_down = self._was_disturbed and not is_disturbed
        if self._have_become_faster(recent_seconds) or (has_calmed_down and not are_steps_costly):
            return self._plan_capture(median(recent_seconds), is_disturbed)
        return 0

    def _have_become_faster(self, recent_seconds: list[float]) -> bool:
        captured_seconds = self._captured_step_seconds
        limit = min(_FASTER_RATIO * captured_seconds, captured_seconds - _MIN_SPEED_UP_SECONDS)
        # Workers that deliver in bursts make single steps fast, so all of the latest steps must be.
        return max(recent_seconds) < limit

    def _plan_capture(self, step_seconds: float, is_disturbed: bool) -> int:
        """Note that another capture is asked for, and return its number of steps."""
        step_count = CAPTURED_STEPS
        if step_seconds < _SHORT_STEP_SECONDS:
            step_count *= _SHORT_STEPS_FACTOR
        self._captured_step_seconds = step_seconds
        self._was_disturbed = is_disturbed
        self._capture_count += 1
        self._last_captured_step = self._step + STEPS_AHEAD + step_count
        return step_count
