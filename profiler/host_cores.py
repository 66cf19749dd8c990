"""How many cores a job uses, and how many it may have. More DataLoader workers only help where there is room."""

import contextlib
import os
import time
from pathlib import Path

import psutil

from profiler.host_memory import cgroup_folders, ranks_on_host
from profiler.store.manifest import CoreUse

# For each version of cgroups, the files that hold the CPU time that it may have in a period, and that period.
_QUOTA_FILES = {2: ("cpu.max",), 1: ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


class CoreMeter:
    """From when it is made. The job is `process` with its DataLoader workers, and without our own helpers."""

    def __init__(self, process: int, world_size: int) -> None:
        self._process, self._world_size = process, world_size
        self._began, self._before = time.monotonic(), _cpu_seconds(process)

    def read(self) -> CoreUse | None:
        """None once the process is gone."""
        with contextlib.suppress(OSError, psutil.Error):
            used = sum(seconds - self._before.get(pid, 0) for pid, seconds in _cpu_seconds(self._process).items())
            return CoreUse(used=round(used / (time.monotonic() - self._began), 2), available=self._available())
        return None

    def _available(self) -> float:
        # A rank that is pinned has its cores to itself. Its launcher still has those of all ranks.
        own = len(os.sched_getaffinity(self._process))
        of_launcher = len(os.sched_getaffinity(psutil.Process(self._process).ppid()))
        return min(own, min([max(own, of_launcher), *_quotas()]) / ranks_on_host(self._world_size))


def _cpu_seconds(process: int) -> dict[int, float]:
    """By process. Our helpers are told apart by having a process group of their own."""
    seconds: dict[int, float] = {}
    with contextlib.suppress(OSError, psutil.Error):
        seconds[process] = sum(psutil.Process(process).cpu_times()[:2])
        # psutil would read every process of the host to find them, while the job waits.
        for child in map(int, Path(f"/proc/{process}/task/{process}/children").read_text().split()):
            if os.getpgid(child) == os.getpgid(process):
                seconds |= _cpu_seconds(child)
    return seconds


def _quotas() -> list[float]:
    quotas = []
    for version, folder in cgroup_folders("cpu"):
        with contextlib.suppress(OSError, ValueError):  # It has no limit, or a container does not show it.
            quota, period = map(int, " ".join(Path(folder, name).read_text() for name in _QUOTA_FILES[version]).split())
            quotas += [quota / period] * (quota > 0)
    return quotas
