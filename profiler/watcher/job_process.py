"""What can be learnt of the job's process from outside. None of it needs the job to run.

The kernel says whether and how the process has ended, and how much memory it and its children hold. Its stacks come
from py-spy, where that is allowed.
"""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import signal
import struct
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil

from profiler.common import host
from profiler.common.helper_process import is_running
from profiler.common.host import CoreMeter
from profiler.common.py_spy import PySpyError, dump_threads
from profiler.common.stacks import Stack
from profiler.records.attempt import STATUS_UNKNOWN, Ending
from profiler.records.capture_notes import CoreUse
from profiler.records.journal_notes import GOT_SIGTERM, Ended
from profiler.records.memory import Level

_DIED_WITHOUT_A_WORD = "the job died without a word"
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
# These two are in Linux from 6.15. The structure begins with a mask, and ends with the exit status.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_PIDFD_INFO = struct.Struct("=Q52xi")
# These are fields of /proc/PID/stat, counted from the one after the name.
_STAT_STATE = 0
_STAT_EXIT_STATUS = 49
_MAX_STAT_BYTES = 4096
# In these states a signal or a debugger has stopped the process.
_STOPPED_STATES = (b"T", b"t")
# This stands for an exit status of 0 in /proc. Under gVisor that field is 0 however the job has ended, and so it is for
# a process that we may not trace.
_ZERO_IN_DOUBT = -1
# The job's parent gets this long to wait for it, after which a newer kernel gives its exit status.
_REAPING_SECONDS = 1.0
_REAPING_POLL_SECONDS = 0.01
# These are fields of a thread's schedstat: its nanoseconds in the run queue, and how often it has been given a core.
_SCHEDSTAT_WAITED_NS = 1
_SCHEDSTAT_TIME_SLICES = 2

_MEMORY_FIGURE = re.compile(rb"^(VmHWM|VmRSS|VmSwap|Rss\w+|Private_\w+):\s+(\d+) kB", re.MULTILINE)
_SHARED_TENSOR = re.compile(rb"^(\w+)-(\w+) .* /dev/shm/torch_", re.MULTILINE)
_LOADER_WORKER_NAME = b"Name:\tpt_data_worker"
# Telling a child's own pages from shared ones walks its page tables, and a process's maps can be long. Each of the two
# gets this share of the time.
_SHARE_OF_TIME = 0.001
# All threads of a process are searched for children once in this many readings.
_READINGS_PER_SEARCH = 10
# The job's maps are only read if /dev/shm holds this much more than the job has resident there.
_MIN_UNREAD_BYTES = 10_000_000
# No more files than this are looked at in /dev/shm, which bounds the cost.
_MAX_DEV_SHM_FILES = 20_000


class Process:
    """A process of which nothing is known. Its subclasses, and the tests' fake jobs, fill in what they know."""

    def death(self, now: int) -> Ended | None:
        """Return how the process has ended, or None while it lives."""
        return None

    def is_suspended(self) -> bool:
        return False

    def resident_bytes(self) -> int | None:
        return None

    def memory(self, seconds: float, step: int) -> Level | None:
        """Return the memory of the process and its children, as the level at that time and step."""
        return None

    def peak_bytes(self) -> int:
        """Return the largest resident size that the process has had, as of the last call of `memory`."""
        return 0

    def spare_bytes(self) -> int | None:
        """Return the memory that all ranks on its host have left together."""
        return None

    def dev_shm_size(self) -> int | None:
        return None

    def written_to_dev_shm(self, since: float) -> int:
        """Return the size of this user's files in /dev/shm that have changed since that Unix time."""
        return 0

    def oom_kills(self) -> int | None:
        """Return how many processes the kernel's OOM killer has ended in its cgroup."""
        return None

    def core_use(self, world_size: int) -> CoreUse | None:
        """Return the use of the cores since the first call, which itself returns None."""
        return None

    def seconds_without_a_core(self, native_thread: int) -> float:
        """Return how long that thread has been ready to run, but has had to wait."""
        return 0.0

    def written_bytes(self) -> int | None:
        return None

    def blocked_since(self, native_thread: int) -> int | None:
        """Return a number that stays the same for as long as that thread is in one sleep or one wait for a lock.

        Return None if it is in neither.
        """
        return None

    def stacks(self) -> dict[int, Stack]:
        """Return the stacks by Python's id of each thread, if they can be read from outside."""
        return {}


