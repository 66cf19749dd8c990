"""The frames of a stack, whether their files are the user's own, and how they are named. Findings point at such files.

This also reads the stacks in torch's flight recorder dumps and memory snapshots. Those come innermost first, and may
have C++ frames among them.
"""

import contextlib
import functools
import importlib.util
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from profiler.common.packages import WELL_KNOWN, installed_package, package_of_console_script, was_installed_by_user
from profiler.common.units import printable

COMPREHENSIONS = {"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"}
OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FILES_OF_OUR_WORK = {
    f"{OUR_FOLDER}capture/sampler.py",
    f"{OUR_FOLDER}capture/session.py",
    f"{OUR_FOLDER}integrations/stepper.py",
}
# This file of ours is shown as the user's own code.
_DEMO_JOB = os.path.join(OUR_FOLDER, "cli", "demo_job.py")
_INSTALLED = re.compile(
    r".*/bin/(profiler|torchrun)$|.*/((site|dist)-packages|lib(64)?/python3\.\d+t?|profiler/capture)/"
)
# torch.compile has a folder for its code. torch_geometric writes a temporary file for each kind of layer.
_GENERATED = re.compile(
    r".*/torchinductor_[^/]*/|.*_([A-Z]\w*_(propagate|edge_updater)|Sequential_[0-9a-f]{6})_[a-z0-9_]{8}\.py$"
)
# Code without a file is generated, unless it was typed at a prompt or into a notebook's cell.
_TYPED_CODE = re.compile(r"<(stdin|console|input|i?python-input|cell|command-|timed )")
# Python gives this name to the program of `python -c`, and also to the methods that it generates for a dataclass.
_STRING = "<string>"
# A trace may come from another host, where torch was installed or built elsewhere. Its own tracer cuts the folder off.
_TORCH_FOLDER = re.compile(r"(.*/((site|dist)-packages|pytorch)/)?torch/")
_KNOWN_LIBRARIES = {"torch", "profiler", "numpy", "transformers", "accelerate", "lightning", *sys.stdlib_module_names}
_FILE_OF_IDLE_SERVER = re.compile(
    r".*/python3\.\d+t?/(selectors|socket|socketserver|queue|asyncio/\w+|concurrent/futures/thread"
    r"|multiprocessing/(connection|queues))\.py$|.*/(site|dist)-packages/(zmq|uvloop|grpc)/"
)
_CACHED_PATHS = 16_384

# Of a stack in a dump, only this many of the innermost frames are read. A line number from the limit up is damage.
_MAX_DUMPED_FRAMES = 500
_LINE_NUMBER_LIMIT = 1 << 31
_AUTOGRAD_NODE = re.compile(
    r"torch::autograd::(?:(?:generated::)?(?P<builtin>\w+Backward\w*?|AccumulateGrad|CopySlices)::apply"
    r"|CppNode<(?:\w+::)*(?P<custom>\w+))"
)


class Location(Struct, frozen=True, gc=False):
    """A place in the source code. The JSON has it as `location`, beside the short text for people in `where`."""

    file: str
    """The full path on the job's host. In another tool's trace, it is as much of the path as that trace has."""
    line: int | None
    """None where only the function is known."""
    function: str


Stack = list[Location]
"""Outermost frame first."""

_claimed: set[str] = set()
"""The installed packages that are known to be the user's, and `<string>` if the program is one."""


@functools.lru_cache(maxsize=_CACHED_PATHS)
def is_user_code(path: str) -> bool:
    """Return whether a file is the user's own, and not a library's, ours or generated.

    `path` is a running frame's file, or one from a trace, where torch has cut off its entry of `sys.path`.
    """
    if path == _DEMO_JOB:
        return True
    if path.startswith("<"):
        return path in _claimed or _TYPED_CODE.match(path) is not None
    if path.startswith((OUR_FOLDER, _local_torch_folder())):
        return False
    if package := installed_package(path):
        folder, name = package
        return name in _claimed or was_installed_by_user(folder, name)
    if _INSTALLED.match(path) or is_generated(path):
        return False
    if os.path.isabs(path):
        return True
    top_level_module = path.partition("/")[0].removesuffix(".py")
    return top_level_module not in _KNOWN_LIBRARIES


def is_generated(path: str) -> bool:
    """Return whether a library has written this file while the job ran."""
    return _GENERATED.match(path) is not None


def claim_package(name: str) -> None:
    """Count an installed package as the user's from now on, unless it is a well-known library."""
    if name not in _claimed and name not in WELL_KNOWN:
        _claimed.add(name)
        is_user_code.cache_clear()


def claim_file(path: str) -> None:
    """Count a file as the user's, with the rest of its package, if it is one that would otherwise be in doubt."""
    if path == _STRING:
        claim_package(_STRING)
    elif package := installed_package(path):
        claim_package(package[1])


def claim_program(program: str) -> None:
    """Count what a process runs as the user's. `program` is as in `sys.argv[0]`: a file, a console script or `-c`."""
    if program == "-c":
        claim_file(_STRING)
    elif name := package_of_console_script(program):
        claim_package(name)
    else:
        claim_file(program)


