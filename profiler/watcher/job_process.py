"""What can be learnt of the job's process from outside. None of it needs the job to run.

The kernel says whether and how the process has ended, how much memory it and its children hold, and how much
they work. Its stacks come from py-spy, where that is allowed.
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
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from profiler.common import host
from profiler.common.helper_process import is_running
from profiler.common.host import CoreMeter
from profiler.common.py_spy import PySpyError, dump_threads
from profiler.common.stacks import Stack
from profiler.common.waits import WaitKind, read_wait
from profiler.records.attempt import STATUS_UNKNOWN, Ending
from profiler.records.capture_notes import CoreUse
from profiler.records.journal import SERVES_REQUESTS, WELL_UNTIL, read_slots
from profiler.records.journal_notes import GOT_SIGTERM, Ended
from profiler.records.memory import Level
from profiler.storage.layout import JOURNAL_SUFFIX

_DIED_WITHOUT_A_WORD = "the job died without a word"
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
# These two are in Linux from 6.15. The structure begins with a mask, and ends with the exit status.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_PIDFD_INFO = struct.Struct("=Q52xi")
# These are fields of /proc/PID/stat, counted from the one after the name.
_STAT_STATE = 0
_STAT_USER_TICKS = 11
_STAT_KERNEL_TICKS = 12
_STAT_EXIT_STATUS = 49
_MAX_STAT_BYTES = 4096
# In these states a signal or a debugger has stopped the process.
_STOPPED_STATES = (b"T", b"t")
_ENDED_STATES = (b"Z", b"X")
# This stands for an exit status of 0 in /proc. Under gVisor that field is 0 however the job has ended, and so it is for
# a process that we may not trace.
_ZERO_IN_DOUBT = -1
# The job's parent gets this long to wait for it, after which a newer kernel gives its exit status.
_REAPING_SECONDS = 1.0
_REAPING_POLL_SECONDS = 0.01
# These are fields of a thread's schedstat: its nanoseconds on a core and in the run queue, and its turns on a core.
_SCHEDSTAT_RAN_NS = 0
_SCHEDSTAT_WAITED_NS = 1
_SCHEDSTAT_TIME_SLICES = 2

_MEMORY_FIGURE = re.compile(rb"^(VmHWM|VmRSS|VmSwap|Rss\w+|Private_\w+):\s+(\d+) kB", re.MULTILINE)
_WRITTEN_BYTES = re.compile(rb"^wchar: (\d+)", re.MULTILINE)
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

# The work of no more descendants than this is read, which bounds the cost.
_MAX_WORKING_CHILDREN = 256
# A process that uses an accelerator has one of these open: NVIDIA's, also under WSL, AMD's, Intel's or Ascend's.
_ACCELERATOR_FILES = ("/dev/nvidia", "/dev/dxg", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/davinci")


class Effort(NamedTuple):
    """What a thread or a process has done so far, without its children."""

    cpu_ns: int
    written_bytes: int = 0
    """This is only read for a process."""


class MonitoredChild(NamedTuple):
    """What the watcher of a child has found."""

    well_until_ns: int
    serves_requests: bool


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
        """Return a count that grows by what its own threads write."""
        return None

    def thread_efforts(self) -> dict[int, Effort]:
        """Return the effort of each of its threads, by the kernel's id."""
        return {}

    def child_efforts(self) -> dict[int, Effort]:
        """Return the effort of each living process that it has started, or that those have, by its pid."""
        return {}

    def monitored_children(self, pids: Container[int]) -> list[MonitoredChild]:
        """Return what is known of those of these processes that have a journal beside the job's."""
        return []

    def wait_of(self, native_thread: int, stack: Stack) -> WaitKind | None:
        """Return what that thread, which has this stack, waits for. Return None if it runs."""
        return None

    def has_opened_a_gpu(self) -> bool:
        return False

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

    def __init__(self, pid: int, pidfd: int | None = None, journal_folder: Path | None = None) -> None:
        self.has_hung_up = False
        """Its end of the socket is closed, which is the first sign of its death."""
        self._pid = pid
        self._pidfd = pidfd
        self._core_meter: CoreMeter | None = None
        self._tree = ProcessTree(pid)
        self._journal_folder = journal_folder
        self._writes = _OwnWrites(pid)
        self._writes_of_children: dict[int, _OwnWrites] = {}

    def death(self, now: int) -> Ended | None:
        if not self.has_hung_up and is_running(self._pid):
            return None
        status = self._exit_status()
        ending, reason = _describe_exit(status)
        got_sigterm = status is not None and os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGTERM
        wait_status = None if status == _ZERO_IN_DOUBT else status
        return Ended(reason, now, was_killed=True, ending=ending, got_sigterm=got_sigterm, wait_status=wait_status)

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
        return self._writes.read()

    def thread_efforts(self) -> dict[int, Effort]:
        efforts = {}
        for thread in _threads_of(self._pid):
            folder = f"/proc/{self._pid}/task/{thread}"
            # Not every kernel has schedstat, which is finer.
            schedstat = _read(f"{folder}/schedstat").split()
            cpu_ns = int(schedstat[_SCHEDSTAT_RAN_NS]) if schedstat else 0
            efforts[thread] = Effort(cpu_ns or _cpu_ns(_stat_fields(folder)))
        return efforts

    def child_efforts(self) -> dict[int, Effort]:
        efforts = {}
        writes = {}
        for child in itertools.islice(_all_descendants(self._pid), _MAX_WORKING_CHILDREN):
            stat = _stat_fields(f"/proc/{child}")
            if stat and stat[_STAT_STATE] not in _ENDED_STATES:
                writes[child] = self._writes_of_children.get(child) or _OwnWrites(child)
                efforts[child] = Effort(_cpu_ns(stat), writes[child].read())
        self._writes_of_children = writes
        return efforts

    def monitored_children(self, pids: Container[int]) -> list[MonitoredChild]:
        if self._journal_folder is None or not pids:
            return []
        children = []
        for path in self._journal_folder.glob(f"*{JOURNAL_SUFFIX}"):
            with contextlib.suppress(OSError, ValueError):
                # A journal's name ends with the pid of its job.
                if int(path.stem.rpartition("-")[2]) in pids:
                    slots = read_slots(path)
                    children.append(MonitoredChild(slots[WELL_UNTIL], bool(slots[SERVES_REQUESTS])))
        return children

    def wait_of(self, native_thread: int, stack: Stack) -> WaitKind | None:
        return read_wait(f"/proc/{self._pid}/task/{native_thread}", stack)

    def has_opened_a_gpu(self) -> bool:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{self._pid}/fd") as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if os.readlink(entry.path).startswith(_ACCELERATOR_FILES):
                        return True
        return False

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
        return _stat_fields(f"/proc/{self._pid}")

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


