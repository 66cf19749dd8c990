"""Tell from a stack what a thread is doing: its own work, waiting for other ranks or a request, or starting up."""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from profiler.common.stacks import OUR_FOLDER, Location, Stack, is_user_code, path_in_torch, waits_for_requests

# These are matched against a path inside torch.
_waits_for_peers = re.compile(r"distributed/(?!checkpoint)|autograd/graph\.py|nn/parallel/distributed").match
_compiles = re.compile(r"(_dynamo/(convert_frame|symbolic_convert|output_graph)|_inductor/compile_fx)\.py").match
_saves_or_loads = re.compile(r"serialization\.py|distributed/checkpoint/").match
_LOADERS_OUTSIDE_TORCH = ("/safetensors/", "/transformers/modeling_utils.py")
NameLine = Callable[[Location], str]


class Activity(NamedTuple):
    """As in `Spent`."""

    activity: str
    where: str | None = None
    detail: str | None = None


def place_of(stack: Stack, name_line: NameLine) -> str | None:
    """The user's innermost line with its caller, since a helper that sleeps or reads says little by itself."""
    own = [frame for frame in stack if is_user_code(frame.file)][:-3:-1]
    return (
        ", from ".join(name_line(frame) for at, frame in enumerate(own) if not at or frame.function != "<module>")
        or None
    )


def doing_at_startup(stack: Stack, name_line: NameLine) -> Activity:
    where, detail = place_of(stack, name_line), None
    own = max((at for at, frame in enumerate(stack) if is_user_code(frame.file)), default=-1)
    called = stack[own + 1 :]
    if is_compiling(called):
        return Activity("compile", where)
    if is_importing(called):
        return Activity("startup", None, "imports")
    if any(frame.function in ("init_process_group", "init_device_mesh", "new_group") for frame in called):
        detail = "process_group"
    elif any(
        _loads(frame.file) and ("load" in frame.function or frame.function == "from_pretrained") for frame in stack
    ):
        detail = "loading"
    return Activity("startup", where, detail)


def is_importing(stack: Stack) -> bool:
    return any(frame.file.startswith("<frozen importlib") for frame in stack)


def is_compiling(stack: Stack) -> bool:
    """The first optimizer imports dynamo, which runs the same files."""
    first = next((frame for frame in stack if _compiles(path_in_torch(frame.file)) or _imports_dynamo(frame)), None)
    return first is not None and not _imports_dynamo(first)


def _imports_dynamo(frame: Location) -> bool:
    return frame.function == "<module>" and path_in_torch(frame.file).startswith("_")


def is_saving(stack: Stack) -> bool:
    """Saving may call the user's own code, to pickle an object."""
    return any(_saves(frame.file) and "load" not in frame.function for frame in stack)


def _saves(file: str) -> bool:
    return bool(_saves_or_loads(path_in_torch(file))) or file.endswith("/safetensors/torch.py")


def _loads(file: str) -> bool:
    return bool(_saves_or_loads(path_in_torch(file))) or any(part in file for part in _LOADERS_OUTSIDE_TORCH)


def modules_in(stack: Stack) -> tuple[object, ...]:
    """Which module's forward pass runs, called from where. It stays the same while that pass is stuck in a loop."""
    forwards = [frame for caller, frame in pairwise(stack) if caller.function == "_call_impl"]
    return (*forwards[:-1], *((frame.file, frame.function) for frame in forwards[-1:]))


def activity_of(stack: Stack, has_peers: bool, has_trained: bool) -> str:
    """`own`, `compile`, `checkpoint`, `peers` or `idle`. It goes by what the user's innermost line has called.

    Beside a device, a host waits in too many forms for that, so device_work.py says whether the rank does.
    """
    called: list[tuple[str, str]] = []
    for frame in reversed(stack):
        file = frame.file
        function = frame.function
        if is_user_code(file):
            break
        if not file.startswith(OUR_FOLDER):
            called.append((file, function))
    if is_compiling(stack):
        return "compile"
    if is_saving(stack):
        return "checkpoint"
    if has_peers and called:
        in_torch = (path_in_torch(file) for file, _ in called)
        waiting = next((path for path in in_torch if path not in ("_ops.py", "_dynamo/eval_frame.py")), "")
        if _waits_for_peers(waiting):
            return "peers"
    if has_trained or any(path_in_torch(file) for file, _ in called):
        return "own"
    return "idle" if any(waits_for_requests(file) for file, _ in called[:2]) else "own"
