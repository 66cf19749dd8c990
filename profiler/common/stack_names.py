"""Name a sampled stack by one line: the innermost of the user's own code.

The monitor sees one stack at a time, and names it with `name_stack`. A capture has all of its stacks and the time in
each, so `StackNames` can do better where a library runs the loop, as a trainer does. The user's innermost line is then
the same for nearly everything, and the library's part is named beside it. Both return a `Spot`.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from profiler.common.library_parts import LibraryParts, is_library
from profiler.common.stacks import (
    COMPREHENSIONS,
    OUR_FOLDER,
    FileNames,
    Location,
    Stack,
    innermost_lines_with_user_line,
    innermost_user_frame,
    is_user_code,
    path_in_torch,
)

if TYPE_CHECKING:
    from profiler.records.capture_notes import Stacks

# A spot names this many callers. The monitor's spots have fewer, since its record is bounded in size.
_MAX_CAPTURE_CALLERS = 6
_MAX_MONITOR_CALLERS = 3
_MAX_SHOWN_FRAMES = 40
# The monitor does not know which function has the loop, and takes these to have it.
_OUTERMOST_FUNCTIONS = ("<module>", "main")
# A line with this share of the time stands for all of it, and so tells nothing apart.
_NEARLY_ALL = 0.9
# In these functions a DataLoader starts or ends its workers.
_EPOCH_FUNCTIONS = {"_get_iterator", "_reset", "_shutdown_workers"}

NameLine = Callable[[Location], str]
# The index of a function's file in a capture, and its name.
_Function = tuple[int, str]


@dataclass(frozen=True)
class Spot:
    """The name of a stack."""

    where: str
    """The short text for people, such as `data.py:12 in decode`."""
    function: str
    """The name under which spots are added up, such as `data.py in decode`. A line of the loop stands by itself."""
    callers: tuple[str, ...] = ()
    """The nearest callers, outermost first."""
    location: Location | None = None
    """The line that `where` names, with its full path."""


def name_stack(stack: Stack, files: FileNames) -> Spot:
    """Name one stack, which must not be empty, without knowing the job's other stacks."""
    location = innermost_user_frame(stack)
    if not is_user_code(location.file) and any(is_library(frame.file) for frame in stack):
        part = LibraryParts([(stack, 1)], is_user_code).part_of(stack)
        assert part
        return Spot(part.name, part.name, location=part.location)
    callers = _user_frames(stack)[:-1]
    return _make_spot(files, location, callers[-_MAX_MONITOR_CALLERS:], location.function in _OUTERMOST_FUNCTIONS)


def name_frames(stack: Stack, files: FileNames) -> list[str]:
    """Return the innermost lines of a stack as they are shown: without our own frames, and with the user's line."""
    location = innermost_user_frame(stack)
    shown = [frame for frame in stack if not frame.file.startswith(OUR_FOLDER) or frame is location]
    return innermost_lines_with_user_line(
        [files.name_line(frame) for frame in shown], files.name_line(location), _MAX_SHOWN_FRAMES
    )


def name_line_with_caller(stack: Stack, name_line: NameLine) -> str | None:
    """Name the user's innermost line with its caller, since a helper that sleeps or reads says little by itself.

    Return None if the stack has none of the user's code.
    """
    frames = _user_frames(stack)
    if not frames:
        return None
    if len(frames) == 1 or frames[-2].function == "<module>":
        return name_line(frames[-1])
    return f"{name_line(frames[-1])}, from {name_line(frames[-2])}"


