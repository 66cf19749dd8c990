"""What happens when the job's process exits or forks, and how to tell in which way the job has ended.

Sessions are called back at exit, since torch crashes if its profiler is still running then:
https://github.com/pytorch/pytorch/issues/156563 . They are also called back in the child of a fork.
"""

import atexit
import contextlib
import ctypes
import multiprocessing.util
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from types import FrameType

from profiler.capture.private import sigterm
from profiler.common.stacks import Location, innermost_user_frame, name_line
from profiler.common.units import printable
from profiler.records.attempt import STATUS_UNKNOWN, Failure, Shortage
from profiler.records.journal_notes import STOP_WAS_CALLED, Ended

# What torch's errors say when another rank has gone or does not answer.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exit|Timed out waiting|operation timeout"
)
# What an error says, as "Type: text", for each thing that a job can run out of. The first that matches counts.
_SHORTAGE_PATTERNS: dict[Shortage, str] = {
    "host": r"^MemoryError|^_ArrayMemoryError|can't allocate memory|Cannot allocate memory|std::bad_alloc",
    "device": r"^OutOfMemoryError|(CUDA|HIP|XPU|NPU)( error:)? out of memory",
    "dev_shm": r"out of shared memory|(allocate shared memory|write to file </torch_).*No space left",
    "worker_killed": r"DataLoader worker \(pid \d+\) is killed by signal: Killed",
}
# How long to wait for a dying DataLoader worker, in order to learn its exit code.
_DYING_WORKER_SECONDS = 1.0
# One step does not show that the job has survived an exception: a `finally` block can call step() on its way out.
_MIN_STEPS_TO_SURVIVE = 2
# Multiprocessing runs the finalisers with the highest priority first, and skips those that have none.
_FINALISER_PRIORITY = 100

_script_exits: dict[int, SystemExit] = {}
"""How the script of `profiler run` has exited. The key is the process id, so that a forked child does not use it."""
_installed_hooks: list["ProcessHooks"] = []
_resets_in_child: list[Callable[[], None]] = [sigterm.leave_in_child]
_forking_thread = threading.local()
_children_would_hang = False
_inherited_group_id: int | None = None
"""The id of the default process group that this process has got by a fork."""


# How the job has ended


def is_failure(error: BaseException | None) -> bool:
    """Return whether a job that ends with this exception has failed or was interrupted."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0) or _is_interruption(error)
    return error is not None and not isinstance(error, GeneratorExit | StopIteration)


class HandledError:
    """Recognises an exception that the job has survived, as when it tries a smaller batch inside an `except` block.

    It keeps no reference to the exception, whose traceback holds the tensors that did not fit.
    """

    def __init__(self, error_at_start: BaseException | None) -> None:
        self._identity = (id(error_at_start), type(error_at_start))
        self._steps = _MIN_STEPS_TO_SURVIVE

    def note_step(self, error: BaseException) -> None:
        """Count a step that the job has made while it was handling `error`."""
        identity = (id(error), type(error))
        if identity != self._identity:
            self._identity = identity
            self._steps = 0
        self._steps += 1

    def was_survived(self, error: BaseException) -> bool:
        """Return whether the job has gone on stepping while it handled `error`, or was handling it from the start."""
        return self._identity == (id(error), type(error)) and self._steps >= _MIN_STEPS_TO_SURVIVE


def is_exit_of_argument_parser(error: BaseException | None) -> bool:
    """Return whether the script ends because it has printed its help, or has refused its arguments."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if isinstance(error, SystemExit) else []
    return bool(frames) and frames[-1].f_globals.get("__name__") in ("argparse", "optparse")


def note_script_exit(error: SystemExit) -> None:
    """Remember how the script of `profiler run` has exited. Only a failure's traceback is of use, and so is kept."""
    _script_exits[os.getpid()] = error if is_failure(error) else SystemExit(0)


def forget_script_exit() -> None:
    """Drop the script's traceback, which keeps its variables alive, and with them files that it has yet to flush."""
    _script_exits.clear()


