"""The time that samples have found in each stack. A capture, the monitor and `profiler attach` all add it up this way.

analysis/lines.py turns it into the job's costliest lines.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from profiler.common.library_parts import IsUserFile, telling_frames
from profiler.common.stacks import Location, Stack, is_importing, is_profilers_work, is_user_code
from profiler.common.waits import RUNNING_STATES, ThreadState, waits_for_clients
from profiler.records.capture_notes import NO_STACK, Frame, Samples, Stacks

# A stack tree stores at most this many frames.
_MAX_FRAMES = 20_000
# A thread that waits for one of these, and for nobody that we know, has nothing to do.
_IDLE_STATES: tuple[ThreadState, ...] = ("queue", "socket", "thread")
_LOADER_WORKER = "a DataLoader's worker"


class StackTime(Struct, array_like=True, gc=False):
    """The samples that have one stack and one state. Stacks are given by their numbers in `StackTimes.stacks`."""

    stack: int
    state: ThreadState
    time_ns: int
    kernel_ns: int
    """The part of `time_ns` in the operating system's kernel."""
    samples: int
    waited_for: str | None = None
    """The thread or the process that a wait was for, where that is known."""
    waited_for_stack: int = NO_STACK


class StackTimes(Struct):
    stacks: Stacks = field(default_factory=Stacks)
    times: list[StackTime] = []

    def share_of(self, state: ThreadState) -> float:
        total_ns = sum(time.time_ns for time in self.times)
        return sum(time.time_ns for time in self.times if time.state == state) / (total_ns or 1)


class StackTree:
    """Numbers stacks, and stores the frames that they share once. A stack's number is that of its innermost frame."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, Location], int] = {}
        """The number of each frame, by the number of its caller and its own location."""

    def add(self, stack: Stack) -> int:
        """Return the stack's number. Once the tree is full, return NO_STACK for a stack that it does not have."""
        numbers = self._numbers
        caller = NO_STACK
        for location in stack:
            number = numbers.get((caller, location))
            if number is None:
                number = len(numbers)
                if number >= _MAX_FRAMES:
                    return NO_STACK
                numbers[caller, location] = number
            caller = number
        return caller

    def stored(self, other_files: list[str], is_user_file: IsUserFile = is_user_code) -> Stacks:
        """Return the tree as it is stored, with rows that give their file by its number.

        `other_files` are listed too, so that analysis can tell the user's files that share a name apart.
        """
        file_numbers = {file: number for number, file in enumerate(dict.fromkeys(other_files))}
        rows = []
        for caller, location in list(self._numbers):
            file_number = file_numbers.setdefault(location.file, len(file_numbers))
            rows.append(Frame(caller, file_number, location.line or 0, location.function))
        files = list(file_numbers)
        return Stacks(files, list(map(is_user_file, files)), rows)


_Holder = tuple[str | None, int]
"""The name and the stack of what a thread waits for."""
_NO_HOLDER: _Holder = (None, NO_STACK)


class _Key(NamedTuple):
    stack: tuple[Location, ...]
    state: ThreadState
    waited_for: str | None
    waited_for_stack: tuple[Location, ...]


@dataclass(slots=True)
class _Total:
    time_ns: int = 0
    kernel_ns: int = 0
    samples: int = 0


