"""Keep a DataLoader's workers from getting ahead while their job waits for its turn.

Stopping them is not enough: a read or a sleep that has begun would end all the same, and hide a slow loader. So a fetch
that has begun is let finish, and its batch is then held back until the job has run for as long as the fetch took.
"""

import functools
import os
import time
from collections.abc import Iterator

from torch.utils.data import get_worker_info

from profiler.capture.probes.places import WORKER_FETCHES
from profiler.capture.probes.probe import Call
from profiler.store.turns import JobClock

_LOOK_NS = 1_000_000


def keep_workers_from_getting_ahead(folder: str) -> None:
    clock_of_process = functools.cache(lambda _process: JobClock(folder))

    def hold_back(_: Call) -> Iterator[None]:
        if get_worker_info() is None:
            return
        clock = clock_of_process(os.getpid())
        with clock.fetching():
            on_jobs_clock, began, used = clock.running_ns(), time.monotonic_ns(), time.thread_time_ns()
            yield
            took, used = time.monotonic_ns() - began, time.thread_time_ns() - used
        while (left := on_jobs_clock + took - clock.running_ns()) > 0:
            # A fetch that computes would have competed with the job for a core.
            if used < took / 2:
                time.sleep(min(left, _LOOK_NS) / 1e9)

    for probe in WORKER_FETCHES:
        probe.observe("Keeping the DataLoader's workers from getting ahead", hold_back)
