"""The memory of a job and of all the processes that it has started, from /proc."""

import contextlib
import itertools
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from profiler.store.memory_history import Level

_FIGURE = re.compile(rb"^(VmHWM|VmRSS|VmSwap|Rss\w+|Private_\w+):\s+(\d+) kB", re.MULTILINE)
_SHARED_TENSOR = re.compile(rb"^(\w+)-(\w+) .* /dev/shm/torch_", re.MULTILINE)
_WORKER_NAME = b"Name:\tpt_data_worker"
# Telling a child's own pages from shared ones walks its page tables, so that gets this share of the time.
_SHARE_OF_TIME = 0.001
_READS_FOR_EACH_SEARCH, _MOST_FILES, _LEAST_UNREAD_BYTES = 10, 20_000, 10_000_000


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self.peak_bytes = 0
        """Of the job's own process, as the kernel has it."""
        self._pid, self._reads, self._walk_at = pid, 0, 0.0
        self._mapped, self._read_maps_at = 0, 0.0
        self._parent_threads: dict[int, list[str]] = {}
        self._inherited: dict[int, int] = {}
        """For each child, the resident bytes that it shares with others. The one that was looked at last comes last."""

    def read(self, seconds: float, step: int) -> Level | None:
        """None once the job is gone."""
        own = _figures(_read(f"/proc/{self._pid}/status"))
        if not own[b"VmRSS"]:
            return None
        self.peak_bytes = max(self.peak_bytes, own[b"VmHWM"], own[b"VmRSS"])
        level = Level(seconds, step, own[b"VmRSS"] - own[b"RssShmem"] + own[b"VmSwap"], own[b"RssShmem"])
        statuses = {child: _read(f"/proc/{child}/status") for child in self._descendants(self._pid)}
        self._inherited = {child: size for child, size in self._inherited.items() if child in statuses}
        self._parent_threads = {one: self._parent_threads.get(one, []) for one in (self._pid, *statuses)}
        due = next(iter(self._inherited), None) if time.monotonic() > self._walk_at else None
        for child, status in statuses.items():
            figures = _figures(status)
            resident = figures[b"RssAnon"] + figures[b"RssShmem"]
            if child == due or child not in self._inherited:
                self._walk(child, resident)
            private = max(resident - self._inherited[child], 0)
            level.workers += private * status.startswith(_WORKER_NAME)
            level.children += private * (not status.startswith(_WORKER_NAME))
        level.dev_shm, self._reads = dev_shm_usage()[0], self._reads + 1
        if level.dev_shm > level.shared + _LEAST_UNREAD_BYTES:
            level.shared = max(level.shared, min(self._shared_tensors(), level.dev_shm))
        return level

    def _shared_tensors(self) -> int:
        """A batch that the process holds and has not read takes memory, and is not in its resident size."""
        if time.monotonic() > self._read_maps_at:
            began, maps = time.thread_time(), _read(f"/proc/{self._pid}/maps")
            found = _SHARED_TENSOR.findall(maps) if b"/dev/shm/torch_" in maps else []
            self._mapped = sum(int(end, 16) - int(start, 16) for start, end in found)
            self._read_maps_at = time.monotonic() + (time.thread_time() - began) / _SHARE_OF_TIME
        return self._mapped

    def _walk(self, child: int, resident: int) -> None:
        """Writing to an inherited page copies it, which the resident size does not show."""
        began = time.thread_time()
        private = _figures(_read(f"/proc/{child}/smaps_rollup"))[b"Private_Dirty"]
        self._inherited.pop(child, None)
        self._inherited[child] = max(resident - private, 0)
        self._walk_at = time.monotonic() + (time.thread_time() - began) / _SHARE_OF_TIME

    def _descendants(self, pid: int) -> Iterator[int]:
        """Those in its own process group. A process has many threads, of which few ever start another."""
        threads = {str(pid), *self._parent_threads.get(pid, ())}
        with contextlib.suppress(OSError):
            threads |= set(os.listdir(f"/proc/{pid}/task") if self._reads % _READS_FOR_EACH_SEARCH == 0 else ())
        children = {thread: _read(f"/proc/{pid}/task/{thread}/children").split() for thread in threads}
        self._parent_threads[pid] = [thread for thread in threads if children[thread]]
        for child in (int(child) for own in children.values() for child in own):
            with contextlib.suppress(OSError):
                if os.getpgid(child) == os.getpgid(pid):
                    yield child
                    yield from self._descendants(child)


def dev_shm_usage() -> tuple[int, int | None]:
    """The bytes in use, and its size."""
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        return usage.used, usage.total or None
    return 0, None


def written_to_dev_shm(since: float) -> int:
    """The size of this user's files there that have changed since that Unix time."""
    total = 0
    with contextlib.suppress(OSError), os.scandir("/dev/shm") as entries:
        for entry in itertools.islice(entries, _MOST_FILES):
            with contextlib.suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                total += status.st_blocks * 512 * (status.st_uid == os.getuid() and status.st_mtime >= since)
    return total


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return b""


def _figures(text: bytes) -> Counter[bytes]:
    """A figure that is missing reads as 0. Of those that we use, gVisor has only VmRSS."""
    return Counter({name: int(kilobytes) * 1024 for name, kilobytes in _FIGURE.findall(text)})