class StackNames:
    """Names the stacks of one capture.

    A frame is an index into `stacks.frames`, and a stack is the index of its innermost frame. A path is the list of a
    stack's frames, outermost first, and a depth is an index into a path.
    """

    def __init__(self, stacks: "Stacks", loop_stack: int, weights: Mapping[int, float]) -> None:
        """`weights` is the stepping thread's time in each stack. Raises ValueError if the stacks are damaged."""
        _require_valid_indexes(stacks)
        self._stacks = stacks
        self._frames = stacks.frames
        self.files = FileNames(itertools.compress(stacks.files, stacks.is_user_file))

        own_times = {stack: round(weight) for stack, weight in weights.items() if self._exists(stack)}
        self._own_times = own_times
        self._time_through = Counter[int](own_times)
        for frame in reversed(range(len(self._frames))):
            self._time_through[self._frames[frame].caller] += self._time_through[frame]

        loop_path = self._path(loop_stack)
        self._loop_functions = set(map(self._function, loop_path))
        self._call_of_library_loop = self._find_call_of_library_loop(loop_path, sum(own_times.values()))
        self.spot = functools.cache(self._spot)

    def time_through(self, frame: int) -> int:
        """Return the stepping thread's time in that frame and in those that it calls."""
        return self._time_through[frame]

    def runs_torch(self, stack: int) -> bool:
        """Return whether the stack is inside a module or autograd."""
        return any(path_in_torch(self._file(frame)).startswith(("nn/", "autograd/")) for frame in self._path(stack))

    def is_in_our_step(self, stack: int) -> bool:
        """Return whether the stack is inside `Profiler.step`."""
        return any(
            self._frames[frame].function == "step" and self._file(frame).endswith("/profiler/capture/profiler.py")
            for frame in self._path(stack)
        )

    def starts_or_ends_workers(self, stack: int) -> bool:
        """Return whether a DataLoader is starting or ending its workers in the stack."""
        return any(
            self._frames[frame].function in _EPOCH_FUNCTIONS and self._file(frame).endswith("/utils/data/dataloader.py")
            for frame in self._path(stack)
        )

    def _find_call_of_library_loop(self, loop_path: list[int], total_time: int) -> int | None:
        """Return the user's frame, such as `trainer.fit()`, through which nearly all of the time passes."""
        frame = next(filter(self._is_user_frame, reversed(loop_path)), None)
        if frame is not None and self._time_through[frame] >= _NEARLY_ALL * total_time:
            return frame
        return None

    def _spot(self, stack: int) -> Spot | None:
        path = self._path(stack)
        if not path:
            return None
        user_depths = [depth for depth, frame in enumerate(path) if self._is_user_frame(frame)]
        if not user_depths or path[user_depths[-1]] == self._call_of_library_loop:
            part = self._library_parts.part_of(self._stacks.stack(stack))
        else:
            part = None
        if not user_depths:
            assert part
            return Spot(part.name, part.name, location=part.location)

        # A comprehension keeps its line, and takes the name of the function around it.
        depth = user_depths[-1]
        line_frame = path[depth]
        while depth and self._is_comprehension(path[depth]):
            depth -= 1
        function_frame = path[depth]
        location = Location(
            self._file(line_frame), self._frames[line_frame].line, self._frames[function_frame].function
        )
        callers = [frame for frame in path[:depth] if self._is_user_frame(frame) and not self._is_comprehension(frame)]
        is_loop = self._function(function_frame) in self._loop_functions
        spot = _make_spot(self.files, location, map(self._location, callers[-_MAX_CAPTURE_CALLERS:]), is_loop)
        if part is None:
            return spot
        where = f"{spot.where} ({part.name})"
        return Spot(where, where, spot.callers, location)

    @functools.cached_property
    def _library_parts(self) -> LibraryParts:
        timed_stacks = [(self._stacks.stack(stack), time) for stack, time in self._own_times.items()]
        return LibraryParts(timed_stacks, self._stacks.user_files().__contains__)

    def _exists(self, stack: int) -> bool:
        return 0 <= stack < len(self._frames)

    def _path(self, stack: int) -> list[int]:
        path = []
        while self._exists(stack):
            path.append(stack)
            stack = self._frames[stack].caller
        return path[::-1]

    def _is_user_frame(self, frame: int) -> bool:
        return self._stacks.is_user_file[self._frames[frame].file]

    def _is_comprehension(self, frame: int) -> bool:
        return self._frames[frame].function in COMPREHENSIONS

    def _file(self, frame: int) -> str:
        return self._stacks.files[self._frames[frame].file]

    def _function(self, frame: int) -> _Function:
        return self._frames[frame].file, self._frames[frame].function

    def _location(self, frame: int) -> Location:
        return Location(self._file(frame), self._frames[frame].line, self._frames[frame].function)


def _make_spot(files: FileNames, location: Location, callers: Iterable[Location], is_loop: bool) -> Spot:
    where = files.name_line(location)
    # The lines of the function that has the loop have nothing in common, so they are not added up.
    function = where if is_loop else files.name_line(Location(location.file, None, location.function))
    return Spot(where, function, tuple(map(files.name_line, callers)), location)


def _user_frames(stack: Stack) -> Stack:
    return [frame for frame in stack if is_user_code(frame.file)]


def _require_valid_indexes(stacks: "Stacks") -> None:
    # The watcher imports this module too, and has no use for the records of a capture.
    from profiler.records.capture_notes import NO_STACK

    frames_are_valid = all(
        NO_STACK <= frame.caller < index and 0 <= frame.file < len(stacks.files)
        for index, frame in enumerate(stacks.frames)
    )
    if len(stacks.files) != len(stacks.is_user_file) or not frames_are_valid:
        raise ValueError("a frame refers to one that is not there")
