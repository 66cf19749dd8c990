"""Join a process's recording with the looks at it: the time of its threads in each stack, and what they did there."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from profiler.attach.sampling import SampledProcess, Seen
from profiler.attach.thread_states import MAIN_THREAD, sum_ticks
from profiler.common.py_spy import RecordedStack
from profiler.common.stacks import COMPREHENSIONS, Location, Stack, innermost_user_frame, is_user_code, path_in_torch
from profiler.common.waits import RUNNING_STATES, ThreadState, wait_in_frames

# The looks that tell what a recorded stack does are those that agree with it in the first of these that any does.
_LIKENESSES: tuple[Callable[[Sequence[Location]], Hashable], ...] = (
    lambda stack: _place(stack),
    lambda stack: (line_of(list(stack)), wait_in_frames(list(stack))),
)
# The kernel counts CPU time in ticks. One or two of them say little, so they are never taken as the whole.
_MIN_TICKS = 3
# Code that holds the GIL seldom enters the kernel. Less than this share is likelier to be that of lines close by.
_MIN_KERNEL_SHARE_OF_PYTHON = 0.5
# Two counts of the same thing differ by less than this many standard errors, 19 times in 20.
_STANDARD_ERRORS = 2
# A job that is being profiled has threads of ours, which run in this file just below those of `threading`.
_OUR_GUARD = "/profiler/capture/guard.py"
_FRAMES_OF_THREAD_START = 4
# The threads of a pool differ only in their numbers.
_NUMBER_IN_NAME = re.compile(r"[-_ ]?\d+")
_FUNCTION_IN_NAME = re.compile(r"Thread-\d+ \((.+)\)")


class Time(NamedTuple):
    stack: Stack
    state: ThreadState
    seconds: float
    kernel_seconds: float
    samples: float


@dataclass(eq=False)
class Threads:
    """The main thread of a process, or others of its threads that share a name."""

    process: SampledProcess
    name: str
    count: int
    times: list[Time]

    @property
    def is_main(self) -> bool:
        return self.name == MAIN_THREAD

    @cached_property
    def seconds(self) -> float:
        return sum(time.seconds for time in self.times)

    @cached_property
    def samples(self) -> float:
        return sum(time.samples for time in self.times)

    @cached_property
    def running_seconds(self) -> float:
        return sum(time.seconds for time in self.times if time.state in RUNNING_STATES)

    @cached_property
    def has_user_code(self) -> bool:
        return any(has_user_code(time.stack) for time in self.times)

    def share_of(self, state: ThreadState) -> float:
        return sum(time.seconds for time in self.times if time.state == state) / self.seconds


def has_user_code(stack: Stack) -> bool:
    return any(is_user_code(frame.file) for frame in stack)


def line_of(stack: Stack) -> Location:
    """Return the user's innermost line. A comprehension takes the name of the function around it."""
    line = innermost_user_frame(stack)
    functions = [frame.function for frame in stack if frame.file == line.file and frame.function not in COMPREHENSIONS]
    if line.function in COMPREHENSIONS and functions:
        return Location(line.file, line.line, functions[-1])
    return line


def seconds_by_line(times: Iterable[Time]) -> dict[Location, float]:
    seconds: defaultdict[Location, float] = defaultdict(float)
    for time in times:
        seconds[line_of(time.stack)] += time.seconds
    return dict(seconds)


def costliest_stack(times: Sequence[Time], line: Location | None = None) -> Stack:
    """Return the costliest stack at a line, which by default is the costliest line."""
    if line is None:
        seconds = seconds_by_line(times)
        line = max(seconds, key=seconds.__getitem__)
    at_line = [time for time in times if line_of(time.stack) == line]
    return max(at_line, key=lambda time: time.seconds).stack


def threads_of(process: SampledProcess) -> list[Threads]:
    """Return the threads of a process, the main one first. The others lack the time in which they had no work."""
    # A process that has no recording has only its looks for samples.
    recorded = process.recorded or [
        RecordedStack(seen.thread, None, list(seen.stack), count) for seen, count in process.seen.items()
    ]
    samples_by_thread = Counter[int]()
    for entry in recorded:
        samples_by_thread[entry.thread] += entry.samples
    if not samples_by_thread or not process.seen:
        return []
    seconds_per_sample = process.seconds / max(samples_by_thread.values())

    states = _States(process)
    times_by_name = defaultdict(list)
    ids_by_name = defaultdict(set)
    for entry in _with_whole_stacks(recorded):
        name = _shared_name(process.thread_names.get(entry.thread) or entry.thread_name or "")
        if any(frame.file.endswith(_OUR_GUARD) for frame in entry.stack[:_FRAMES_OF_THREAD_START]):
            continue
        ids_by_name[name].add(entry.thread)
        stack = without_parents_frames(entry.stack)
        for state, share, kernel_share in states.split(entry.stack):
            if name == MAIN_THREAD or state in RUNNING_STATES or has_user_code(stack):
                seconds = entry.samples * share * seconds_per_sample
                times_by_name[name].append(Time(stack, state, seconds, seconds * kernel_share, entry.samples * share))
    threads = [Threads(process, name, len(ids_by_name[name]), times) for name, times in times_by_name.items()]
    return sorted(threads, key=lambda threads: (not threads.is_main, -threads.running_seconds))


