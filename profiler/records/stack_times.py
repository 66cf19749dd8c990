"""The time that samples have found in each stack. A capture, the monitor and `profiler attach` all add it up this way.

analysis/lines.py turns it into the job's costliest lines.
"""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from profiler.common.stacks import Location, Stack, is_user_code
from profiler.common.waits import ThreadState
from profiler.records.capture_notes import NO_STACK, Frame, Stacks

# A stack tree stores at most this many frames.
_MAX_FRAMES = 20_000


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

    def stored(self, other_files: list[str]) -> Stacks:
        """Return the tree as it is stored, with rows that give their file by its number.

        `other_files` are listed too, so that analysis can tell the user's files that share a name apart.
        """
        file_numbers = {file: number for number, file in enumerate(dict.fromkeys(other_files))}
        rows = []
        for caller, location in list(self._numbers):
            file_number = file_numbers.setdefault(location.file, len(file_numbers))
            rows.append(Frame(caller, file_number, location.line or 0, location.function))
        files = list(file_numbers)
        return Stacks(files, [is_user_code(file) for file in files], rows)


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
    """Adds samples up by their stack and their state."""

    def __init__(self) -> None:
        self._totals: dict[_Key, _Total] = {}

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
        key = _Key(tuple(stack), state, waited_for, tuple(waited_for_stack or ()))
        total = self._totals.setdefault(key, _Total())
        total.time_ns += time_ns
        total.kernel_ns += kernel_ns
        total.samples += samples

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
            for key, total in self._totals.items()
        ]
        return StackTimes(tree.stored(other_files), times)