class GoneProcess(Process):
    """A job that died some time ago, and left only its journal."""

    def __init__(self, last_seen_ns: int) -> None:
        self._last_seen_ns = last_seen_ns

    def death(self, now: int) -> Ended:
        return Ended(_DIED_WITHOUT_A_WORD, self._last_seen_ns, was_killed=True, ending="killed")


class JobProcess(Process):
    """The job, which may be this process itself."""

    def __init__(self, pid: int, pidfd: int | None = None) -> None:
        self.has_hung_up = False
        """Its end of the socket is closed, which is the first sign of its death."""
        self._pid = pid
        self._pidfd = pidfd
        self._core_meter: CoreMeter | None = None
        self._tree = ProcessTree(pid)

    def death(self, now: int) -> Ended | None:
        if not self.has_hung_up and is_running(self._pid):
            return None
        status = self._exit_status()
        ending, reason = _describe_exit(status)
        got_sigterm = status is not None and os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGTERM
        return Ended(reason, now, was_killed=True, ending=ending, got_sigterm=got_sigterm)

    def is_suspended(self) -> bool:
        stat = self._stat()
        return bool(stat) and stat[_STAT_STATE] in _STOPPED_STATES

    def resident_bytes(self) -> int | None:
        with contextlib.suppress(OSError):
            return host.resident_bytes(self._pid) or None
        return None

    def memory(self, seconds: float, step: int) -> Level | None:
        return self._tree.read(seconds, step)

    def peak_bytes(self) -> int:
        return self._tree.peak_bytes

    def spare_bytes(self) -> int | None:
        with contextlib.suppress(psutil.Error):
            if not self.has_hung_up:
                return max(host.spare_bytes(1, self._pid), 0)
        return None

    def dev_shm_size(self) -> int | None:
        _, size = _dev_shm_usage()
        return size

    def written_to_dev_shm(self, since: float) -> int:
        total = 0
        with contextlib.suppress(OSError), os.scandir("/dev/shm") as entries:
            for entry in itertools.islice(entries, _MAX_DEV_SHM_FILES):
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if status.st_uid == os.getuid() and status.st_mtime >= since:
                        total += status.st_blocks * 512
        return total

    def oom_kills(self) -> int | None:
        return host.oom_kills()

    def core_use(self, world_size: int) -> CoreUse | None:
        if self._core_meter is None:
            self._core_meter = CoreMeter(self._pid, world_size)
            return None
        return self._core_meter.read()

    def seconds_without_a_core(self, native_thread: int) -> float:
        with contextlib.suppress(OSError, ValueError, IndexError):
            schedstat = self._read_thread_file(native_thread, "schedstat").split()
            return int(schedstat[_SCHEDSTAT_WAITED_NS]) / 1e9
        return 0.0

    def written_bytes(self) -> int | None:
        with contextlib.suppress(psutil.Error, OSError, ValueError, AttributeError):
            return int(psutil.Process(self._pid).io_counters().write_chars)
        return None

    def blocked_since(self, native_thread: int) -> int | None:
        with contextlib.suppress(OSError, ValueError, IndexError):
            if re.search(b"futex|nanosleep", self._read_thread_file(native_thread, "wchan")):
                schedstat = self._read_thread_file(native_thread, "schedstat").split()
                return int(schedstat[_SCHEDSTAT_TIME_SLICES])
        return None

    def stacks(self) -> dict[int, Stack]:
        with contextlib.suppress(PySpyError):
            return {thread.thread_id: thread.stack() for thread in dump_threads(self._pid)}
        return {}

    def _read_thread_file(self, native_thread: int, name: str) -> bytes:
        return Path(f"/proc/{self._pid}/task/{native_thread}/{name}").read_bytes()

    def _stat(self) -> list[bytes]:
        """Return the fields of /proc/PID/stat after the name, or none once the process is gone."""
        with contextlib.suppress(OSError), open(f"/proc/{self._pid}/stat", "rb", buffering=0) as file:
            return file.read(_MAX_STAT_BYTES).rpartition(b")")[2].split()
        return []

    def _exit_status(self) -> int | None:
        """Return the status as wait() gives it, _ZERO_IN_DOUBT, or None if it is lost.

        /proc has it until the job's parent has waited for the job, and a newer kernel has it afterwards too.
        """
        stat = self._stat()
        if len(stat) > _STAT_EXIT_STATUS and int(stat[_STAT_EXIT_STATUS]):
            return int(stat[_STAT_EXIT_STATUS])
        deadline = time.monotonic() + _REAPING_SECONDS
        while self._stat() and time.monotonic() < deadline:
            time.sleep(_REAPING_POLL_SECONDS)
        if self._pidfd is not None:
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                mask, status = _PIDFD_INFO.unpack(answer)
                if mask & _PIDFD_INFO_EXIT:
                    return int(status)
        return _ZERO_IN_DOUBT if stat else None


