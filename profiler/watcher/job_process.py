"""
What the kernel says of the job's process. None of this needs the job to run.

The memory of a job and of all the processes that it has started, from /proc.

Read a job's stacks from outside with py-spy, where that is installed and allowed.
"""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from profiler.common import host
from profiler.common.helper_process import is_running
from profiler.common.host import CoreMeter
from profiler.common.stacks import Location, Stack
from profiler.records.attempt import STATUS_UNKNOWN, Ending
from profiler.records.journal_notes import GOT_SIGTERM, Ended
from profiler.records.manifest import CoreUse
from profiler.records.memory import Level

_MAX_SECONDS = 5


class _Frame(msgspec.Struct):
    filename: str
    line: int
    name: str


class _Thread(msgspec.Struct):
    thread_id: int
    frames: list[_Frame]
    """Innermost first."""


def find_py_spy() -> str | None:
    """A job is often started by the path of its environment's Python, whose folder is then not on PATH."""
    return shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))


def read_stacks(process: int) -> dict[int, Stack]:
    """Empty without py-spy, where the kernel refuses it, and on a release of Python that it does not know."""
    program = find_py_spy()
    if program is None:
        return {}
    command = [program, "dump", "--json", "--nonblocking", "--pid", str(process)]
    try:
        output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_MAX_SECONDS).stdout
        threads = msgspec.json.decode(output, type=list[_Thread])
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return {}
    return {
        thread.thread_id: [Location(frame.filename, frame.line, frame.name) for frame in reversed(thread.frames)]
        for thread in threads
    }


_FIGURE = re.compile(rb"^(VmHWM|VmRSS|VmSwap|Rss\w+|Private_\w+):\s+(\d+) kB", re.MULTILINE)
_SHARED_TENSOR = re.compile(rb"^(\w+)-(\w+) .* /dev/shm/torch_", re.MULTILINE)
_WORKER_NAME = b"Name:\tpt_data_worker"
# Telling a child's own pages from shared ones walks its page tables, so that gets this share of the time.
_SHARE_OF_TIME = 0.001
_READS_FOR_EACH_SEARCH, _MAX_FILES, _MIN_UNREAD_BYTES = 10, 20_000, 10_000_000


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
        if level.dev_shm > level.shared + _MIN_UNREAD_BYTES:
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
        for entry in itertools.islice(entries, _MAX_FILES):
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


_DIED = "the job died without a word"
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")
# PIDFD_GET_INFO and PIDFD_INFO_EXIT of Linux 6.15. The structure begins with a mask, and ends with the exit status.
_GET_INFO, _WANTS_EXIT, _INFO = 0xC040FF0B, 8, struct.Struct("=Q52xi")
# Fields of /proc/PID/stat, counted from the one after the name.
_STATE, _EXIT_STATUS = 0, 49
# Under gVisor that field is 0 however the job has ended, and so it is for a process that we may not trace.
_ZERO_IN_DOUBT = -1
_REAPING_SECONDS = 1.0


class Process:
    """A process of which nothing is known."""

    def death(self, now: int) -> Ended | None:
        return None

    def is_suspended(self) -> bool:
        return False

    def resident_bytes(self) -> int | None:
        return None

    def memory(self, seconds: float, step: int) -> Level | None:
        return None

    def peak_bytes(self) -> int:
        return 0

    def spare_bytes(self) -> int | None:
        """What all ranks on its host have left together."""
        return None

    def dev_shm_size(self) -> int | None:
        return None

    def written_to_dev_shm(self, since: float) -> int:
        return 0

    def oom_kills(self) -> int | None:
        return None

    def core_use(self, world_size: int) -> CoreUse | None:
        """Since the first call."""
        return None

    def seconds_without_a_core(self, native_thread: int) -> float:
        """How long that thread has been ready to run, but has had to wait."""
        return 0.0

    def written_bytes(self) -> int | None:
        return None

    def blocked_since(self, native_thread: int) -> int | None:
        """A number that stays the same for as long as that thread is in one sleep or one wait for a lock. Else None."""
        return None

    def stacks(self) -> dict[int, Stack]:
        """By Python's id of each thread, if they can be read from outside."""
        return {}


