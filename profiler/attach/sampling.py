"""Sample a process and its descendants for a while.

py-spy can record stacks cheaply and often, but then does not say what a thread was doing. A dump does, and costs 10 ms
or more. So each process gets a recording, for the shares of its lines, and another of the thread that holds the GIL,
for their time in Python. Fewer looks tell how the rest of each line splits.
"""

import contextlib
import math
import os
import random
import re
import resource
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from profiler.attach.thread_states import Look, Ticks, look_at, sum_ticks
from profiler.common.host import usable_cores
from profiler.common.py_spy import PySpyError, RecordedStack, Recording
from profiler.common.stacks import Location
from profiler.common.waits import ThreadState

RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")

# With this many samples, a share is within three points, 19 times in 20.
_WANTED_SAMPLES = 1000
_MIN_SAMPLES_PER_SECOND = 50
_MAX_SAMPLES_PER_SECOND = 250
# Each recording is a process. Those furthest from the job's first process do without, and only get looks.
_MAX_RECORDINGS = 32
_MAX_RECORDINGS_WITH_GIL = 12
# A recording that we have not stopped ends this long after it was due.
_SPARE_SECONDS = 2
# Looks may use this share of our cores, up to a limit.
_SHARE_OF_CORES = 0.2
_MAX_CORES = 4
# Launchers and a DataLoader's workers can be many, and are rarely the answer. They get this share of the looks.
_SHARE_OF_LOOKS_AT_HELPERS = 0.25
_HELPER_FILES = ("/torch/utils/data/_utils/worker.py", "/torch/distributed/run.py", "/torch/distributed/launch.py")
_SEARCH_SECONDS = 0.5
_MIN_PAUSE_SECONDS = 0.01
# A read fails now and then, since the process runs on. One that has never been read is given up after this many.
_MAX_FAILED_LOOKS = 10
_PYTHON_IN_MAPS = re.compile(rb"/(lib)?python[^/\n]*$|\.cpython-", re.MULTILINE)


class Seen(NamedTuple):
    """A thread with a stack, in a state."""

    thread: int
    stack: tuple[Location, ...]
    state: ThreadState


@dataclass
class SampledProcess:
    """All that was learnt of one process."""

    pid: int
    parent: int
    command: list[str]
    started: float = 0.0
    rank_variables: dict[str, str] = field(default_factory=dict)
    has_own_rank: bool = False
    """Its rank is in its environment, and it has not merely inherited that."""
    has_process_group: bool = False
    is_python: bool = False
    seconds: float = 0.0
    """For how long it was followed."""
    cpu_seconds: float = 0.0
    has_ended: bool = False
    is_suspended: bool = False
    error: PySpyError | None = None
    """Why the latest look has failed."""
    recorded: list[RecordedStack] = field(default_factory=list)
    recorded_with_gil: list[RecordedStack] = field(default_factory=list)
    look_count: int = 0
    seen: Counter[Seen] = field(default_factory=Counter)
    ticks_before: dict[Seen, Ticks] = field(default_factory=dict)
    ticks_after: dict[Seen, Ticks] = field(default_factory=dict)
    thread_names: dict[int, str] = field(default_factory=dict)

    def add(self, look: Look) -> None:
        self.look_count += 1
        self.has_process_group |= look.has_process_group
        for thread in look.threads:
            seen = Seen(thread.thread, tuple(thread.stack), thread.state)
            self.seen[seen] += 1
            self.ticks_before[seen] = sum_ticks([self.ticks_before.get(seen, Ticks()), thread.ticks_before])
            self.ticks_after[seen] = sum_ticks([self.ticks_after.get(seen, Ticks()), thread.ticks_after])
            self.thread_names[thread.thread] = thread.name


class _Follower:
    """Fills in a `SampledProcess`. Making one raises psutil.Error if the process has gone."""

    def __init__(self, process: psutil.Process) -> None:
        self.process = process
        self.sampled = SampledProcess(process.pid, process.ppid(), [process.name()], process.create_time())
        self.recording: Recording | None = None
        self.recording_with_gil: Recording | None = None
        self._began = time.monotonic()
        self._first_cpu_seconds = self._cpu_seconds()
        self._last_look: Look | None = None
        self._cpu_ns_at_last_look: int | None = None
        self._failed_looks = 0
        self._is_helper = False

    @property
    def is_readable(self) -> bool:
        is_given_up = self._last_look is None and self._failed_looks >= _MAX_FAILED_LOOKS
        return self.sampled.is_python and not self.sampled.has_ended and not is_given_up

    def refresh(self) -> None:
        """Read what /proc has. A process may become Python later, as a shell does that ends with `exec`."""
        sampled = self.sampled
        if sampled.has_ended:
            return
        sampled.seconds = time.monotonic() - self._began
        try:
            status = self.process.status()
            sampled.cpu_seconds = self._cpu_seconds() - self._first_cpu_seconds
            sampled.has_ended = status == psutil.STATUS_ZOMBIE or not self.process.is_running()
            sampled.is_suspended = status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            sampled.command = self.process.cmdline() or sampled.command
            if not sampled.is_python:
                sampled.is_python = bool(_PYTHON_IN_MAPS.search(Path(f"/proc/{sampled.pid}/maps").read_bytes()))
            if not sampled.rank_variables:
                sampled.rank_variables = _rank_variables(sampled.pid)
                sampled.has_own_rank = sampled.rank_variables not in ({}, _rank_variables(sampled.parent))
        except (psutil.AccessDenied, PermissionError) as error:
            sampled.error = PySpyError("refused", str(error))
        except (psutil.Error, OSError):
            sampled.has_ended = True

    def look(self) -> None:
        if self._is_helper and random.random() > _SHARE_OF_LOOKS_AT_HELPERS:
            return
        cpu_ns = _cpu_ns(self.sampled.pid)
        # A process that has not run since the last look is where it was.
        if self._last_look is None or cpu_ns is None or cpu_ns != self._cpu_ns_at_last_look:
            try:
                self._last_look = look_at(self.sampled.pid)
            except PySpyError as error:
                self.sampled.error = error
                self._failed_looks += 1 if error.failure == "other" else _MAX_FAILED_LOOKS
                self.refresh()
                return
            self._cpu_ns_at_last_look = cpu_ns
            frames = (frame for thread in self._last_look.threads for frame in thread.stack)
            self._is_helper = any(frame.file.endswith(_HELPER_FILES) for frame in frames)
        self.sampled.add(self._last_look)

    def _cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return float(times.user + times.system)


