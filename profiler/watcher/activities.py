"""Tell from a stack what a thread is doing: its own work, waiting for other ranks or a request, or starting up."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from profiler.common.stack_names import NameLine, name_line_with_caller
from profiler.common.stacks import (
    OUR_FOLDER,
    Location,
    Stack,
    innermost_user_frame,
    is_importing,
    is_profilers_work,
    is_user_code,
    path_in_torch,
    waits_for_requests,
)
from profiler.records.attempt import ActivityDetail, JobActivity
from profiler.watcher.idle_helpers import awaits_a_task

# These are matched against a path inside torch.
_PEER_WAIT_FILES = re.compile(r"distributed/(?!checkpoint)|autograd/graph\.py|nn/parallel/distributed")
_COMPILER_FILES = re.compile(r"(_dynamo/(convert_frame|symbolic_convert|output_graph)|_inductor/compile_fx)\.py")
_CHECKPOINT_FILES = re.compile(r"serialization\.py|distributed/checkpoint/")
# These files of torch only pass a call on, so the frame above them says what the call is for.
_DISPATCH_FILES = ("_ops.py", "_dynamo/eval_frame.py")
_WEIGHT_LOADERS_OUTSIDE_TORCH = ("/safetensors/", "/transformers/modeling_utils.py")
_DATA_READERS = re.compile(r".*/((datasets|tokenizers|pandas|pyarrow|PIL)/|(csv|tarfile|tokenization_\w+)\.py$)")
_PROCESS_WAITS = re.compile(r".*/(multiprocessing/|concurrent/futures/|subprocess\.py$|ray/_private/)")
_PROCESS_GROUP_FUNCTIONS = ("init_process_group", "init_device_mesh", "new_group")
# A wait for requests is recognised by this many of the innermost frames.
_WAIT_FRAMES = 2

StackActivity = Literal["own", "compile", "checkpoint", "peers", "idle"]
"""A thread does its `own` work, compiles, saves a checkpoint, waits for its `peers`, or is `idle` until a request."""


@dataclass(frozen=True, slots=True)
class Activity:
    """The key under which the wall clock adds time up. Its fields are those of `Spent`."""

    activity: JobActivity
    where: str | None = None
    detail: ActivityDetail | None = None
    location: Location | None = field(default=None, compare=False)
    """The first line that `where` names. It is no part of the key, so that no two parts of a record read the same."""
    is_before_line: bool = False


def activity_of(stack: Stack, has_peers: bool, has_trained: bool) -> StackActivity:
    """Return what a thread does, going by what the user's innermost line has called.

    On a GPU the host waits in too many forms for that, so `DeviceWork` says whether the rank waits for its peers.
    """
    if is_compiling(stack):
        return "compile"
    if is_saving(stack):
        return "checkpoint"
    if awaits_a_task(stack):
        return "idle"
    called_files = _files_called_by_user(stack)
    if has_peers and _waits_for_peers(called_files):
        return "peers"
    if has_trained or any(map(path_in_torch, called_files)) or is_profilers_work(stack):
        return "own"
    if any(map(waits_for_requests, called_files[:_WAIT_FRAMES])):
        return "idle"
    return "own"


def activity_at_startup(stack: Stack, name_line: NameLine) -> Activity:
    """Return what the time of a sample counts as, if it was taken before the end of the first step."""
    where = name_line_with_caller(stack, name_line)
    location = innermost_user_frame(stack) if where else None
    user_depth = max((depth for depth, frame in enumerate(stack) if is_user_code(frame.file)), default=-1)
    called = stack[user_depth + 1 :]
    if is_compiling(called):
        return Activity("compile", where, None, location)
    if is_importing(called):
        return Activity("startup", None, "imports")
    if any(frame.function in _PROCESS_GROUP_FUNCTIONS for frame in called):
        return Activity("startup", where, "process_group", location)
    if any(map(_loads_weights, stack)):
        return Activity("startup", where, "loading", location)
    if any(frame.function == "_call_impl" for frame in stack):
        return Activity("startup", where, "model", location)
    if any(_DATA_READERS.match(frame.file) for frame in called):
        return Activity("startup", where, "reading_data", location)
    if any(_PROCESS_WAITS.match(frame.file) for frame in called):
        return Activity("startup", where, "waiting", location)
    return Activity("startup", where, None, location)


def is_compiling(stack: Stack) -> bool:
    """Return whether torch.compile is at work. The first optimizer imports dynamo, which runs the same files."""
    for frame in stack:
        path = path_in_torch(frame.file)
        if frame.function == "<module>" and path.startswith("_"):
            return False
        if _COMPILER_FILES.match(path):
            return True
    return False


def is_saving(stack: Stack) -> bool:
    """Return whether any frame saves a checkpoint. Saving may call the user's own code, to pickle an object."""
    return any(_is_saving_file(frame.file) and "load" not in frame.function for frame in stack)


def position_in_model(stack: Stack) -> tuple[object, ...]:
    """Return which module's forward pass runs, and from where it was called.

    The innermost pass has no line in it, so the result stays the same while that pass is stuck in a loop.
    """
    forwards = [frame for caller, frame in pairwise(stack) if caller.function == "_call_impl"]
    if not forwards:
        return ()
    innermost = forwards.pop()
    return (*forwards, (innermost.file, innermost.function))


def _files_called_by_user(stack: Stack) -> list[str]:
    """Return the files of the frames below the user's innermost line, innermost first and without ours."""
    files = []
    for frame in reversed(stack):
        if is_user_code(frame.file):
            break
        if not frame.file.startswith(OUR_FOLDER):
            files.append(frame.file)
    return files


def _waits_for_peers(called_files: list[str]) -> bool:
    for file in called_files:
        path = path_in_torch(file)
        if path not in _DISPATCH_FILES:
            return bool(_PEER_WAIT_FILES.match(path))
    return False


def _is_saving_file(file: str) -> bool:
    return bool(_CHECKPOINT_FILES.match(path_in_torch(file))) or file.endswith("/safetensors/torch.py")


def _loads_weights(frame: Location) -> bool:
    if "load" not in frame.function and frame.function != "from_pretrained":
        return False
    if _CHECKPOINT_FILES.match(path_in_torch(frame.file)):
        return True
    return any(part in frame.file for part in _WEIGHT_LOADERS_OUTSIDE_TORCH)
