"""Name a sampled stack by one line: the innermost of the user's own code.

Where a library runs the loop, as a trainer does, that line is the same for nearly everything. Such a stack is named by
the function that the library's loop calls, such as the one that saves a checkpoint.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from profiler.common.stacks import OUR_FOLDER, FileNames, Location, path_in_torch, waits_for_requests
from profiler.records.capture_notes import NO_STACK, Stacks

_NEARLY_ALL = 0.9
_MAX_CALLERS = 6
_COMPREHENSIONS = {"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"}
_EPOCH_FUNCTIONS = {"_get_iterator", "_reset", "_shutdown_workers"}
_is_pythons_or_ours = re.compile(
    r".*/(lib(64)?/python3\.\d+t?(?!/\w+-packages)|\w+-packages/profiler|profiler/(capture|integrations|cli))/|<frozen"
).match


def _is_plumbing(file: str) -> bool:
    return bool(path_in_torch(file) or file.startswith(OUR_FOLDER) or _is_pythons_or_ours(file))


@dataclass(frozen=True)
class Spot:
    where: str
    function: str
    """The same for all spots that count as one place."""
    callers: tuple[str, ...] = ()
    location: Location | None = None


class StackNames:
    def __init__(self, stacks: Stacks, loop_stack: int, weights: Mapping[int, float]) -> None:
        """`weights` is the stepping thread's time in each stack. Raises ValueError if the stacks are damaged."""
        self._stacks, self._frames = stacks, stacks.frames
        if len(stacks.files) != len(stacks.is_user_file) or not all(
            NO_STACK <= frame.caller < at and 0 <= frame.file < len(stacks.files)
            for at, frame in enumerate(stacks.frames)
        ):
            raise ValueError("a frame refers to one that is not there")
        self.files = FileNames(itertools.compress(stacks.files, stacks.is_user_file))
        self._through = Counter[int]({stack: round(weight) for stack, weight in weights.items() if self._has(stack)})
        total = self._through.total()
        for at in range(len(self._frames) - 1, -1, -1):
            self._through[self._frames[at].caller] += self._through[at]
        loop = self._path(loop_stack)
        self._loop_functions = set(map(self._function, loop))
        driver = next(filter(self._is_users, reversed(loop)), None)
        self._driver = driver if driver is not None and self._through[driver] >= _NEARLY_ALL * total else None
        self.spot = functools.cache(self._spot)

    def time_through(self, frame: int) -> int:
        """The stepping thread's time in that frame and in those that it calls."""
        return self._through[frame]

    def runs_torch(self, stack: int) -> bool:
        return any(path_in_torch(self._file(at)).startswith(("nn/", "autograd/")) for at in self._path(stack))

    def waits_for_requests(self, stack: int) -> bool:
        called = list(itertools.takewhile(lambda at: not self._is_users(at), reversed(self._path(stack))))
        files = list(map(self._file, called))
        return any(map(waits_for_requests, files[:2])) and not any(map(path_in_torch, files))

    def is_in_our_step(self, stack: int) -> bool:
        return any(
            self._frames[at].function == "step" and self._file(at).endswith("/profiler/capture/profiler.py")
            for at in self._path(stack)
        )

    def starts_or_ends_workers(self, stack: int) -> bool:
        return any(
            self._frames[at].function in _EPOCH_FUNCTIONS and self._file(at).endswith("/utils/data/dataloader.py")
            for at in self._path(stack)
        )

    def _spot(self, stack: int) -> Spot | None:
        path = self._path(stack)
        if not path:
            return None
        own = [depth for depth, at in enumerate(path) if self._is_users(at)]
        depth = own[-1] if own else -1
        if not own or path[depth] == self._driver:
            depth = self._called_by_the_library(path, depth + 1)
        at = path[depth]
        while depth and self._frames[path[depth]].function in _COMPREHENSIONS:
            depth -= 1
        file, function = self._file(at), self._frames[path[depth]].function
        location = Location(file, self._frames[at].line, function)
        where = self.files.name_line(location)
        # The lines of the loop itself have nothing in common.
        is_loop = self._function(path[depth]) in self._loop_functions
        callers = [path[one] for one in range(depth) if one in own or (one == depth - 1 and depth not in own)]
        callers = [one for one in callers if self._frames[one].function not in _COMPREHENSIONS]
        return Spot(
            where,
            where if is_loop else self.files.name_line(Location(file, None, function)),
            tuple(map(self._line, callers[-_MAX_CALLERS:])),
            location,
        )

    def _called_by_the_library(self, path: list[int], first: int) -> int:
        candidates = [depth for depth in range(first, len(path)) if not _is_plumbing(self._file(path[depth]))]
        if not candidates:
            return first - 1 if first else len(path) - 1
        depth = next((one for one in candidates if self._function(path[one]) not in self._glue), candidates[-1])
        # A function that spends nearly all of its time in one call says less than the one that it calls.
        while (
            depth + 1 < len(path)
            and self._frames[path[depth + 1]].file == self._frames[path[depth]].file
            and self._through[path[depth]] >= _NEARLY_ALL * self._in_function[self._function(path[depth])] > 0
        ):
            depth += 1
        return depth

    @functools.cached_property
    def _glue(self) -> set[tuple[int, str]]:
        """The functions through which a library runs the loop, or calls back into the user's code."""
        leads_on = [False] * (len(self._frames) + 1)
        for at in range(len(self._frames) - 1, -1, -1):
            leads_on[self._frames[at].caller] |= leads_on[at] or (self._is_users(at) and self._through[at] > 0)
        return self._loop_functions | {self._function(at) for at in range(len(self._frames)) if leads_on[at]}

    @functools.cached_property
    def _in_function(self) -> Counter[tuple[int, str]]:
        totals = Counter[tuple[int, str]]()
        for at in range(len(self._frames)):
            totals[self._function(at)] += self._through[at]
        return totals

    def _has(self, stack: int) -> bool:
        return 0 <= stack < len(self._frames)

    def _path(self, stack: int) -> list[int]:
        path = []
        while self._has(stack):
            path.append(stack)
            stack = self._frames[stack].caller
        return path[::-1]

    def _is_users(self, at: int) -> bool:
        return self._stacks.is_user_file[self._frames[at].file]

    def _file(self, at: int) -> str:
        return self._stacks.files[self._frames[at].file]

    def _function(self, at: int) -> tuple[int, str]:
        return self._frames[at].file, self._frames[at].function

    def _line(self, at: int) -> str:
        return self.files.name_line(Location(self._file(at), self._frames[at].line, self._frames[at].function))