class ProcessTree:
    """Reads the memory of a job, and of all the processes that it has started, from /proc."""

    def __init__(self, pid: int) -> None:
        self.peak_bytes = 0
        """The largest resident size of the job's own process, as the kernel has it."""
        self._pid = pid
        self._readings = 0
        self._parent_threads: dict[int, list[str]] = {}
        """For each process, its threads that have children."""
        self._inherited_bytes: dict[int, int] = {}
        """For each child, the resident bytes that it shares with others. The one that was walked last comes last."""
        self._next_walk_at = 0.0
        self._shared_tensor_bytes = 0
        self._next_maps_at = 0.0

    def read(self, seconds: float, step: int) -> Level | None:
        """Return the memory as the level at that time and step, or None once the job is gone."""
        figures = _memory_figures(_read(f"/proc/{self._pid}/status"))
        resident_bytes = figures[b"VmRSS"]
        if not resident_bytes:
            return None
        self.peak_bytes = max(self.peak_bytes, figures[b"VmHWM"], resident_bytes)
        shared_bytes = figures[b"RssShmem"]
        level = Level(seconds, step, resident_bytes - shared_bytes + figures[b"VmSwap"], shared_bytes)
        self._add_children(level)
        level.dev_shm, _ = _dev_shm_usage()
        self._readings += 1
        if level.dev_shm > level.shared + _MIN_UNREAD_BYTES:
            level.shared = max(level.shared, min(self._read_shared_tensor_bytes(), level.dev_shm))
        return level

    def _add_children(self, level: Level) -> None:
        """Add what each child holds beyond the pages that it has inherited."""
        statuses = {child: _read(f"/proc/{child}/status") for child in self._descendants(self._pid)}
        self._inherited_bytes = {child: size for child, size in self._inherited_bytes.items() if child in statuses}
        self._parent_threads = {pid: self._parent_threads.get(pid, []) for pid in (self._pid, *statuses)}
        # A new child is walked at once, and the others take turns.
        due_child = None
        if time.monotonic() > self._next_walk_at:
            due_child = next(iter(self._inherited_bytes), None)

        for child, status in statuses.items():
            figures = _memory_figures(status)
            resident_bytes = figures[b"RssAnon"] + figures[b"RssShmem"]
            if child == due_child or child not in self._inherited_bytes:
                self._walk_pages(child, resident_bytes)
            private_bytes = max(resident_bytes - self._inherited_bytes[child], 0)
            if status.startswith(_LOADER_WORKER_NAME):
                level.workers += private_bytes
            else:
                level.children += private_bytes

    def _walk_pages(self, child: int, resident_bytes: int) -> None:
        """Measure what a child still shares. Writing to an inherited page copies it, which no resident size shows."""
        began = time.thread_time()
        private_bytes = _memory_figures(_read(f"/proc/{child}/smaps_rollup"))[b"Private_Dirty"]
        self._inherited_bytes.pop(child, None)
        self._inherited_bytes[child] = max(resident_bytes - private_bytes, 0)
        self._next_walk_at = _next_turn(began)

    def _read_shared_tensor_bytes(self) -> int:
        """Return the size of the tensors in /dev/shm that the job has mapped.

        A batch that the process holds and has not read takes memory, and is not in its resident size.
        """
        if time.monotonic() > self._next_maps_at:
            began = time.thread_time()
            maps = _read(f"/proc/{self._pid}/maps")
            ranges = _SHARED_TENSOR.findall(maps) if b"/dev/shm/torch_" in maps else []
            self._shared_tensor_bytes = sum(int(end, 16) - int(start, 16) for start, end in ranges)
            self._next_maps_at = _next_turn(began)
        return self._shared_tensor_bytes

    def _descendants(self, pid: int) -> Iterator[int]:
        """Yield the descendants of a process that are in its own process group."""
        for child in self._children(pid):
            with contextlib.suppress(OSError):
                if os.getpgid(child) == os.getpgid(pid):
                    yield child
                    yield from self._descendants(child)

    def _children(self, pid: int) -> list[int]:
        # A process has many threads, of which few ever start another process. So most readings look only at those.
        threads = {str(pid), *self._parent_threads.get(pid, ())}
        if self._readings % _READINGS_PER_SEARCH == 0:
            with contextlib.suppress(OSError):
                threads.update(os.listdir(f"/proc/{pid}/task"))
        children: list[int] = []
        self._parent_threads[pid] = []
        for thread in threads:
            thread_children = _read(f"/proc/{pid}/task/{thread}/children").split()
            if thread_children:
                self._parent_threads[pid].append(thread)
                children.extend(map(int, thread_children))
        return children


