"""Add up the work between bursts of steps, such as rollouts, and name its function and its costliest line.

The wall clock says which steps have such work. Its function is the outermost one that the other steps do not run.
"""

import functools
from collections import Counter
from collections.abc import Iterable

from profiler.common.library_parts import is_glue, is_library, named_after_function
from profiler.common.stack_names import NameLine
from profiler.common.stacks import COMPREHENSIONS, Location, Stack, innermost_user_frame, is_user_code
from profiler.records.monitor_record import Cycle

# These bound the watcher's memory.
_MAX_PATHS = 512
_MAX_FUNCTIONS = 1024
_CACHED_FRAMES = 2048
# These bound the record's size.
_MAX_STEPS = 16
_MAX_CAPTURED_STEPS = 64
# A function with this share of the work stands for all of it.
_NEARLY_ALL = 0.8
# A sample at the edge of a step may fall into its neighbour. So a function of the usual steps has more of theirs.
_MAX_SHARE_OF_USUAL_STEPS = 0.5
# In a library's function, a line of the user's with less than this share says less than the call of the library.
_MIN_SHARE_OF_CALLBACK = 0.2

Path = tuple[Location, ...]
"""A stack without the frames of torch, of Python's library and of ours. Only the user's frames have lines."""


def path_of(stack: Stack) -> Path:
    """Return the path of a stack. A comprehension keeps its line, and takes the place of the frame around it."""
    path: list[Location] = []
    for frame in stack:
        if frame.function in COMPREHENSIONS and path and path[-1].file == frame.file:
            frame = Location(frame.file, frame.line, path.pop().function)
        if shared := _shared_frame(frame):
            path.append(shared)
    return tuple(path)


@functools.lru_cache(maxsize=_CACHED_FRAMES)
def _shared_frame(frame: Location) -> Location | None:
    """Return one object for equal frames, since thousands of paths are kept. Return None for one that is left out."""
    if is_user_code(frame.file):
        return frame
    return Location(frame.file, None, frame.function) if is_library(frame.file) else None


class CycleLog:
    """The work between the bursts of one rank's steps."""

    def __init__(self, earlier: Cycle | None) -> None:
        """`earlier` is what a watcher before this one has counted."""
        self.cycle = earlier or Cycle()
        self._times_ns = Counter[Path]()
        self._sample_count = 0
        self._usual_samples = 0
        self._usual_samples_in = Counter[Location]()

    def add_work(self, step: int, work_ns: int, passes: int, samples: Iterable[tuple[Path, int]]) -> None:
        """Add the work in one step. Each sample is a path with the time that it stands for."""
        cycle = self.cycle
        cycle.count += 1
        cycle.total_us += work_ns / 1e3
        cycle.passes += passes
        cycle.steps = [*cycle.steps, step][-_MAX_STEPS:]
        for path, weight_ns in samples:
            if path:
                self._times_ns[path] += weight_ns
                self._sample_count += 1
        if len(self._times_ns) > _MAX_PATHS:
            self._times_ns = Counter(dict(self._times_ns.most_common(_MAX_PATHS // 2)))

    def note_captured(self, step: int) -> None:
        """Note that a step with such work lies in or beside a capture."""
        self.cycle.captured_steps = [*self.cycle.captured_steps, step][-_MAX_CAPTURED_STEPS:]

    def add_usual_sample(self, path: Path) -> None:
        """Take a sample of a step that has no such work."""
        if len(self._usual_samples_in) < _MAX_FUNCTIONS:
            self._usual_samples += 1
            self._usual_samples_in.update(set(map(_function_of, path)))

    def name_work(self, name_line: NameLine) -> None:
        """Give the cycle the function and the line that the samples so far show."""
        total_ns = self._times_ns.total()
        if not total_ns:
            return
        function = self._function()
        cycle = self.cycle
        cycle.samples = self._sample_count
        cycle.function = _name_function(function, name_line) if function else None

        own_lines_ns = Counter[Location]()
        calling_lines_ns = Counter[Location]()
        for path, time_ns in self._times_ns.items():
            line = innermost_user_frame(list(path))
            only_calls = any(_function_of(frame) == function for frame in path[path.index(line) + 1 :])
            lines_ns = calling_lines_ns if only_calls else own_lines_ns
            lines_ns[line] += time_ns
        if not calling_lines_ns or max(own_lines_ns.values(), default=0) >= _MIN_SHARE_OF_CALLBACK * total_ns:
            ((line, line_ns),) = own_lines_ns.most_common(1)
            cycle.line_share = line_ns / total_ns
        else:
            ((line, _),) = calling_lines_ns.most_common(1)
            cycle.line_share = None
        cycle.where = name_line(line)
        cycle.location = line

    def _function(self) -> Location | None:
        """Return the function that has nearly all of the work, or None if the loop itself does it."""
        # The functions are counted in the order of their calls, so the outermost come first.
        times_ns = Counter[Location]()
        for path, time_ns in self._times_ns.most_common():
            for function in dict.fromkeys(map(_function_of, path)):
                times_ns[function] += time_ns
        min_ns = _NEARLY_ALL * self._times_ns.total()
        common = [function for function, time_ns in times_ns.items() if time_ns >= min_ns]
        max_usual = _MAX_SHARE_OF_USUAL_STEPS * self._usual_samples
        own = [function for function in common if self._usual_samples_in[function] <= max_usual]
        own = list(filter(_is_telling, own))
        if not own:
            return None
        # Until a usual step has been sampled, any of the outer functions may hold the loop.
        return own[0] if self._usual_samples else own[-1]


def _function_of(frame: Location) -> Location:
    return Location(frame.file, None, frame.function)


def _is_telling(function: Location) -> bool:
    return function.function != "<module>" if is_user_code(function.file) else not is_glue(function)


def _name_function(function: Location, name_line: NameLine) -> str:
    return name_line(function) if is_user_code(function.file) else named_after_function(function).name