class GoneProcess(Process):
    def __init__(self, last_seen_ns: int) -> None:
        self._last_seen_ns = last_seen_ns

    def death(self, now: int) -> Ended:
        return Ended(_DIED, self._last_seen_ns, was_killed=True, ending="killed")


class JobProcess(Process):
    """The job, which may be this process itself. `handle` is its pidfd."""

    def __init__(self, pid: int, handle: int | None = None) -> None:
        self.has_hung_up = False
        """Its end of the socket is closed, which is the first sign of its death."""
        self._pid, self._handle = pid, handle
        self._cores: CoreMeter | None = None
        self._tree = ProcessTree(pid)

    def core_use(self, world_size: int) -> CoreUse | None:
        meter, self._cores = self._cores, self._cores or CoreMeter(self._pid, world_size)
        return meter.read() if meter else None

    def death(self, now: int) -> Ended | None:
        if not self.has_hung_up and is_running(self._pid):
            return None
        status = self._exit_status()
        ending: Ending = "killed"
        if status is None:
            reason = _DIED
        elif status == _ZERO_IN_DOUBT:
            reason = STATUS_UNKNOWN
            ending = "ended"
        elif os.WIFEXITED(status):
            reason = f"the job exited with status {os.WEXITSTATUS(status)}, without running its exit handlers"
            ending = "failed" if os.WEXITSTATUS(status) else "finished"
        else:
            names = {number.value: number.name for number in signal.Signals}
            name = names.get(os.WTERMSIG(status), f"signal {os.WTERMSIG(status)}")
            reason = GOT_SIGTERM if name == "SIGTERM" else f"the job was killed by {name}"
            ending = "failed" if name in _CRASHES else "killed"
        return Ended(reason, now, was_killed=True, ending=ending)

    def is_suspended(self) -> bool:
        return self._stat()[_STATE : _STATE + 1] in ([b"T"], [b"t"])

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
        return dev_shm_usage()[1]

    def written_to_dev_shm(self, since: float) -> int:
        return written_to_dev_shm(since)

    def oom_kills(self) -> int | None:
        return host.oom_kills()

    def seconds_without_a_core(self, native_thread: int) -> float:
        with contextlib.suppress(OSError, ValueError, IndexError):
            return int(Path(f"/proc/{self._pid}/task/{native_thread}/schedstat").read_bytes().split()[1]) / 1e9
        return 0.0

    def written_bytes(self) -> int | None:
        with contextlib.suppress(psutil.Error, OSError, ValueError, AttributeError):
            return int(psutil.Process(self._pid).io_counters().write_chars)
        return None

    def blocked_since(self, native_thread: int) -> int | None:
        thread = Path(f"/proc/{self._pid}/task/{native_thread}")
        with contextlib.suppress(OSError, ValueError, IndexError):
            if re.search(b"futex|nanosleep", (thread / "wchan").read_bytes()):
                return int((thread / "schedstat").read_bytes().split()[2])
        return None

    def stacks(self) -> dict[int, Stack]:
        return read_stacks(self._pid)

    def _stat(self) -> list[bytes]:
        with contextlib.suppress(OSError), open(f"/proc/{self._pid}/stat", "rb", buffering=0) as file:
            return file.read(4096).rpartition(b")")[2].split()
        return []

    def _exit_status(self) -> int | None:
        """/proc has it until the job's parent has waited for it, and a newer kernel has it afterwards too."""
        stat = self._stat()
        if len(stat) > _EXIT_STATUS and int(stat[_EXIT_STATUS]):
            return int(stat[_EXIT_STATUS])
        until = time.monotonic() + _REAPING_SECONDS
        while self._stat() and time.monotonic() < until:
            time.sleep(0.01)
        with contextlib.suppress(OSError):
            if self._handle is not None:
                answered, status = _INFO.unpack(fcntl.ioctl(self._handle, _GET_INFO, _INFO.pack(_WANTS_EXIT, 0)))
                if answered & _WANTS_EXIT:
                    return int(status)
        return _ZERO_IN_DOUBT if stat else None
