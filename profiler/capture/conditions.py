"""What may distort a capture: the pace before it, to set against its own, and a host that is short of cores."""

import contextlib
import os
import threading
import time
from collections import deque
from itertools import pairwise
from statistics import median

import torch

from profiler.host_memory import ranks_on_host
from profiler.store.manifest import Crowding

# This many steps before a warm-up are timed too.
TIMED_STEPS = 7
_LATEST_STEPS = 4
_MOST_READING_SECONDS = 0.05


class UnrecordedPace:
    def __init__(self) -> None:
        self._marks: deque[tuple[int, float]] = deque(maxlen=TIMED_STEPS + 2)

    def mark(self, step: int) -> None:
        self._marks.append((step, time.perf_counter()))

    def take_seconds(self) -> list[float]:
        marks, self._marks = self._marks, deque(maxlen=self._marks.maxlen)
        return [after[1] - before[1] for before, after in pairwise(marks) if after[0] == before[0] + 1]


def latest_pace_ms(seconds: list[float]) -> float | None:
    """None unless at least two steps were timed, since a job's first is no guide."""
    return round(median(seconds[-_LATEST_STEPS:]) * 1e3, 3) if len(seconds) > 1 else None


class CoreWatch:
    """How short of cores the process is from when this is made, as far as the kernel says."""

    def __init__(self) -> None:
        self._began, self._before = time.perf_counter(), _thread_times()

    def take(self, world_size: int) -> tuple[float, Crowding]:
        """Also returns the part of the time in which this thread was ready to run but had no core."""
        elapsed, starved, runnable = (time.perf_counter() - self._began) * 1e9, 0, 0
        for thread, (running, ready) in _thread_times().items():
            ran_before, ready_before = self._before.get(thread, (running, ready))
            runnable += running - ran_before + ready - ready_before
            starved += (ready - ready_before) * (thread == str(threading.get_native_id()))
        cores, threads = len(os.sched_getaffinity(0)), torch.get_num_threads()
        crowding = Crowding(cores, threads, ranks_on_host(world_size), round(runnable / elapsed, 2))
        return round(starved / elapsed, 3), crowding


def _thread_times() -> dict[str, tuple[int, int]]:
    """For each thread, the nanoseconds that it has run, and that it has waited for a core."""
    times = {}
    with contextlib.suppress(OSError):
        # Beside a busy thread, each read waits for the interpreter lock.
        until = time.monotonic() + _MOST_READING_SECONDS
        for thread in [str(threading.get_native_id()), *os.listdir("/proc/self/task")]:
            with contextlib.suppress(OSError, ValueError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
                running, ready, _ = map(int, file.read(100).split())
                times[thread] = (running, ready)
            if time.monotonic() > until:
                break
    return times
