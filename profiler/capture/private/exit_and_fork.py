"""
Call a session back when the process exits, and in the child of a fork.

Torch crashes at exit if its profiler is still running: https://github.com/pytorch/pytorch/issues/156563 .

What happens after Python has shut down, inside the C library's exit(). It needs glibc's on_exit.

How a job has ended, from the exception that ends it.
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

from profiler.capture.private import sigterm
from profiler.common.stacks import Location, name_line, own_line
from profiler.common.units import printable
from profiler.records.attempt import STATUS_UNKNOWN, Failure, Shortage
from profiler.records.journal_notes import STOP_WAS_CALLED, Ended

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exit|Timed out waiting|operation timeout"
)
_DYING_SECONDS = 1.0
# A `finally` block can call step() once while an exception is on its way out.
_STEPS_OF_A_RETRY = 2
_script_exit: dict[int, SystemExit] = {}
_SHORTAGES: dict[Shortage, str] = {
    "host": r"^MemoryError|^_ArrayMemoryError|can't allocate memory|Cannot allocate memory|std::bad_alloc",
    "device": r"^OutOfMemoryError|(CUDA|HIP|XPU|NPU)( error:)? out of memory",
    "dev_shm": r"out of shared memory|(allocate shared memory|write to file </torch_).*No space left",
    "worker_killed": r"DataLoader worker \(pid \d+\) is killed by signal: Killed",
}


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0) or _is_from_outside(error)
    return error is not None and not isinstance(error, GeneratorExit | StopIteration)


class HandledError:
    """Knows an exception that the job has got over, as when it tries a smaller batch inside an `except` block.

    It keeps no reference to it, since its traceback holds the tensors that did not fit.
    """

    def __init__(self, error_at_start: BaseException | None) -> None:
        self._error = (id(error_at_start), type(error_at_start))
        self._steps = _STEPS_OF_A_RETRY

    def note_step(self, error: BaseException) -> None:
        if self._error != (id(error), type(error)):
            self._error = (id(error), type(error))
            self._steps = 0
        self._steps += 1

    def was_survived(self, error: BaseException) -> bool:
        return self._error == (id(error), type(error)) and self._steps >= _STEPS_OF_A_RETRY


def note_script_exit(error: SystemExit) -> None:
    """From `profiler run`, which sees how its script ends. Only a failure's traceback is of any use."""
    _script_exit[os.getpid()] = error if is_failure(error) else SystemExit(0)


def forget_script_exit() -> None:
    """A traceback keeps the script's variables alive, and with them files that it has yet to flush."""
    _script_exit.clear()


def error_at_exit() -> BaseException | None:
    """For an exit handler. None if the exit status cannot be known: Python has already dropped a SystemExit."""
    error = sys.exc_info()[1] or _script_exit.get(os.getpid()) or getattr(sys, "last_value", None)
    if error is not None:
        return error
    # A process of multiprocessing ends without C's exit(). Up to Python 3.11 its exception is still being handled.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        place = (frame.f_globals.get("__name__"), frame.f_code.co_name)
        if place == ("multiprocessing.process", "_bootstrap"):
            return SystemExit(frame.f_locals.get("exitcode", 0))
        if place in (("multiprocessing.popen_fork", "_launch"), ("multiprocessing.forkserver", "main")):
            return SystemExit(frame.f_locals.get("code", 1))
    return None


def ended_note(reason: str, error: BaseException | None, at: int, knows_exit_status: bool) -> Ended:
    if not knows_exit_status:
        return Ended(STATUS_UNKNOWN, at, ending="ended")
    if error is None or not is_failure(error):
        return Ended(reason or STOP_WAS_CALLED, at)
    if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):
        error = error.__context__  # torch.multiprocessing exits with status 1 in place of the error.
    name = printable(type(error).__name__)
    stack = [
        Location(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return Ended(
        f"the job ended with {name}",
        at,
        has_lost_a_peer=isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error))),
        ending="killed" if _is_from_outside(error) else "failed",
        failure=Failure(name, printable(name_line(own_line(stack))) if stack else None, shortage_in(error)),
    )


