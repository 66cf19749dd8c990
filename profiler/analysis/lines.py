"""The job's costliest lines, from the time in each stack. A capture, a run and `profiler attach` all have them.

The classes here are part of the JSON, and are stored like those of summary.py.
"""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple, cast

from msgspec import Struct

from profiler.common.library_parts import LibraryParts, Part, is_glue, is_library, named_after_function, torch_call_name
from profiler.common.stacks import COMPREHENSIONS, FileNames, Location, Stack
from profiler.common.waits import ThreadState, WaitKind
from profiler.records.stack_times import StackTime, StackTimes

FEW_SAMPLES = 100
"""With fewer samples, a share can be off by more than ten points."""

_MAX_LINES = 20
_MAX_PARTS = 6
_MAX_FUNCTIONS = 6
_MIN_PART_SHARE = 0.02
_MIN_FUNCTION_SHARE = 0.03
_ALL = 0.995
"""A function with this share has the loop, and tells nothing apart."""
_NEARLY_ALL = 0.9
_PASSED_ON = 0.99
_MIN_PHASE_SHARE = 0.1
_MIN_SHARE_OF_ALL_PHASES = 0.8
"""A library's loop has phases if it calls functions that each have the smaller share, and together have this one."""
_MIN_HOLDER_SHARE = 0.3
"""Of a line's wait. Whatever was seen to hold up less of it is not named."""
_SHARE_DIGITS = 4


class HeldUpBy(Struct):
    """The thread or the process of the job that a line mostly waits for, and where that one spends the time."""

    name: str
    where: str | None
    location: Location | None


class LibraryPart(Struct):
    """What a library does for one of the user's lines, such as `trainer.fit()`."""

    name: str
    """For people, such as `stable_baselines3: collect_rollouts` or `lightning: the backward pass`."""
    location: Location
    """The library's function. It has no line."""
    share: float
    """Of all the time, and not of the line's."""


class Line(Struct, kw_only=True):
    """The time of one of the user's lines, with what it calls in libraries but without the user's other lines."""

    where: str
    location: Location | None
    share: float
    python: float = 0.0
    """This and the next three add up to `share`."""
    operators: float = 0.0
    """Native code that runs without the GIL, as torch's operators do."""
    waiting: float = 0.0
    kernel: float = 0.0
    """The operating system's work, such as page faults and system calls."""
    samples: int = 0
    """The stack samples that show it. It is 0 where the trace has none."""
    waits_for: WaitKind | None = None
    held_up_by: HeldUpBy | None = None
    parts: list[LibraryPart] = []


class FunctionShare(Struct):
    """A function that the job's loop calls, with all that it calls in turn."""

    name: str
    location: Location
    """It has no line."""
    share: float
    called_by: str | None = None
    """The `name` of the listed function that calls it, if the loop itself does not."""


class Lines(Struct, kw_only=True):
    """Where the time of some stack samples goes. A capture and a run have these fields too."""

    lines: list[Line] = []
    """The costliest lines, largest first."""
    functions: list[FunctionShare] = []
    samples: int = 0
    """How many samples the shares rest on."""


class _TimedStack(NamedTuple):
    stack: Stack
    time: StackTime


def lines_of(stack_times: StackTimes) -> Lines:
    """Return the costliest lines, with their shares of all the time. Raises IndexError if the stacks are damaged."""
    if not any(time.time_ns > 0 for time in stack_times.times):
        return Lines()
    return _LineFinder(stack_times).find()


def margin_of_error(share: float, samples: int) -> float:
    """Return by how much a share of that many samples can be off, in 19 cases of 20."""
    return float(2 * (share * (1 - share) / max(samples, 1)) ** 0.5)


