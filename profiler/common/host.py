"""What a job uses of its host's memory and cores, and how much more it may have. This needs Linux.

The limits come from the host, from the job's cgroups and from its resource limits. The figures for cores tell whether
more DataLoader workers would help, which they only do where there is room.
"""

import contextlib
import ctypes
import functools
import os
import resource
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from profiler.records.capture_notes import CoreUse

CgroupVersion = Literal[1, 2]

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The launchers' variables for the number of ranks on this host.
_RANKS_ON_HOST_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_STEP_TASKS_PER_NODE",
)
_USUAL_RANKS_ON_HOST = 8
# A process that has loaded torch has more than this on malloc's heap, unless another allocator has taken its place.
_MIN_HEAP_BYTES_WITH_TORCH = 10_000_000
_MAX_COUNTED_BYTES_PER_MAPPING = 1 << 20
_MAX_STATM_BYTES = 256


class _CgroupFiles(NamedTuple):
    """What one version of cgroups calls its files."""

    cpu_quota: tuple[str, ...]
    """Together these hold the CPU time that the cgroup may have in a period, and that period."""
    memory_limit: str
    memory_used: str
    droppable_cache: str
    """The entry of memory.stat for cache that can be dropped."""
    oom_events: str


_CGROUP_FILES: dict[CgroupVersion, _CgroupFiles] = {
    1: _CgroupFiles(
        cpu_quota=("cpu.cfs_quota_us", "cpu.cfs_period_us"),
        memory_limit="memory.limit_in_bytes",
        memory_used="memory.usage_in_bytes",
        droppable_cache="total_inactive_file",
        oom_events="memory.oom_control",
    ),
    2: _CgroupFiles(
        cpu_quota=("cpu.max",),
        memory_limit="memory.max",
        memory_used="memory.current",
        droppable_cache="inactive_file",
        oom_events="memory.events",
    ),
}


def ranks_on_host(world_size: int) -> int:
    """Return how many ranks share this host: what the launcher says, or else as many as a host usually has.

    It is never more than `world_size`, since Slurm also counts tasks that it never starts.
    """
    for name in _RANKS_ON_HOST_VARIABLES:
        # Slurm writes `8(x2)` for two hosts with eight tasks each.
        count = os.environ.get(name, "").partition("(")[0]
        if count.isdecimal() and int(count):
            return min(int(count), world_size)
    return min(_USUAL_RANKS_ON_HOST, world_size)


class CoreMeter:
    """Measures how many cores a rank keeps busy, from when the meter is made.

    The rank is `process` with its DataLoader workers, and without our own helpers.
    """

    def __init__(self, process: int, world_size: int) -> None:
        self._pid = process
        self._world_size = world_size
        self._began = time.monotonic()
        self._seconds_before = _cpu_seconds_by_pid(process)

    def read(self) -> CoreUse | None:
        """Return the average use so far, or None once the process is gone."""
        try:
            seconds_now = _cpu_seconds_by_pid(self._pid)
            used_seconds = sum(seconds - self._seconds_before.get(pid, 0) for pid, seconds in seconds_now.items())
            used_cores = used_seconds / (time.monotonic() - self._began)
            return CoreUse(used=round(used_cores, 2), available=self._available_cores())
        except (OSError, psutil.Error):
            return None

    def _available_cores(self) -> float:
        # A rank that is pinned has its cores to itself. Its launcher still has those of all ranks.
        rank_cores = len(os.sched_getaffinity(self._pid))
        launcher_cores = len(os.sched_getaffinity(psutil.Process(self._pid).ppid()))
        job_cores = min([max(rank_cores, launcher_cores), *_cpu_quotas()])
        return min(rank_cores, job_cores / ranks_on_host(self._world_size))


def usable_cores() -> float:
    """Return how many cores this process may use, which in a container can be far fewer than it sees."""
    return min([len(os.sched_getaffinity(0)), *_cpu_quotas()])


def resident_bytes(process: int | str = "self") -> int:
    """Return a process's resident memory. This makes as few system calls as it can, since each lets go of the GIL."""
    file = os.open(f"/proc/{process}/statm", os.O_RDONLY)
    try:
        resident_pages = int(os.read(file, _MAX_STATM_BYTES).split()[1])
        return resident_pages * resource.getpagesize()
    finally:
        os.close(file)


