"""What may distort a capture: the pace before it, to set against its own, and a host that is short of cores."""

import contextlib
import time
from collections import deque
from itertools import pairwise
from pathlib import Path
from statistics import median

# This many steps before a warm-up are timed too.
TIMED_STEPS = 3


class UnrecordedPace:
    def __init__(self) -> None:
        self._marks: deque[tuple[int, float]] = deque(maxlen=TIMED_STEPS + 2)

    def mark(self, step: int) -> None:
        self._marks.append((step, time.perf_counter()))

    def take_ms(self) -> float | None:
        """None unless at least two steps were timed, since a job's first is no guide."""
        marks, self._marks = self._marks, deque(maxlen=self._marks.maxlen)
        lengths = [after[1] - before[1] for before, after in pairwise(marks) if after[0] == before[0] + 1]
        return round(median(lengths) * 1e3, 3) if len(lengths) > 1 else None


def seconds_without_a_core() -> float:
    """How long this thread has been ready to run but not running, as far as the kernel says."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0
