"""Estimate the job's speed from polls of its step counter, and choose a start step that every rank can still reach."""

import math
from collections import deque

_SAMPLES = 8
_STILL_STEPS, _STILL_SECONDS = 5, 1.5


class Pace:
    def __init__(self, step: int, now: float) -> None:
        self._step = step
        self._changed_at = now
        self._has_stepped = False
        self._rates: deque[float] = deque(maxlen=_SAMPLES)

    def observe(self, step: int, now: float) -> None:
        if step != self._step and now > self._changed_at:
            # The time to the first step includes set-up, and says nothing about the pace.
            if self._has_stepped:
                self._rates.append((step - self._step) / (now - self._changed_at))
                # One slow stretch is a pause. Two in a row are the new pace.
                while len(self._rates) > 2 and max(self._rates) > 3 * max(self._rates[-1], self._rates[-2]):
                    self._rates.popleft()
            self._step, self._changed_at, self._has_stepped = step, now, True

    def steps_per_second(self, now: float) -> float | None:
        """0 once the job has stood still for several steps' time."""
        if not self._rates:
            return None
        rate = sorted(self._rates)[len(self._rates) // 2]
        return 0.0 if now - self._changed_at > max(_STILL_STEPS / rate, _STILL_SECONDS) else rate

    def steps_ahead(self, seconds: float, now: float) -> int | None:
        """How far ahead a step must be to begin no sooner than `seconds` from now. None while that is unknown."""
        if not self._rates:
            return 2 if self._has_stepped and now - self._changed_at > seconds else None
        # The fastest recent rate, since a job that is paused now will resume at full speed.
        # One more, since the current step may be about to end.
        return math.ceil(max(self._rates) * seconds) + 1