def small_allocations_bytes() -> int | None:
    """Return what malloc has handed out, counting at most 1 MB of each large tensor that has a mapping of its own.

    Return None before glibc 2.33, and where another allocator has taken its place, as jemalloc does.
    """
    mallinfo2 = getattr(_c_library(), "mallinfo2", None)
    if not mallinfo2:
        return None
    mallinfo2.restype = _MallocInfo
    heap = mallinfo2()
    if heap.heap_bytes_in_use <= _MIN_HEAP_BYTES_WITH_TORCH:
        return None
    mapped_bytes = min(heap.mapped_bytes, heap.mapped_blocks * _MAX_COUNTED_BYTES_PER_MAPPING)
    return int(heap.heap_bytes_in_use + mapped_bytes)


def return_freed_memory() -> None:
    """Ask glibc to give freed memory back to the system. It would keep what a window has freed for good."""
    with contextlib.suppress(OSError, AttributeError):
        _c_library().malloc_trim(0)


def spare_bytes(ranks_on_host: int, process: int | None = None) -> int:
    """Return how much more memory a rank can have.

    That is the least of free memory, what the cgroups have left, and address space. Ranks share the first two.
    """
    shared_bytes = min([psutil.virtual_memory().available, *cgroup_spare_bytes()])
    spare = shared_bytes // ranks_on_host
    address_space = spare_address_space(process)
    return spare if address_space is None else min(spare, address_space)


def address_space_limit() -> int | None:
    """Return this process's limit on address space in bytes, as `ulimit -v` sets it, or None if it has none."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if soft_limit == resource.RLIM_INFINITY else soft_limit


def spare_address_space(process: int | None = None) -> int | None:
    """Return the bytes of address space that a process has left under our own limit, or None if there is no limit."""
    limit = address_space_limit()
    if limit is None:
        return None
    return limit - int(psutil.Process(process).memory_info().vms)


def cgroup_spare_bytes(membership: Path = _CGROUP_MEMBERSHIP, root: Path = _CGROUP_ROOT) -> Iterator[int]:
    """Yield what is left in each of this process's cgroups that has a limit. Cache that can be dropped counts too."""
    for files, folder in _cgroups("memory", membership, root):
        with contextlib.suppress(OSError, ValueError):  # It has no limit, or a container does not show it.
            limit = int((folder / files.memory_limit).read_text())
            used = int((folder / files.memory_used).read_text())
            cache = int(_read_table(folder / "memory.stat").get(files.droppable_cache, 0))
            yield limit - used + cache


def oom_kills(membership: Path = _CGROUP_MEMBERSHIP, root: Path = _CGROUP_ROOT) -> int | None:
    """Return how many processes of this cgroup the kernel has killed for lack of memory, if that can be read."""
    for files, folder in _cgroups("memory", membership, root):
        with contextlib.suppress(OSError, ValueError, KeyError):
            return int(_read_table(folder / files.oom_events)["oom_kill"])
    return None


def _cgroups(controller: str, membership: Path, root: Path) -> Iterator[tuple[_CgroupFiles, Path]]:
    """Yield the file names and the folder of each cgroup of a controller, from this process's own up to the root."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 has one hierarchy for everything, whose line names no controllers.
        version: CgroupVersion = 1 if controllers else 2
        if version == 1 and controller not in controllers.split(","):
            continue
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            yield _CGROUP_FILES[version], root / controllers / ancestor


def _read_table(path: Path) -> dict[str, str]:
    """Read a cgroup's file that has a name and a value on each line."""
    return dict(line.split() for line in path.read_text().splitlines())


def _cpu_quotas() -> list[float]:
    """Return the limit in cores of each of this process's cgroups that has one."""
    quotas = []
    for files, folder in _cgroups("cpu", _CGROUP_MEMBERSHIP, _CGROUP_ROOT):
        with contextlib.suppress(OSError, ValueError):  # It has no limit, or a container does not show it.
            text = " ".join((folder / name).read_text() for name in files.cpu_quota)
            quota, period = map(int, text.split())
            if quota > 0:
                quotas.append(quota / period)
    return quotas


def _cpu_seconds_by_pid(pid: int) -> dict[int, float]:
    """Return the CPU time of a process and of each descendant in its process group, which our helpers are not in."""
    seconds: dict[int, float] = {}
    with contextlib.suppress(OSError, psutil.Error):
        cpu_times = psutil.Process(pid).cpu_times()
        seconds[pid] = cpu_times.user + cpu_times.system
        # psutil would read every process of the host to find the children, while the job waits.
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        for child in map(int, children):
            if os.getpgid(child) == os.getpgid(pid):
                seconds.update(_cpu_seconds_by_pid(child))
    return seconds


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`. The arrays stand for the fields that are not needed."""

    _fields_ = [
        ("before", ctypes.c_size_t * 3),
        ("mapped_blocks", ctypes.c_size_t),
        ("mapped_bytes", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("heap_bytes_in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    ]


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)
