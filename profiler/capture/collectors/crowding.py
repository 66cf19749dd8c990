"""Measure how short of cores the process is during a capture, since that distorts the capture's times."""

import contextlib
import os
import threading
import time
from typing import NamedTuple

import torch

from profiler.common.host import ranks_on_host
from profiler.records.capture_notes import Crowding

# While another thread is busy, each read of a file waits for the GIL. Threads not reached in this time are left out.
_MAX_READING_SECONDS = 0.05
# A thread's schedstat is one line of three numbers.
_SCHEDSTAT_BYTES = 100


class CoreShortage(NamedTuple):
    starved_share: float
    """The part of the time in which the calling thread was ready to run but had no core."""
    crowding: Crowding


class _ThreadTimes(NamedTuple):
    running_ns: int
    waiting_ns: int
    """How long the thread has waited for a core."""


class CrowdingMeter:
    """Measures from the moment that it is made, as far as the kernel says.

    It is no `Collector`, since it begins before the recorder does. The window's driver runs it.
    """

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._times_before = _read_thread_times()

    def read(self, world_size: int) -> CoreShortage:
        """Return the shortage so far. Call this on the recording thread."""
        elapsed_ns = (time.perf_counter() - self._began) * 1e9
        this_thread = str(threading.get_native_id())
        starved_ns = 0
        runnable_ns = 0
        for thread, times in _read_thread_times().items():
            before = self._times_before.get(thread, times)
            waited_ns = times.waiting_ns - before.waiting_ns
            runnable_ns += times.running_ns - before.running_ns + waited_ns
            if thread == this_thread:
                starved_ns = waited_ns
        crowding = Crowding(
            cores=len(os.sched_getaffinity(0)),
            operator_threads=torch.get_num_threads(),
            ranks_on_host=ranks_on_host(world_size),
            runnable_threads=round(runnable_ns / elapsed_ns, 2),
        )
        return CoreShortage(round(starved_ns / elapsed_ns, 3), crowding)


def _read_thread_times() -> dict[str, _ThreadTimes]:
    """Return the times of the process's threads by their kernel ids. The calling thread is read first."""
    times = {}
    with contextlib.suppress(OSError):
        deadline = time.monotonic() + _MAX_READING_SECONDS
        for thread in [str(threading.get_native_id()), *os.listdir("/proc/self/task")]:
            path = f"/proc/self/task/{thread}/schedstat"
            with contextlib.suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:
                running_ns, waiting_ns, _ = map(int, file.read(_SCHEDSTAT_BYTES).split())
                times[thread] = _ThreadTimes(running_ns, waiting_ns)
            if time.monotonic() > deadline:
                break
    return times