def shortage_in(error: BaseException) -> Shortage | None:
    """A DataLoader raises its own error in place of the one that says how its worker died."""
    chain = filter(None, (error, error.__cause__, error.__context__))
    texts = [f"{type(one).__name__}: {one}" for one in chain if isinstance(one, RuntimeError | MemoryError | OSError)]
    said = next((name for name, words in _SHORTAGES.items() if any(re.search(words, text) for text in texts)), None)
    return said or ("worker_killed" if _has_killed_worker(error) else None)


def _has_killed_worker(error: BaseException) -> bool:
    """While a worker is still dying, the DataLoader passes on the error of its broken connection."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "_try_get_data" and isinstance(error, OSError | EOFError | RuntimeError):
            try:
                workers = {worker.sentinel: worker for worker in frame.f_locals["self"]._workers}
                for ended in wait(list(workers), _DYING_SECONDS):
                    workers[ended].join(_DYING_SECONDS)
                return any(worker.exitcode == -signal.SIGKILL for worker in workers.values())
            except (RuntimeError, ValueError, AttributeError, KeyError, AssertionError) as during:
                return bool(re.search(_SHORTAGES["worker_killed"], str(during)))  # Torch's handler of SIGCHLD raises.
    return False


def _is_from_outside(error: BaseException) -> bool:
    """Lightning turns SIGTERM into an exception of that name."""
    return isinstance(error, KeyboardInterrupt) or "SIGTERM" in type(error).__name__


def write_exit_status_to(path: str) -> None:
    """Call this from an exit handler. on_exit passes the status and one pointer, which is just what fputc takes."""
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        if file := ctypes.c_void_p(libc.fopen(os.fsencode(path), b"we")):
            libc.setbuf(file, None)
            libc.on_exit(libc.fputc, file)


def skip_native_destructors_at_exit() -> None:
    """Exit with the same status once Python has shut down, without running C++ destructors.

    In a forked child, torch's would wait for ever for a thread that only the parent has. With a recording that
    could not be stopped, they crash.
    """
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


class ProcessHooks:
    def __init__(self, at_exit: Callable[[], None], in_child: Callable[[], None]) -> None:
        self.in_child = in_child
        self._at_exit = at_exit
        atexit.register(at_exit)
        # A process that multiprocessing forked skips atexit, and runs these finalisers instead.
        is_child = multiprocessing.parent_process() is not None
        self._finaliser = multiprocessing.util.Finalize(None, at_exit, exitpriority=100) if is_child else None
        _installed.append(self)

    def remove(self) -> None:
        if self in _installed:
            _installed.remove(self)
        atexit.unregister(self._at_exit)
        if self._finaliser:
            self._finaliser.cancel()


_installed: list[ProcessHooks] = []
_forgetting: list[Callable[[], None]] = [sigterm.leave_in_child]
_forking = threading.local()
_children_would_hang = False


def forget_in_child(forget: Callable[[], None]) -> None:
    """For what all sessions share. It is called before any of them, which must not meet a lock that a thread held."""
    _forgetting.append(forget)


def set_children_would_hang(would_hang: bool) -> None:
    """Whether torch's C++ destructors would hang or crash in a child that is forked now."""
    global _children_would_hang
    _children_would_hang = would_hang


def _block_sigterm() -> None:
    _forking.has_blocked = sigterm.block_for_fork()


def _unblock_sigterm() -> None:
    if vars(_forking).pop("has_blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _after_fork_in_child() -> None:
    if _children_would_hang:
        skip_native_destructors_at_exit()
    for forget in _forgetting:
        forget()
    for hooks in list(_installed):
        hooks.remove()
        hooks.in_child()
    _unblock_sigterm()


# Python cannot remove a fork hook, so there is one for the life of the process.
os.register_at_fork(before=_block_sigterm, after_in_parent=_unblock_sigterm, after_in_child=_after_fork_in_child)
