"""What the kernel says of the job's process. None of this needs the job to run."""

import contextlib
import fcntl
import os
import re
import signal
import struct
import time
from pathlib import Path

import psutil

from profiler import host_memory
from profiler.helper_process import is_running
from profiler.host_cores import CoreMeter
from profiler.store.attempt import Ending
from profiler.store.exit_status import STATUS_UNKNOWN
from profiler.store.journal_notes import GOT_SIGTERM, Ended
from profiler.store.manifest import CoreUse
from profiler.store.memory_history import Level
from profiler.user_code import Stack
from profiler.watcher.process_tree import ProcessTree, dev_shm_usage, written_to_dev_shm
from profiler.watcher.py_spy import read_stacks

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
            return host_memory.resident_bytes(self._pid) or None
        return None

    def memory(self, seconds: float, step: int) -> Level | None:
        return self._tree.read(seconds, step)

    def peak_bytes(self) -> int:
        return self._tree.peak_bytes

    def spare_bytes(self) -> int | None:
        with contextlib.suppress(psutil.Error):
            if not self.has_hung_up:
                return max(host_memory.spare_bytes(1, self._pid), 0)
        return None

    def dev_shm_size(self) -> int | None:
        return dev_shm_usage()[1]

    def written_to_dev_shm(self, since: float) -> int:
        return written_to_dev_shm(since)

    def oom_kills(self) -> int | None:
        return host_memory.oom_kills()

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