class _OwnWrites:
    """Counts the bytes that a process's own threads write.

    The kernel's count for the process will not do: when a child ends, all that it has ever written is added to that.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._total = 0
        self._with_children: int | None = None
        self._by_thread: dict[int, int] = {}

    def read(self) -> int:
        with_children = _written_bytes(f"/proc/{self._pid}")
        if with_children == self._with_children:
            return self._total
        self._with_children = with_children
        earlier = self._by_thread
        threads = _threads_of(self._pid)
        self._by_thread = {thread: _written_bytes(f"/proc/{self._pid}/task/{thread}") for thread in threads}
        self._total += sum(max(count - earlier.get(thread, 0), 0) for thread, count in self._by_thread.items())
        return self._total


class ProcessTree:
    """Reads the memory of a job, and of all the processes that it has started, from /proc."""

    def __init__(self, pid: int) -> None:
        self.peak_bytes = 0
        """The largest resident size of the job's own process, as the kernel has it."""
        self._pid = pid
        self._readings = 0
        self._parent_threads: dict[int, list[int]] = {}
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
        threads = {pid, *self._parent_threads.get(pid, ())}
        if self._readings % _READINGS_PER_SEARCH == 0:
            threads.update(_threads_of(pid))
        children: list[int] = []
        self._parent_threads[pid] = []
        for thread in threads:
            thread_children = _children_of_thread(pid, thread)
            if thread_children:
                self._parent_threads[pid].append(thread)
                children.extend(thread_children)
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


def _threads_of(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def _children_of_thread(pid: int, thread: int) -> list[int]:
    return [int(child) for child in _read(f"/proc/{pid}/task/{thread}/children").split()]


def _all_descendants(pid: int) -> Iterator[int]:
    """Yield the descendants of a process, nearest first, whichever process group they are in."""
    parents = [pid]
    # gVisor lists a process's threads among its children.
    seen: set[int] = set()
    for parent in parents:
        threads = _threads_of(parent)
        seen.update(threads)
        for thread in threads:
            children = [child for child in _children_of_thread(parent, thread) if child not in seen]
            seen.update(children)
            parents.extend(children)
            yield from children


def _stat_fields(folder: str) -> list[bytes]:
    """Return the fields of a process's or a thread's stat after the name, or none once it is gone."""
    with contextlib.suppress(OSError), open(f"{folder}/stat", "rb", buffering=0) as file:
        return file.read(_MAX_STAT_BYTES).rpartition(b")")[2].split()
    return []


def _cpu_ns(stat: list[bytes]) -> int:
    if not stat:
        return 0
    ticks = int(stat[_STAT_USER_TICKS]) + int(stat[_STAT_KERNEL_TICKS])
    return ticks * 1_000_000_000 // os.sysconf("SC_CLK_TCK")


def _written_bytes(folder: str) -> int:
    match = _WRITTEN_BYTES.search(_read(f"{folder}/io"))
    return int(match[1]) if match else 0


def _memory_figures(text: bytes) -> Counter[bytes]:
    """Return the figures in bytes. One that is missing reads as 0: of those that we use, gVisor has only VmRSS."""
    return Counter({name: int(kilobytes) * 1024 for name, kilobytes in _MEMORY_FIGURE.findall(text)})