def claim_caller() -> None:
    """Count this process's program as the user's, and the code that has called the function that calls this."""
    with contextlib.suppress(AttributeError, IndexError, TypeError):  # A program can do anything to `sys.argv`.
        claim_program(sys.argv[0])
    with contextlib.suppress(ValueError):  # Native code has called it.
        claim_file(sys._getframe(2).f_code.co_filename)  # noqa: SLF001


@functools.lru_cache(maxsize=_CACHED_PATHS)
def path_in_torch(path: str) -> str:
    """Return a file's path within torch, such as `nn/functional.py`, or "" for a file outside it.

    Other folders may be named torch too, and do not count.
    """
    local_folder = _local_torch_folder()
    if path.startswith(local_folder):
        return path.removeprefix(local_folder)
    match = _TORCH_FOLDER.match(path)
    return path[match.end() :] if match else ""


def is_importing(stack: Stack) -> bool:
    return any(frame.file.startswith("<frozen importlib") for frame in stack)


def is_profilers_work(stack: Stack) -> bool:
    """Return whether the profiler is starting, or is beginning or ending a capture."""
    return any(frame.file in _FILES_OF_OUR_WORK for frame in stack)


def waits_for_requests(path: str) -> bool:
    """Return whether a file is one of those in which a server's thread stands while it has nothing to do."""
    return _FILE_OF_IDLE_SERVER.match(path) is not None


class FileNames:
    """Names a file as briefly as tells it from the user's other files: `utils.py`, or else `data/utils.py`."""

    def __init__(self, user_files: Iterable[str] = ()) -> None:
        files_by_name = defaultdict(set)
        for file in user_files:
            files_by_name[os.path.basename(file)].add(file)
        self.namesakes: list[str] = []
        """The files that share their name with another, sorted."""
        # For each such name, the folder above all of its files, which is left out when one of them is named.
        self._common_folders: dict[str, str] = {}
        for name, files in files_by_name.items():
            if len(files) > 1:
                self.namesakes.extend(files)
                common_folder = os.path.commonpath([os.path.join("/", file) for file in files])
                self._common_folders[name] = common_folder.lstrip("/") + "/"
        self.namesakes.sort()

    def name_line(self, location: Location) -> str:
        """Return `data.py:12 in decode`, or `data.py in decode` where only the function is known."""
        file = location.file
        name = os.path.basename(file)
        if name in self._common_folders and is_user_code(file):
            name = file.lstrip("/").removeprefix(self._common_folders[name])
        if location.line is None:
            return f"{name} in {location.function}"
        return f"{name}:{location.line} in {location.function}"


name_line = FileNames().name_line
"""Name a line by its file's name alone, where the user's other files are not known."""


def pack(stack: Stack) -> list[tuple[str, int | None, str]]:
    """Return a stack as plain tuples, in which form it is sent to another process."""
    return [(frame.file, frame.line, frame.function) for frame in stack]


def innermost_user_frame(stack: Stack) -> Location:
    """Return the innermost frame that is in the user's own code, or else the innermost of all."""
    for frame in reversed(stack):
        if is_user_code(frame.file):
            return frame
    return stack[-1]


def innermost_lines_with_user_line(lines: list[str], user_line: str | None, max_lines: int) -> list[str]:
    """Return the innermost `max_lines` of a stack's lines, with the user's own line first if that is further out."""
    innermost = lines[-max_lines:]
    if user_line not in lines or user_line in innermost:
        return innermost
    heading = [user_line, "..."]
    return heading + innermost[len(heading) :]


def python_frames_in(frames: object) -> Stack:
    """Return the Python frames of a stack in one of torch's dumps, outermost first. Malformed ones are skipped."""
    if not isinstance(frames, list):
        return []
    stack = []
    for frame in reversed(frames[:_MAX_DUMPED_FRAMES]):
        if not isinstance(frame, dict):
            continue
        file = frame.get("filename")
        if not isinstance(file, str) or not (file.endswith(".py") or file.startswith("<")):
            continue
        function = frame.get("name")
        line = frame.get("line")
        if isinstance(function, str) and isinstance(line, int) and 0 <= line < _LINE_NUMBER_LIMIT:
            stack.append(Location(printable(file), line, printable(function)))
    return stack


def backward_node_in(frames: object) -> str | None:
    """Return the autograd node, such as `LogSoftmaxBackward0`, that a stack in one of torch's dumps is in.

    Autograd's thread has no Python frames, but its C++ ones name the node.
    """
    if not isinstance(frames, list):
        return None
    for frame in frames[:_MAX_DUMPED_FRAMES]:
        function = frame.get("name") if isinstance(frame, dict) else None
        if not isinstance(function, str):
            continue
        match = _AUTOGRAD_NODE.match(function)
        if match:
            return printable(match["builtin"] or match["custom"])
    return None


@functools.cache
def _local_torch_folder() -> str:
    """Return the folder of this environment's torch, which is found without importing it."""
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec("torch")
        if spec and spec.origin:
            return os.path.dirname(spec.origin) + os.sep
    return "torch/"