def _describe_exit(status: int | None) -> tuple[Ending, str]:
    """Return how a job has ended, and that in words, from the result of `JobProcess._exit_status`."""
    if status is None:
        return "killed", _DIED_WITHOUT_A_WORD
    if status == _ZERO_IN_DOUBT:
        return "ended", STATUS_UNKNOWN
    if os.WIFEXITED(status):
        exit_code = os.WEXITSTATUS(status)
        reason = f"the job exited with status {exit_code}, without running its exit handlers"
        return ("failed" if exit_code else "finished"), reason

    number = os.WTERMSIG(status)
    if number == signal.SIGTERM:
        return "killed", GOT_SIGTERM
    names = {known.value: known.name for known in signal.Signals}
    name = names.get(number, f"signal {number}")
    return ("failed" if number in _CRASH_SIGNALS else "killed"), f"the job was killed by {name}"


def _next_turn(began_thread_time: float) -> float:
    """Return the monotonic time at which costly work, which began at that CPU time, may be done again."""
    return time.monotonic() + (time.thread_time() - began_thread_time) / _SHARE_OF_TIME


def _dev_shm_usage() -> tuple[int, int | None]:
    """Return the bytes in use in /dev/shm, and its size."""
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        return usage.used, usage.total or None
    return 0, None


def _read(path: str) -> bytes:
    """Return the content of a file in /proc, or no bytes if it cannot be read."""
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return b""


def _memory_figures(text: bytes) -> Counter[bytes]:
    """Return the figures in bytes. One that is missing reads as 0: of those that we use, gVisor has only VmRSS."""
    return Counter({name: int(kilobytes) * 1024 for name, kilobytes in _MEMORY_FIGURE.findall(text)})