def error_at_exit() -> BaseException | None:
    """Return the exception with which the process is ending. Call this from an exit handler.

    The result is None if the exit status cannot be known, since Python has already dropped a SystemExit.
    """
    error = sys.exc_info()[1] or _script_exits.get(os.getpid()) or getattr(sys, "last_value", None)
    if error is not None:
        return error
    # A process of multiprocessing ends without C's exit(). Up to Python 3.11 its exception is still being handled.
    # Otherwise the status is only in a local variable of the function that is about to exit.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        function = (frame.f_globals.get("__name__"), frame.f_code.co_name)
        if function == ("multiprocessing.process", "_bootstrap"):
            return SystemExit(frame.f_locals.get("exitcode", 0))
        if function in (("multiprocessing.popen_fork", "_launch"), ("multiprocessing.forkserver", "main")):
            return SystemExit(frame.f_locals.get("code", 1))
    return None


def ended_note(reason: str, error: BaseException | None, at: int, knows_exit_status: bool) -> Ended:
    """Return the journal's note on how the job has ended. `at` is the time of the end."""
    if not knows_exit_status:
        return Ended(STATUS_UNKNOWN, at, ending="ended")
    if error is None or not is_failure(error):
        return Ended(reason or STOP_WAS_CALLED, at)
    if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):
        error = error.__context__  # torch.multiprocessing exits with status 1 in place of the error.
    has_lost_a_peer = isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))
    failure = _describe_failure(error)
    return Ended(
        f"the job ended with {failure.error}",
        at,
        has_lost_a_peer=has_lost_a_peer,
        ending="killed" if _is_interruption(error) else "failed",
        failure=failure,
    )


def shortage_in(error: BaseException) -> Shortage | None:
    """Return what the job has run out of, if that is what the exception is about."""
    texts = []
    # A DataLoader raises its own error in place of the one that says how its worker died.
    for linked_error in (error, error.__cause__, error.__context__):
        if isinstance(linked_error, RuntimeError | MemoryError | OSError):
            texts.append(f"{type(linked_error).__name__}: {linked_error}")
    for shortage, pattern in _SHORTAGE_PATTERNS.items():
        if any(re.search(pattern, text) for text in texts):
            return shortage
    if _is_from_killed_worker(error):
        return "worker_killed"
    return None


