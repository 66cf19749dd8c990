"""Say what a thread is doing at a sample: running Python, running operators, or waiting, and then for what."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import Literal

from profiler.common.stacks import OUR_FOLDER, Stack, is_user_code, path_in_torch

WaitKind = Literal["loader", "peers", "gpu", "queue", "process", "thread", "lock", "socket", "file", "sleep", "other"]
ThreadState = Literal["python", "operators"] | WaitKind
"""With `python` the thread runs and holds the GIL. With `operators` it runs native code, such as torch's, without."""
RUNNING_STATES: tuple[ThreadState, ...] = ("python", "operators")

WAIT_NAMES: dict[WaitKind, str] = {
    "loader": "a DataLoader's workers",
    "peers": "other ranks",
    "gpu": "the GPU",
    "queue": "a queue",
    "process": "another process",
    "thread": "another thread",
    "lock": "a lock or an event",
    "socket": "a socket",
    "file": "a file",
    "sleep": "a sleep to end",
    "other": "something outside Python",
}
"""Each completes "It waits for ..."."""

_STANDARD_LIBRARY = r".*/python3\.\d+t?/"
# These are matched against `FILE:FUNCTION`. The outermost frame that matches tells, since a queue waits on a lock too.
_WAIT_OF_FRAME: dict[str, WaitKind] = {
    r".*/torch/utils/data/dataloader\.py:(_try_get_data|_shutdown_workers)$": "loader",
    r".*/torch/distributed/(?!checkpoint|elastic|run|launcher)": "peers",
    r".*/torch/(cuda/(__init__|streams)|accelerator/__init__)\.py:synchronize$": "gpu",
    r".*/torch/multiprocessing/spawn\.py:join$|.*/ray/_private/worker\.py:(get|wait)$": "process",
    _STANDARD_LIBRARY + r"(queue|multiprocessing/queues)\.py:": "queue",
    _STANDARD_LIBRARY + r"(subprocess\.py:|multiprocessing/connection\.py:)": "process",
    _STANDARD_LIBRARY + r"multiprocessing/(pool|process)\.py:(get|wait|next|join)$": "process",
    _STANDARD_LIBRARY + r"(threading\.py:join$|concurrent/futures/_base\.py:)": "thread",
    _STANDARD_LIBRARY + r"(threading\.py:(wait|acquire|__enter__)$|multiprocessing/synchronize\.py:)": "lock",
    _STANDARD_LIBRARY + r"(socket|ssl|selectors)\.py:|.*-packages/(zmq|uvloop|grpc)/": "socket",
}
_SERVER_FILE = re.compile(_STANDARD_LIBRARY + r"(socketserver|asyncio/\w+)\.py$|.*-packages/uvloop/")
_BLOCKING_FUNCTION = re.compile(
    _STANDARD_LIBRARY + r"(threading\.py:(wait|_wait_for_tstate_lock|join)|selectors\.py:select|socket\.py:accept"
    r"|multiprocessing/(connection\.py:_recv|popen_fork\.py:poll)|subprocess\.py:_try_wait"
    r"|concurrent/futures/thread\.py:_worker)$"
)
# These are matched against the kernel's function in which the thread sleeps, as /proc/PID/wchan names it.
_WAIT_OF_KERNEL_FUNCTION: dict[str, WaitKind] = {
    "nanosleep": "sleep",
    "futex": "lock",
    "do_wait|pipe": "process",
    "poll|select|sk_wait|wait_woken|unix_|inet_|skb_": "socket",
}
_CACHED_FRAMES = 4096
MAX_PROC_FILE_BYTES = 512


def read_wait(task_folder: str, stack: Stack, backward_waits_for_peers: bool = False) -> WaitKind | None:
    """Return what a thread with this stack waits for, or None if it runs or only waits for a core.

    `task_folder` is the thread's folder in /proc.
    """
    _, _, after_name = _read(f"{task_folder}/stat").rpartition(") ")
    state = after_name[:1]
    if state == "D":
        return "file"
    if state != "S":
        return None
    called = _frames_called_by_user(stack)
    kind = wait_in_frames(stack)
    if kind:
        return kind
    if backward_waits_for_peers and called and called[-1].function == "_engine_run_backward":
        return "peers"
    # Inside torch, a thread waits for those that share an operator with it, or that run the backward pass.
    if called and path_in_torch(called[-1].file):
        return None
    return wait_in_kernel(task_folder, _read) or "other"


def wait_in_kernel(task_folder: str, read: Callable[[str], str]) -> WaitKind | None:
    """Return what a thread waits for, going by the kernel's function in which it sleeps. `read` reads a file."""
    kind = _wait_in_kernel_function(read(f"{task_folder}/wchan"))
    # Python 3.10 sleeps by calling `select` with no files, which shows as a first argument of 0.
    if kind == "socket" and read(f"{task_folder}/syscall").split()[1:2] == ["0x0"]:
        return "sleep"
    return kind


@functools.lru_cache(maxsize=_CACHED_FRAMES)
def _wait_in_kernel_function(function: str) -> WaitKind | None:
    for pattern, kind in _WAIT_OF_KERNEL_FUNCTION.items():
        if re.search(pattern, function):
            return kind
    return None


def is_in_blocking_function(stack: Stack) -> bool:
    """Return whether the innermost frame is one of Python's own functions that do next to nothing but block."""
    return bool(stack) and _BLOCKING_FUNCTION.match(f"{stack[-1].file}:{stack[-1].function}") is not None


def waits_for_clients(stack: Stack) -> bool:
    """Return whether a thread that is blocked with this stack is an event loop or a server with nothing to do."""
    called = _frames_called_by_user(stack)
    return any(_SERVER_FILE.match(frame.file) for frame in called)


def wait_in_frames(stack: Stack) -> WaitKind | None:
    """Return what a thread that is blocked with this stack waits for, if its frames say so."""
    # A pool's worker waits for its queue in the same function from which it runs its work.
    if stack and stack[-1].function == "_worker" and stack[-1].file.endswith("/concurrent/futures/thread.py"):
        return "queue"
    for frame in _frames_called_by_user(stack):
        if kind := _wait_in_function(frame.file, frame.function):
            return kind
    return None


@functools.lru_cache(maxsize=_CACHED_FRAMES)
def _wait_in_function(file: str, function: str) -> WaitKind | None:
    for pattern, kind in _WAIT_OF_FRAME.items():
        if re.match(pattern, f"{file}:{function}"):
            return kind
    return None


def _frames_called_by_user(stack: Stack) -> Stack:
    """Return the frames below the user's innermost line, outermost first and without ours."""
    frames = []
    for frame in reversed(stack):
        if is_user_code(frame.file):
            break
        if not frame.file.startswith(OUR_FOLDER):
            frames.append(frame)
    return frames[::-1]


def _read(path: str) -> str:
    """Return the text of a file in /proc, or "" if its thread has ended."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, MAX_PROC_FILE_BYTES).decode(errors="replace")
        finally:
            os.close(descriptor)
    return ""
