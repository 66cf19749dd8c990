"""
How much memory this process has, how much more it can have, and giving back what it has freed.

How many cores a job uses, and how many it may have. More DataLoader workers only help where there is room.
"""

import contextlib
import ctypes
import functools
import os
import resource
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from profiler.records.manifest import CoreUse

# Each is `torch.<name>`. The number is its c10::DeviceType, which traces use. Ascend takes torch's private slot.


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


# For each version of cgroups: the limit, the use, and the entry of memory.stat for cache that can be dropped.
_CGROUP_FILES = {
    2: ("memory.max", "memory.current", "inactive_file"),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MIN_HEAP_WITH_TORCH = 10_000_000
_RANKS_ON_HOST = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_STEP_TASKS_PER_NODE",
)


def resident_bytes(process: int | str = "self") -> int:
    """In as few calls as can be, since each lets go of the GIL."""
    file = os.open(f"/proc/{process}/statm", os.O_RDONLY)
    try:
        return int(os.read(file, 256).split()[1]) * resource.getpagesize()
    finally:
        os.close(file)


class _HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        ("before", ctypes.c_size_t * 3),
        ("mapped_blocks", ctypes.c_size_t),
        ("mapped_bytes", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("heap_bytes_in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    ]


def small_allocations_bytes() -> int | None:
    """What malloc has handed out, counting at most 1 MB of each large tensor that has a mapping of its own.

    None before glibc 2.33, and where another allocator has taken its place, as jemalloc does.
    """
    if read := getattr(_c_library(), "mallinfo2", None):
        read.restype = _HeapFigures
        heap = read()
        if heap.heap_bytes_in_use > _MIN_HEAP_WITH_TORCH:
            return int(heap.heap_bytes_in_use + min(heap.mapped_bytes, heap.mapped_blocks << 20))
    return None


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def address_space_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def spare_bytes(ranks_on_host: int, process: int | None = None) -> int:
    """The least of free memory, what the cgroups have left, and address space. Ranks share the first two."""
    spare = min(psutil.virtual_memory().available, *cgroup_spare_bytes(), 1 << 62) // ranks_on_host
    address_space = spare_address_space(process)
    return spare if address_space is None else min(spare, address_space)


def spare_address_space(process: int | None = None) -> int | None:
    """None if it has no limit."""
    limit = address_space_limit()
    return None if limit is None else limit - int(psutil.Process(process).memory_info().vms)


def ranks_on_host(world_size: int) -> int:
    """What the launcher says, or else as many as a host usually has. Slurm also counts tasks that it never starts."""
    said = (os.environ.get(name, "").partition("(")[0] for name in _RANKS_ON_HOST)
    return min(next((int(count) for count in said if count.isdecimal() and int(count)), 8), world_size)


def cgroup_folders(controller: str, membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> Iterator[tuple[int, Path]]:
    """Each with its version of cgroups, from this process's own up to the root."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from ((1 if controllers else 2, root / controllers / part) for part in (own, *own.parents))


def cgroup_spare_bytes(membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> Iterator[int]:
    """One figure for each cgroup with a limit."""
    for version, folder in cgroup_folders("memory", membership, root):
        limit, used, cache = _CGROUP_FILES[version]
        with contextlib.suppress(OSError, ValueError):  # It has no limit, or a container does not show it.
            left = int((folder / limit).read_text()) - int((folder / used).read_text())
            statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            yield left + int(statistics.get(cache, 0))


def oom_kills(membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> int | None:
    """How many processes of this cgroup the kernel has killed for lack of memory. None where that cannot be read."""
    for version, folder in cgroup_folders("memory", membership, root):
        with contextlib.suppress(OSError, ValueError, KeyError):
            text = (folder / ("memory.events" if version == 2 else "memory.oom_control")).read_text()
            return int(dict(map(str.split, text.splitlines()))["oom_kill"])
    return None


def return_freed_memory() -> None:
    """glibc keeps what a window has freed, for good, unless it is asked."""
    with contextlib.suppress(OSError, AttributeError):
        _c_library().malloc_trim(0)