class StackTally:
    """Adds samples up by their state and by those of their frames that lines are named by."""

    def __init__(self) -> None:
        self.totals: dict[_Key, _Total] = {}
        self.is_user_by_file: dict[str, bool] = {}
        """What stored stacks say of their files. They may come from another host, with other packages."""

    def __len__(self) -> int:
        return len(self.totals)

    def add(
        self,
        stack: Stack,
        state: ThreadState,
        time_ns: int,
        kernel_ns: int = 0,
        samples: int = 1,
        waited_for: str | None = None,
        waited_for_stack: Stack | None = None,
    ) -> None:
        frames = telling_frames(stack, self._is_user_file)
        holder_frames = telling_frames(waited_for_stack or [], self._is_user_file)
        self._add(_Key(tuple(frames), state, waited_for, tuple(holder_frames)), _Total(time_ns, kernel_ns, samples))

    def add_samples(self, samples: Samples, chosen: Iterable[int], has_trained: bool) -> None:
        """Add the samples with these indexes, without imports and the profiler's own work.

        Of a job that trains, only the threads that step count. Of a server, all threads count while they are not idle.
        """
        self._learn_files(samples.stacks)
        stack_of = functools.cache(samples.stacks.stack)
        holders = {wait.sample: (wait.name, wait.stack) for wait in samples.waited_for}
        holders |= {wait.sample: (_LOADER_WORKER, wait.stack) for wait in samples.loader_waits}
        stepping_threads = set(samples.thread)

        def is_idle(index: int) -> bool:
            stack = stack_of(samples.stack[index])
            state = samples.state[index]
            if state in RUNNING_STATES or index in holders:
                return not stack
            if not any(self._is_user_file(frame.file) for frame in stack):
                return True
            return state in _IDLE_STATES and (len(stepping_threads) > 1 or waits_for_clients(stack))

        def add(index: int, stack: int, state: ThreadState, kernel_share: float, holder: _Holder) -> None:
            frames = stack_of(stack)
            if frames and not is_importing(frames) and not is_profilers_work(frames):
                time_ns = samples.weight_ns[index]
                name, holder_stack = holder
                self.add(frames, state, time_ns, int(kernel_share * time_ns), 1, name, stack_of(holder_stack))

        indexes = set(chosen)
        idle_indexes = set() if has_trained else set(filter(is_idle, indexes))
        for index in sorted(indexes - idle_indexes):
            holder = holders.get(index, _NO_HOLDER)
            add(index, samples.stack[index], samples.state[index], samples.kernel_share[index], holder)

        is_server = not has_trained and (len(stepping_threads) > 1 or bool(idle_indexes))
        for other in samples.other_threads:
            if other.thread in stepping_threads:
                counts = other.state not in _IDLE_STATES
            else:
                counts = is_server and other.state in RUNNING_STATES
            if counts and other.sample in indexes:
                add(other.sample, other.stack, other.state, other.kernel_share, _NO_HOLDER)

    def add_stored(self, stored: StackTimes) -> None:
        self._learn_files(stored.stacks)
        stack_of = stored.stacks.stack
        for time in stored.times:
            stack = stack_of(time.stack)
            holder_stack = stack_of(time.waited_for_stack)
            self.add(stack, time.state, time.time_ns, time.kernel_ns, time.samples, time.waited_for, holder_stack)

    def add_tally(self, other: "StackTally", only_at_known_lines: bool = False) -> None:
        self.is_user_by_file |= other.is_user_by_file
        known_lines = {self._line_of(key.stack) for key in self.totals}
        for key, total in other.totals.items():
            if not only_at_known_lines or self._line_of(key.stack) in known_lines:
                self._add(key, total)

    def shrink(self, max_stacks: int) -> None:
        """Keep the costliest stacks whole.

        Of the next as many keep the user's frames, of as many again only the line, and of the rest the time.
        """
        by_cost = sorted(self.totals.items(), key=lambda item: -item[1].time_ns)
        self.totals = dict(by_cost[:max_stacks])
        for key, total in by_cost[max_stacks:]:
            line = self._line_of(key.stack)
            user_frames = tuple(frame for frame in key.stack if self._is_user_file(frame.file))
            short_key = _Key(user_frames or line, key.state, None, ())
            if short_key not in self.totals and len(self.totals) >= 2 * max_stacks:
                short_key = _Key(line, key.state, None, ())
            if short_key not in self.totals and len(self.totals) >= 3 * max_stacks:
                short_key = _Key((), key.state, None, ())
            self._add(short_key, total)

    def stored(self, other_files: list[str]) -> StackTimes:
        """Return the totals. `other_files` are the user's files that share their name with another."""
        tree = StackTree()
        times = [
            StackTime(
                stack=tree.add(list(key.stack)),
                state=key.state,
                time_ns=total.time_ns,
                kernel_ns=total.kernel_ns,
                samples=total.samples,
                waited_for=key.waited_for,
                waited_for_stack=tree.add(list(key.waited_for_stack)),
            )
            for key, total in self.totals.items()
        ]
        return StackTimes(tree.stored(other_files, self._is_user_file), times)

    def _add(self, key: _Key, added: _Total) -> None:
        total = self.totals.setdefault(key, _Total())
        total.time_ns += added.time_ns
        total.kernel_ns += added.kernel_ns
        total.samples += added.samples

    def _learn_files(self, stacks: Stacks) -> None:
        self.is_user_by_file.update(zip(stacks.files, stacks.is_user_file, strict=False))

    def _is_user_file(self, file: str) -> bool:
        is_user_file = self.is_user_by_file.get(file)
        return is_user_code(file) if is_user_file is None else is_user_file

    def _line_of(self, stack: tuple[Location, ...]) -> tuple[Location, ...]:
        """Return a stack of the user's innermost frame alone, or else of the innermost of all."""
        for frame in reversed(stack):
            if self._is_user_file(frame.file):
                return (frame,)
        return stack[-1:]
