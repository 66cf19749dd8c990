"""How short of cores the process is during a capture, which distorts it."""

import contextlib
import os
import threading
import time

import torch

from profiler.host_memory import ranks_on_host
from profiler.store.manifest import Crowding

_MOST_READING_SECONDS = 0.05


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
        # Beside a busy thread, each read waits for the GIL.
        until = time.monotonic() + _MOST_READING_SECONDS
        for thread in [str(threading.get_native_id()), *os.listdir("/proc/self/task")]:
            with contextlib.suppress(OSError, ValueError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
                running, ready, _ = map(int, file.read(100).split())
                times[thread] = (running, ready)
            if time.monotonic() > until:
                break
    return times
