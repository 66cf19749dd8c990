"""Keep a DataLoader's workers from getting ahead while their job waits for its turn.

They are stopped with the job, so they compute nothing then. But a read or a sleep that has begun ends all the same,
and that would hide a slow loader. So a fetch that was interrupted makes up for the wait that it was spared.
"""

import functools
import mmap
import time
from collections import deque
from collections.abc import Callable
from statistics import median
from typing import Any

from torch.utils.data import get_worker_info

from profiler.capture.probes.places import WORKER_FETCHES


def keep_workers_from_getting_ahead(waited_path: str) -> None:
    usual_waits: deque[int] = deque(maxlen=32)

    @functools.cache
    def stopped_ns() -> memoryview:
        with open(waited_path, "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)).cast("q")

    def fetch(function: Callable[..., Any], /, *args: Any) -> Any:
        if get_worker_info() is None:
            return function(*args)
        stopped_before, began = stopped_ns()[0], _waiting_clock()
        batch = function(*args)
        stopped = stopped_ns()[0] - stopped_before
        waited = _waiting_clock() - began - stopped
        if not stopped:
            usual_waits.append(waited)
        elif usual_waits:
            time.sleep(max(median(usual_waits) - max(waited, 0), 0) / 1e9)
        return batch

    for probe in WORKER_FETCHES:
        probe.subscribe(fetch)


def _waiting_clock() -> int:
    """It runs while this thread does not compute."""
    return time.monotonic_ns() - time.thread_time_ns()
