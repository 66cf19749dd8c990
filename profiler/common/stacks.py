"""
The stacks in torch's dumps and snapshots, which come innermost first and may have C++ frames among them.

Frames of a stack, whether their files are the user's own, and how they are named. Findings point at such files.
"""

import contextlib
import functools
import importlib.util
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from profiler.common.units import printable

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO_JOB = os.path.join(OUR_FOLDER, "cli", "demo_job.py")
_INSTALLED = re.compile(
    r"<frozen|.*/bin/profiler$|<eval_with_key|"
    r".*/((site|dist)-packages|lib(64)?/python3\.\d+t?|profiler/capture|torchinductor_[^/]*)/"
)
# A trace may come from another host, where torch was installed or built elsewhere. Its own tracer cuts the folder off.
_TORCH_FOLDER = re.compile(r"(.*/((site|dist)-packages|pytorch)/)?torch/")
_KNOWN_LIBRARIES = {"torch", "profiler", "numpy", "transformers", "accelerate", "lightning", *sys.stdlib_module_names}
waits_for_requests = re.compile(
    r".*/python3\.\d+t?/(selectors|socket|socketserver|queue|asyncio/\w+|concurrent/futures/thread"
    r"|multiprocessing/(connection|queues))\.py$|.*/(site|dist)-packages/(zmq|uvloop|grpc)/"
).match
"""Whether a file is one of those in which a server's thread stands while it has nothing to do."""


class Location(Struct, frozen=True, gc=False):
    """A place in the source code. The JSON has it as `location`, beside the short text for people in `where`."""

    file: str
    """The full path on the job's host. In another tool's trace, it is as much of the path as that trace has."""
    line: int | None
    """None where only the function is known."""
    function: str


Stack = list[Location]
"""Outermost frame first."""


@functools.lru_cache(maxsize=16_384)
def is_user_code(path: str) -> bool:
    """`path` is a running frame's file, or one from a trace, where torch has cut off its entry of `sys.path`."""
    if path == _DEMO_JOB:
        return True
    if _INSTALLED.match(path) or path.startswith((OUR_FOLDER, _own_torch_folder())):
        return False
    return os.path.isabs(path) or path.partition("/")[0].removesuffix(".py") not in _KNOWN_LIBRARIES


@functools.lru_cache(maxsize=16_384)
def path_in_torch(path: str) -> str:
    """Such as `nn/functional.py`, or "" for a file outside torch. Other folders may be named torch too."""
    if path.startswith(folder := _own_torch_folder()):
        return path.removeprefix(folder)
    found = _TORCH_FOLDER.match(path)
    return path[found.end() :] if found else ""


@functools.cache
def _own_torch_folder() -> str:
    """That of this environment, found without importing it."""
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec("torch")) and spec.origin:
            return os.path.dirname(spec.origin) + os.sep
    return "torch/"


class FileNames:
    """Names a file as briefly as tells it from the user's other files: `utils.py`, or else `data/utils.py`."""

    def __init__(self, user_files: Iterable[str] = ()) -> None:
        by_name = defaultdict(set)
        for file in user_files:
            by_name[os.path.basename(file)].add(file)
        self.namesakes = sorted(file for files in by_name.values() if len(files) > 1 for file in files)
        self._common_folders = {
            name: os.path.commonpath([os.path.join("/", file) for file in files]).lstrip("/") + "/"
            for name, files in by_name.items()
            if len(files) > 1
        }

    def name_line(self, location: Location) -> str:
        """`data.py:12 in decode`, or `data.py in decode` where only the function is known."""
        file = location.file
        name = os.path.basename(file)
        if name in self._common_folders and is_user_code(file):
            name = file.lstrip("/").removeprefix(self._common_folders[name])
        if location.line is None:
            return f"{name} in {location.function}"
        return f"{name}:{location.line} in {location.function}"


name_line = FileNames().name_line


def pack(stack: Stack) -> list[tuple[str, int | None, str]]:
    """Return a stack as plain tuples, in which form it is sent to another process."""
    return [(frame.file, frame.line, frame.function) for frame in stack]


def own_line(stack: Stack) -> Location:
    """The innermost of the user's own frames in a stack, or else the innermost."""
    return next((frame for frame in reversed(stack) if is_user_code(frame.file)), stack[-1])


def with_own_line(lines: list[str], own: str | None, most: int) -> list[str]:
    """The innermost `most` lines of a stack. If the user's own line is further out, it comes before them."""
    inner = lines[-most:]
    return [own, "...", *inner[2:]] if own in lines and own not in inner else inner


_MAX_FRAMES = 500
_NODE = re.compile(
    r"torch::autograd::(?:(?:generated::)?(\w+Backward\w*?|AccumulateGrad|CopySlices)::apply|CppNode<(?:\w+::)*(\w+))"
)


def lines_in(frames: Any) -> Stack:
    """The Python lines, outermost first."""
    return [
        Location(printable(file), line, printable(function))
        for frame in (frames[:_MAX_FRAMES][::-1] if isinstance(frames, list) else ())
        if isinstance(frame, dict)
        and isinstance(file := frame.get("filename"), str)
        and isinstance(function := frame.get("name"), str)
        and isinstance(line := frame.get("line"), int)
        and 0 <= line < 1 << 31
        and (file.endswith(".py") or file.startswith("<"))
    ]


def backward_node_in(frames: Any) -> str | None:
    """Autograd's thread has no Python frames, but its C++ ones name the node, such as `LogSoftmaxBackward0`."""
    names = (
        (frame.get("name") for frame in frames[:_MAX_FRAMES] if isinstance(frame, dict))
        if isinstance(frames, list)
        else ()
    )
    found = (_NODE.match(name) for name in names if isinstance(name, str))
    return next((printable(one[1] or one[2]) for one in found if one), None)
