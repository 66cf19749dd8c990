"""How a job has ended, from the exception that ends it."""

import os
import re
import signal
import sys
import traceback
from multiprocessing.connection import wait

from profiler.store.attempt import Failure, Shortage
from profiler.store.exit_status import STATUS_UNKNOWN
from profiler.store.journal_notes import STOP_WAS_CALLED, Ended
from profiler.store.places import printable
from profiler.user_code import Frame, name_line, own_line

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
        Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return Ended(
        f"the job ended with {name}",
        at,
        has_lost_a_peer=isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error))),
        ending="killed" if _is_from_outside(error) else "failed",
        failure=Failure(name, printable(name_line(*own_line(stack))) if stack else None, shortage_in(error)),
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