def without_parents_frames(stack: Stack) -> Stack:
    """A forked child still has the frames in which its parent started it. Its time is not that line's."""
    for depth in reversed(range(len(stack))):
        if stack[depth].function == "_bootstrap" and stack[depth].file.endswith("/multiprocessing/process.py"):
            return stack[depth:]
    return stack


class _States:
    """Says what the stacks of one process do, from the looks at it and from the recording of who holds the GIL."""

    def __init__(self, process: SampledProcess) -> None:
        self._process = process
        self._alike: defaultdict[Hashable, list[Seen]] = defaultdict(list)
        for seen in process.seen:
            for likeness in _LIKENESSES:
                self._alike[likeness(seen.stack)].append(seen)
        self._samples = _samples_by_place(process.recorded)
        self._samples_with_gil = _samples_by_place(process.recorded_with_gil)

    def split(self, stack: Stack) -> list[tuple[ThreadState, float, float]]:
        """Return the states of a stack, each with its share, and with the share of that in the kernel."""
        alike = next(filter(None, (self._alike.get(likeness(stack)) for likeness in _LIKENESSES)), [])
        counts = self._counts(alike)
        in_python = counts.pop("python", 0)
        python_share = self._python_share(stack, in_python, counts.total())
        if not counts:
            counts[wait_in_frames(stack) or "operators"] = 1
        shares = {state: (1 - python_share) * count / counts.total() for state, count in counts.items()}
        shares["python"] = python_share

        kernel_share = self._kernel_share(alike)
        kernel_shares: dict[ThreadState, float] = {"operators": kernel_share}
        if kernel_share >= _MIN_KERNEL_SHARE_OF_PYTHON:
            kernel_shares["python"] = kernel_share
        return [(state, share, kernel_shares.get(state, 0.0)) for state, share in shares.items() if share]

    def _counts(self, alike: list[Seen]) -> Counter[ThreadState]:
        counts = Counter[ThreadState]()
        for seen in alike:
            counts[seen.state] += self._process.seen[seen]
        # A short wait is often over before /proc is read, and is then taken for the same as the longer ones.
        known_waits = [state for state, _ in counts.most_common() if state not in (*RUNNING_STATES, "other")]
        if known_waits:
            counts[known_waits[0]] += counts.pop("other", 0)
        # One such look alone is likelier to be of a thread that was on its way from another line's wait.
        elif counts["other"] == 1 < counts.total():
            del counts["other"]
        # A thread whose sleep has ended, and that has yet to get a core, is listed as running.
        if counts["sleep"] > counts["operators"] / 2:
            counts["sleep"] += counts.pop("operators", 0)
        return counts

    def _python_share(self, stack: Stack, looks_in_python: int, other_looks: int) -> float:
        if self._samples and self._samples_with_gil:
            samples = self._samples[_place(stack)]
            with_gil = self._samples_with_gil[_place(stack)]
            # The two recordings sample at different moments, so their counts differ even where all is Python.
            if with_gil and samples - with_gil <= _STANDARD_ERRORS * math.sqrt(samples + with_gil):
                is_contradicted = other_looks > looks_in_python
                return min(with_gil / samples, 1) if is_contradicted else 1.0
            return with_gil / samples
        if looks_in_python or other_looks:
            return looks_in_python / (looks_in_python + other_looks)
        # No look has met it, so it is rare, and its frames must tell.
        return 0.0 if wait_in_frames(stack) or path_in_torch(stack[-1].file) else 1.0

    def _kernel_share(self, alike: list[Seen]) -> float:
        """The time before a look, or after it, may have been another line's. What both show is this one's."""
        running = [seen for seen in alike if seen.state in RUNNING_STATES]
        before = sum_ticks([self._process.ticks_before[seen] for seen in running])
        after = sum_ticks([self._process.ticks_after[seen] for seen in running])
        return min(ticks.kernel / max(ticks.total, _MIN_TICKS) for ticks in (before, after))


def _place(stack: Sequence[Location]) -> Hashable:
    """Return the user's innermost line, with the innermost frame of all."""
    return innermost_user_frame(list(stack)), stack[-1]


def _samples_by_place(recorded: list[RecordedStack]) -> Counter[Hashable]:
    samples = Counter[Hashable]()
    for entry in _with_whole_stacks(recorded):
        samples[_place(entry.stack)] += entry.samples
    return samples


def _with_whole_stacks(recorded: list[RecordedStack]) -> list[RecordedStack]:
    """Restore the callers of stacks that lack them, as happens when a generator yields while it is being read."""
    by_samples = sorted(recorded, key=lambda entry: -entry.samples)
    callers: dict[tuple[int, str, str], Stack] = {}
    for entry in by_samples:
        for depth, frame in enumerate(entry.stack[1:], 1):
            if (key := (entry.thread, frame.file, frame.function)) not in callers:
                callers[key] = entry.stack[:depth]
    whole = []
    for entry in by_samples:
        outermost = entry.stack[0]
        lost = callers.get((entry.thread, outermost.file, outermost.function), [])
        # A function that calls itself can be the outermost one too.
        if lost and (lost[0].file, lost[0].function) != (outermost.file, outermost.function):
            entry = entry._replace(stack=lost + entry.stack)
        whole.append(entry)
    return whole


def _shared_name(name: str) -> str:
    """Return `produce` for `Thread-3 (produce)`, and `ThreadPoolExecutor` for `ThreadPoolExecutor-0_1`."""
    if match := _FUNCTION_IN_NAME.fullmatch(name):
        return match[1]
    return _NUMBER_IN_NAME.sub("", name) or "Thread"