def _describe_failure(error: BaseException) -> Failure:
    """Return the exception's type, the user's innermost line in its traceback, and what the job has run out of."""
    failure = Failure(printable(type(error).__name__))
    stack = [
        Location(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    if stack:
        location = innermost_user_frame(stack)
        # A path can hold bytes that are not UTF-8, which could not be written to the journal.
        failure.where = printable(name_line(location))
        failure.location = Location(printable(location.file), location.line, printable(location.function))
    failure.shortage = shortage_in(error)
    return failure


def _is_from_killed_worker(error: BaseException) -> bool:
    """Return whether a DataLoader has raised the exception because a worker got SIGKILL.

    While a worker is still dying, the DataLoader passes on the error of its broken connection, which does not say so.
    """
    if not isinstance(error, OSError | EOFError | RuntimeError):
        return False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "_try_get_data":
            return _has_killed_worker(frame)
    return False


def _has_killed_worker(iterator_frame: FrameType) -> bool:
    """Return whether a worker got SIGKILL, given the frame of a method of the DataLoader's iterator."""
    try:
        workers = {worker.sentinel: worker for worker in iterator_frame.f_locals["self"]._workers}
        for sentinel in wait(list(workers), _DYING_WORKER_SECONDS):
            workers[sentinel].join(_DYING_WORKER_SECONDS)
        return any(worker.exitcode == -signal.SIGKILL for worker in workers.values())
    except (RuntimeError, ValueError, AttributeError, KeyError, AssertionError) as error:
        # Torch's handler of SIGCHLD raises during the wait, and says how the worker died.
        return bool(re.search(_SHORTAGE_PATTERNS["worker_killed"], str(error)))


def _is_interruption(error: BaseException) -> bool:
    """Return whether the exception stands for Ctrl-C or SIGTERM. Lightning turns SIGTERM into one of that name."""
    return isinstance(error, KeyboardInterrupt) or "SIGTERM" in type(error).__name__


# After Python has shut down, inside the C library's exit(). These need glibc's on_exit.


def write_exit_status_to(path: str) -> None:
    """Have the C library write the exit status to a file, as one byte. Call this from an exit handler."""
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        file = ctypes.c_void_p(libc.fopen(os.fsencode(path), b"we"))
        if file:
            libc.setbuf(file, None)
            # on_exit passes the status and one pointer, which is just what fputc takes.
            libc.on_exit(libc.fputc, file)


def skip_native_destructors_at_exit() -> None:
    """Exit with the same status once Python has shut down, without running C++ destructors.

    In a forked child, torch's would wait for ever for a thread that only the parent has. With a recording that
    could not be stopped, they crash.
    """
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        # The handler that is registered last runs first, so C's buffers are flushed before the process ends.
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


# Hooks for exit and fork


class ProcessHooks:
    """Calls `at_exit` when this process exits, and `in_child` in the child of each fork, until it is removed."""

    def __init__(self, at_exit: Callable[[], None], in_child: Callable[[], None]) -> None:
        self.in_child = in_child
        self._at_exit = at_exit
        atexit.register(at_exit)
        self._finaliser = None
        # A process that multiprocessing forked skips atexit, and runs these finalisers instead.
        if multiprocessing.parent_process() is not None:
            self._finaliser = multiprocessing.util.Finalize(None, at_exit, exitpriority=_FINALISER_PRIORITY)
        _installed_hooks.append(self)

    def remove(self) -> None:
        if self in _installed_hooks:
            _installed_hooks.remove(self)
        atexit.unregister(self._at_exit)
        if self._finaliser:
            self._finaliser.cancel()


def at_exit_after_children(function: Callable[[], None]) -> None:
    """Have `function` called at exit, once multiprocessing has ended its daemon processes and waited for the others.

    Call this before the script starts. The handler that is registered last runs first.
    """
    end_children = multiprocessing.util._exit_function  # type: ignore[attr-defined]
    atexit.unregister(end_children)
    atexit.register(function)
    atexit.register(end_children)


def has_inherited_process_group() -> bool:
    """Return whether torch's default process group is that of a process from which this one was forked."""
    return _inherited_group_id is not None and _inherited_group_id == _default_group_id()


def _default_group_id() -> int | None:
    members = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "GroupMember", None)
    group = getattr(members, "WORLD", None)
    return None if group is None else id(group)


def reset_in_forked_child(forget: Callable[[], None]) -> None:
    """Have `forget` called in the child of each fork, to reset state that all sessions share.

    It is called before any session's hook, which must not meet a lock that another thread held at the fork.
    """
    _resets_in_child.append(forget)


def set_children_would_hang(would_hang: bool) -> None:
    """Note whether torch's C++ destructors would hang or crash in a child that is forked from here on."""
    global _children_would_hang
    _children_would_hang = would_hang


def _block_sigterm() -> None:
    _forking_thread.has_blocked_sigterm = sigterm.block_for_fork()


def _unblock_sigterm() -> None:
    if vars(_forking_thread).pop("has_blocked_sigterm", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _after_fork_in_child() -> None:
    global _inherited_group_id
    _inherited_group_id = _default_group_id()
    if _children_would_hang:
        skip_native_destructors_at_exit()
    for reset in _resets_in_child:
        reset()
    for hooks in list(_installed_hooks):
        hooks.remove()
        hooks.in_child()
    _unblock_sigterm()


# Python cannot remove a fork hook, so there is one for the life of the process.
os.register_at_fork(before=_block_sigterm, after_in_parent=_unblock_sigterm, after_in_child=_after_fork_in_child)
