"""Name what a library does below one of the user's lines, such as `trainer.fit()`.

A line of a library's file tells its users nothing. So a part is what torch was asked for, such as the backward pass,
or else the function that the library's loop has called, such as the one that saves a checkpoint.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from profiler.common.stacks import OUR_FOLDER, Location, Stack, is_generated, path_in_torch

_PYTHONS_OR_OUR_FILES = re.compile(
    r".*/(lib(64)?/python3\.\d+t?(?!/\w+-packages)|\w+-packages/profiler|profiler/(capture|integrations|cli))/"
    r"|<|.*/bin/profiler$"
)
_PACKAGE = re.compile(r".*/(?:\w+-packages|python3\.\d+t?)/([^/.]+)")
# The name of such a function says nothing of what it does.
_GLUE_FUNCTION = re.compile(r"__\w+__$|<|_*(wrap|decorat|inner|call|run|advance|closure|impl|fn$|func$)")

_DATA_LOADER = "the DataLoader"
_FORWARD_PASS = "the model's forward pass"
_BACKWARD_PASS = "the backward pass"
# These are matched against `FILE:FUNCTION`, for a file inside torch.
_TORCH_CALLS = {
    r"utils/data/dataloader\.py:": _DATA_LOADER,
    r"autograd/__init__\.py:(backward|grad)$": _BACKWARD_PASS,
    r"optim/(?!lr_scheduler)\w+\.py:step$": "the optimizer's step",
    r"serialization\.py:save$": "torch.save",
    r"nn/modules/module\.py:_call_impl$": _FORWARD_PASS,
}
# A function with this share of a line's time is the library's loop, or leads to it.
_LOOP_SHARE = 2 / 3
# A function that spends this share of its time in one call says less than the one that it calls.
_DELEGATED_SHARE = 0.9
_CACHED_FILES = 4096

IsUserFile = Callable[[str], bool]
_Path = tuple[Location, ...]


class Part(NamedTuple):
    name: str
    """For people, such as `transformers: _save_checkpoint` or `lightning: the DataLoader`."""
    location: Location
    """The function of the library or of torch, without a line."""


class LibraryParts:
    """Names the parts of some stacks. Which function is the loop follows from the time in each."""

    def __init__(self, timed_stacks: Iterable[tuple[Stack, float]], is_user_file: IsUserFile) -> None:
        self._is_user_file = is_user_file
        self._time_through = defaultdict[_Path, float](float)
        """The time of each path, which is a line of the user's and then the library's functions below it."""
        for stack, time in timed_stacks:
            line, called = self._split(stack)
            path = (*line, *_library_functions(called))
            for end in range(len(line), len(path) + 1):
                self._time_through[path[:end]] += time

    def part_of(self, stack: Stack) -> Part | None:
        """Return the part that a stack is in, or None if the user's line calls no library but torch and Python's."""
        line, called = self._split(stack)
        functions = _library_functions(called)
        if not functions:
            return None if line or not stack else named_after_function(_without_line(stack[-1]))
        if call := _torch_call(called):
            return Part(f"{_package_of(functions[0].file)}: {torch_call_name(call)}", _without_line(call))

        def time_through(depth: int) -> float:
            return self._time_through[(*line, *functions[: depth + 1])]

        last = len(functions) - 1
        depth = 0
        while depth < last and time_through(depth) >= _LOOP_SHARE * time_through(-1):
            depth += 1
        while depth < last and functions[depth + 1].file == functions[depth].file:
            if time_through(depth + 1) < _DELEGATED_SHARE * time_through(depth):
                break
            depth += 1
        nearest_first = [*functions[depth:], *reversed(functions[:depth])]
        telling = (function for function in nearest_first if not is_glue(function))
        return named_after_function(next(telling, functions[depth]))

    def _split(self, stack: Stack) -> tuple[Stack, Stack]:
        """Return the user's innermost frame, in a list that is empty if there is none, and the frames below it."""
        for depth in reversed(range(len(stack))):
            if self._is_user_file(stack[depth].file):
                return stack[depth : depth + 1], stack[depth + 1 :]
        return [], stack


def telling_frames(stack: Stack, is_user_file: IsUserFile) -> Stack:
    """Return the frames that lines, functions and parts are named by. Far fewer stacks differ in those.

    Only the user's innermost frame keeps its line, and a function that calls itself is not repeated.
    """
    frames: Stack = []
    is_inside_torch_call = False
    innermost = next((frame for frame in reversed(stack) if is_user_file(frame.file)), None)
    innermost_depth = 0
    for frame in stack:
        if is_user_file(frame.file):
            is_inside_torch_call = False
            function = _without_line(frame)
            if function not in frames[-1:]:
                frames.append(function)
            innermost_depth = len(frames) - 1
        elif is_inside_torch_call:
            continue
        elif call_name := torch_call_name(frame):
            is_inside_torch_call = call_name in (_DATA_LOADER, _FORWARD_PASS)
            frames.append(_without_line(frame))
        elif is_library(frame.file):
            frames.append(_without_line(frame))
    if innermost:
        frames[innermost_depth] = innermost
    return frames or [_without_line(frame) for frame in stack[-1:]]


@functools.lru_cache(maxsize=_CACHED_FILES)
def is_library(file: str) -> bool:
    """Return whether a file that is not the user's is neither torch's, Python's, ours nor generated."""
    is_pythons_or_ours = file.startswith(OUR_FOLDER) or _PYTHONS_OR_OUR_FILES.match(file)
    return not (is_pythons_or_ours or path_in_torch(file) or is_generated(file))


def is_glue(function: Location) -> bool:
    return _GLUE_FUNCTION.match(function.function) is not None


def _package_of(file: str) -> str:
    match = _PACKAGE.match(file)
    return match[1] if match else os.path.basename(file).removesuffix(".py")


def torch_call_name(frame: Location) -> str | None:
    """Return the name for people of what this frame of torch does, if it is one of the parts of a step."""
    return _torch_call_name(frame.file, frame.function)


@functools.lru_cache(maxsize=_CACHED_FILES)
def _torch_call_name(file: str, function: str) -> str | None:
    text = f"{path_in_torch(file)}:{function}"
    return next((name for pattern, name in _TORCH_CALLS.items() if re.match(pattern, text)), None)


def _torch_call(called: Stack) -> Location | None:
    """Return the call of torch that has the time. An optimizer that calls the library back, as a closure, has none."""
    call = None
    for frame in called:
        name = torch_call_name(frame)
        # What a backward pass calls, such as a checkpoint's forward pass or a library's own gradient, is part of it.
        if name == _BACKWARD_PASS:
            return frame
        if name in (_DATA_LOADER, _FORWARD_PASS):
            return call or frame
        if name:
            call = frame
        elif is_library(frame.file):
            call = None
    return call


def _library_functions(called: Stack) -> Stack:
    """Return the library's functions among these frames, up to a model or a DataLoader."""
    functions = []
    for frame in called:
        if torch_call_name(frame) in (_DATA_LOADER, _FORWARD_PASS):
            break
        if is_library(frame.file):
            functions.append(_without_line(frame))
    return functions


def named_after_function(function: Location) -> Part:
    return Part(f"{_package_of(function.file)}: {function.function}", function)


def _without_line(frame: Location) -> Location:
    return Location(frame.file, None, frame.function)
