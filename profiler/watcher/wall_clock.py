"""Torch's flight recorder stamps calls with the wall clock, which can be set. This gives their monotonic times."""

import time
from collections import deque

# The two clocks are read one after the other, and this process may lose its core in between.
_LEAST_JUMP_NS = 20_000_000


def unix_offset_ns() -> int:
    """The best of three readings."""
    return max(time.clock_gettime_ns(time.CLOCK_REALTIME) - time.monotonic_ns() for _ in range(3))


class WallClock:
    def __init__(self, began_ns: int, offset_ns: int) -> None:
        # For each setting of the clock, the earliest monotonic time at which it can have been made, and its offset.
        self._settings = deque([(0, offset_ns)], maxlen=16)
        self._observed_at = began_ns

    def observe(self, now: int) -> None:
        offset = unix_offset_ns()
        if abs(offset - self._settings[-1][1]) > _LEAST_JUMP_NS:
            self._settings.append((self._observed_at, offset))
        self._observed_at = now

    def monotonic(self, stamps: list[float], now: int) -> list[int]:
        """`stamps` are Unix seconds, in the order in which they were made."""
        times, setting, later = [], len(self._settings) - 1, now
        for stamp in reversed(stamps):
            at = int(stamp * 1e9) - self._settings[setting][1]
            while setting and not self._settings[setting][0] <= at <= later + _LEAST_JUMP_NS:
                setting -= 1
                at = int(stamp * 1e9) - self._settings[setting][1]
            times.append(later := at)
        return times[::-1]