class _LineFinder:
    def __init__(self, stack_times: StackTimes) -> None:
        self._stacks = stack_times.stacks
        self._user_files = self._stacks.user_files()
        self._files = FileNames(self._user_files)
        self._total_ns = sum(time.time_ns for time in stack_times.times)
        self._samples = sum(time.samples for time in stack_times.times)
        timed_stacks = [_TimedStack(self._stacks.stack(time.stack), time) for time in stack_times.times]
        self._timed_stacks = [timed for timed in timed_stacks if timed.stack]
        self._parts = LibraryParts(
            [(stack, time.time_ns) for stack, time in self._timed_stacks], self._user_files.__contains__
        )

    def find(self) -> Lines:
        by_place: defaultdict[tuple[str, Location], list[_TimedStack]] = defaultdict(list)
        for timed in self._timed_stacks:
            by_place[self._place_of(timed.stack)].append(timed)
        costliest = sorted(by_place.items(), key=lambda item: -sum(time.time_ns for _, time in item[1]))
        lines = [self._line(where, location, stacks) for (where, location), stacks in costliest[:_MAX_LINES]]
        return Lines(lines=lines, functions=self._library_phases() + self._functions(), samples=self._samples)

    def _share(self, time_ns: float) -> float:
        return round(time_ns / self._total_ns, _SHARE_DIGITS)

    def _user_frames(self, stack: Stack) -> Stack:
        return [frame for frame in stack if frame.file in self._user_files]

    def _place_of(self, stack: Stack) -> tuple[str, Location]:
        """Return the user's innermost line. A stack that has none is named by its library's part."""
        frames = self._user_frames(stack)
        if not frames:
            return cast(Part, self._parts.part_of(stack))
        # A comprehension keeps its line, and takes the name of the function around it.
        functions = [frame.function for frame in frames if frame.function not in COMPREHENSIONS]
        innermost = frames[-1]
        location = Location(innermost.file, innermost.line or None, functions[-1] if functions else innermost.function)
        return self._files.name_line(location), location

    def _line(self, where: str, location: Location, stacks: list[_TimedStack]) -> Line:
        times = [time for _, time in stacks]
        ns_by_state = Counter[ThreadState]()
        for time in times:
            ns_by_state[time.state] += time.time_ns - time.kernel_ns
        python_ns = ns_by_state.pop("python", 0)
        operators_ns = ns_by_state.pop("operators", 0)
        waiting_ns = ns_by_state.total()
        return Line(
            where=where,
            location=location,
            share=self._share(sum(time.time_ns for time in times)),
            python=self._share(python_ns),
            operators=self._share(operators_ns),
            waiting=self._share(waiting_ns),
            kernel=self._share(sum(time.kernel_ns for time in times)),
            samples=sum(time.samples for time in times),
            waits_for=cast(WaitKind, ns_by_state.most_common(1)[0][0]) if waiting_ns else None,
            held_up_by=self._holder(times, waiting_ns),
            parts=self._parts_of(stacks) if location.file in self._user_files else [],
        )

    def _holder(self, times: list[StackTime], waiting_ns: int) -> HeldUpBy | None:
        ns_by_name = Counter[str]()
        for time in times:
            if time.waited_for:
                ns_by_name[time.waited_for] += time.time_ns
        if not ns_by_name or ns_by_name.total() < _MIN_HOLDER_SHARE * waiting_ns:
            return None
        name, _ = ns_by_name.most_common(1)[0]
        ns_by_place = Counter[tuple[str, Location]]()
        for time in times:
            stack = self._stacks.stack(time.waited_for_stack)
            if time.waited_for == name and stack:
                ns_by_place[self._place_of(stack)] += time.time_ns
        if not ns_by_place:
            return HeldUpBy(name, None, None)
        (where, location), _ = ns_by_place.most_common(1)[0]
        return HeldUpBy(name, where, location)

    def _parts_of(self, stacks: list[_TimedStack]) -> list[LibraryPart]:
        ns_by_name = Counter[str]()
        locations: dict[str, Location] = {}
        for stack, time in stacks:
            if part := self._parts.part_of(stack):
                ns_by_name[part.name] += time.time_ns
                locations.setdefault(part.name, part.location)
        costliest = ns_by_name.most_common(_MAX_PARTS)
        parts = [LibraryPart(name, locations[name], self._share(time_ns)) for name, time_ns in costliest]
        return [part for part in parts if part.share >= _MIN_PART_SHARE]

    def _functions(self) -> list[FunctionShare]:
        """Return the user's costliest functions, each followed by those that it calls."""
        ns_by_function = Counter[Location]()
        ns_by_caller: defaultdict[Location, Counter[Location]] = defaultdict(Counter)
        for stack, time in self._timed_stacks:
            frames = [frame for frame in self._user_frames(stack) if not frame.function.startswith("<")]
            path = list(dict.fromkeys(Location(frame.file, None, frame.function) for frame in frames))
            ns_by_function.update(dict.fromkeys(path, time.time_ns))
            for caller, function in pairwise(path):
                ns_by_caller[function][caller] += time.time_ns
        shares = {function: self._share(time_ns) for function, time_ns in ns_by_function.most_common()}
        listed = [function for function, share in shares.items() if _MIN_FUNCTION_SHARE <= share < _ALL]
        # A chain of functions that each pass nearly all of the time on, as a framework's do, is told by its last.
        passing_on = {
            caller
            for function in listed
            for caller, time_ns in ns_by_caller[function].items()
            if shares[caller] >= _NEARLY_ALL and time_ns >= _PASSED_ON * ns_by_function[caller]
        }
        listed = [function for function in listed if function not in passing_on][:_MAX_FUNCTIONS]

        called_by: dict[Location, Location | None] = dict.fromkeys(listed)
        for index, function in enumerate(listed):
            for caller, time_ns in ns_by_caller[function].items():
                # A function that several others call is listed by itself.
                if caller in listed[:index] and time_ns >= _ALL * ns_by_function[function]:
                    called_by[function] = caller

        def called_from(caller: Location | None) -> list[FunctionShare]:
            caller_name = self._files.name_line(caller) if caller else None
            functions = []
            for function in listed:
                if called_by[function] == caller:
                    functions.append(
                        FunctionShare(self._files.name_line(function), function, shares[function], caller_name)
                    )
                    functions += called_from(function)
            return functions

        return called_from(None)

    def _library_phases(self) -> list[FunctionShare]:
        """Return the functions between which a library's loop alternates, such as collecting rollouts and training."""
        paths = [(self._library_path(stack), time.time_ns) for stack, time in self._timed_stacks]
        depth = 0
        while True:
            ns_by_function = Counter[Location]()
            for path, time_ns in paths:
                if depth < len(path):
                    ns_by_function[path[depth]] += time_ns
            shares = {function: self._share(time_ns) for function, time_ns in ns_by_function.most_common()}
            phases = {function: share for function, share in shares.items() if share >= _MIN_PHASE_SHARE}
            if sum(phases.values()) < _MIN_SHARE_OF_ALL_PHASES:
                return []
            if len(phases) > 1:
                break
            paths = [(path, time_ns) for path, time_ns in paths if depth < len(path) and path[depth] in phases]
            depth += 1
        if depth == 0 or any(is_glue(phase) or phase.function.startswith("_") for phase in phases):
            return []
        return [FunctionShare(*named_after_function(function), share) for function, share in phases.items()]

    def _library_path(self, stack: Stack) -> Stack:
        """Return the functions of libraries in a stack, up to the first call of torch."""
        path = []
        for frame in stack:
            if torch_call_name(frame):
                break
            if frame.file not in self._user_files and is_library(frame.file):
                path.append(Location(frame.file, None, frame.function))
        return path