class JobSampler:
    """Follows a process and its descendants, also those that it starts meanwhile."""

    def __init__(self, root: psutil.Process, seconds: float) -> None:
        self._root = root
        self._seconds = seconds
        self._followers: dict[psutil.Process, _Follower] = {}
        self._began = time.monotonic()

    def run(self, should_stop: Callable[[], bool], on_progress: Callable[[float], None] | None) -> list[SampledProcess]:
        """Sample until the time is up, or nothing is left to read. Return the processes, parents first."""
        cores = min(_SHARE_OF_CORES * usable_cores(), _MAX_CORES)
        next_search = 0.0
        try:
            with ThreadPoolExecutor(math.ceil(cores)) as pool:
                while True:
                    began = time.monotonic()
                    cpu_seconds = _our_cpu_seconds()
                    if began >= next_search or not self._readable():
                        self._search()
                        next_search = began + _SEARCH_SECONDS
                    readable = self._readable()
                    list(pool.map(lambda follower: should_stop() or follower.look(), readable))
                    if not readable or should_stop() or self._seconds_left() <= 0:
                        break
                    if on_progress:
                        on_progress(1 - self._seconds_left() / self._seconds)
                    pause = (_our_cpu_seconds() - cpu_seconds) / cores - (time.monotonic() - began)
                    # Uneven pauses keep the looks from falling into step with the job.
                    pause = max(pause, _MIN_PAUSE_SECONDS) * random.uniform(0.5, 1.5)
                    time.sleep(max(min(pause, _SEARCH_SECONDS, self._seconds_left()), 0))
        finally:
            self._finish(list(self._followers.values()))
        return [follower.sampled for follower in self._followers.values()]

    def _seconds_left(self) -> float:
        return self._began + self._seconds - time.monotonic()

    def _readable(self) -> list[_Follower]:
        return [follower for follower in self._followers.values() if follower.is_readable]

    def _search(self) -> None:
        """Follow new processes, and give them recordings as far as there is room."""
        for process in _family(self._root):
            if process not in self._followers:
                with contextlib.suppress(psutil.Error):
                    self._followers[process] = _Follower(process)
        for follower in self._followers.values():
            follower.refresh()
        self._finish([follower for follower in self._followers.values() if not follower.is_readable])

        rate = round(min(max(_WANTED_SAMPLES / self._seconds, _MIN_SAMPLES_PER_SECOND), _MAX_SAMPLES_PER_SECOND))
        max_seconds = math.ceil(max(self._seconds_left(), 0)) + _SPARE_SECONDS
        for index, follower in enumerate(self._readable()[:_MAX_RECORDINGS]):
            if follower.recording is None:
                with contextlib.suppress(PySpyError, OSError):  # The looks say what is wrong.
                    follower.recording = Recording(follower.sampled.pid, rate, max_seconds)
                    if index < _MAX_RECORDINGS_WITH_GIL:
                        follower.recording_with_gil = Recording(
                            follower.sampled.pid, rate, max_seconds, only_with_gil=True
                        )

    def _finish(self, followers: list[_Follower]) -> None:
        for follower in followers:
            for recording in filter(None, (follower.recording, follower.recording_with_gil)):
                recording.ask_to_stop()
        for follower in followers:
            follower.refresh()
        for follower in followers:
            if follower.recording:
                follower.sampled.recorded = follower.recording.finish()
                follower.recording = None
            if follower.recording_with_gil:
                follower.sampled.recorded_with_gil = follower.recording_with_gil.finish()
                follower.recording_with_gil = None


def _family(root: psutil.Process) -> list[psutil.Process]:
    """Return a process and its descendants, by generation. We may be among them, and are left out with ours."""
    children = defaultdict(list)
    with contextlib.suppress(psutil.Error):
        for process in root.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                children[process.ppid()].append(process)
    family = [root]
    for process in family:
        family.extend(child for child in children.pop(process.pid, []) if child.pid != os.getpid())
    return family


def _rank_variables(pid: int) -> dict[str, str]:
    with contextlib.suppress(psutil.Error, OSError):
        environment = psutil.Process(pid).environ()
        return {name: environment[name] for name in RANK_VARIABLES if environment.get(name, "").isdecimal()}
    return {}


def _cpu_ns(pid: int) -> int | None:
    """Return the exact CPU time of a process, where the kernel gives it. /proc only has hundredths of a second."""
    # This is the clock that clock_getcpuclockid(3) returns.
    clock = (~pid << 3) | 2
    with contextlib.suppress(OSError):
        return time.clock_gettime_ns(clock)
    return None


def _our_cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime
