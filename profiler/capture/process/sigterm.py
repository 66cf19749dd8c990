"""Hold SIGTERM back while a capture exists only in memory, and then let the job end just as it would have.

At all other times SIGTERM is left alone. All profilers of a process share one guard.
"""

import faulthandler
import functools
import signal
import threading
from collections.abc import Callable
from typing import Any, Protocol

from profiler.capture.process.patch import Undo, patch
from profiler.capture.process.sigterm_guards import Guard, install_guard
from profiler.capture.process.threads import Deadline
from profiler.logs import log


class Saver(Protocol):
    def save_before_sigterm(self, is_fatal: bool, deadline: Deadline) -> None:
        """`is_fatal` says that the job has no handler of its own."""

    def is_bad_moment_to_save(self) -> bool: ...


_lock = threading.RLock()
_savers: list[Saver] = []
_guard: Guard | None = None
# Only the main thread can take off the last of some guards.
_ending: list[Guard] = []
_undo: list[Undo] = []


def hold_back(saver: Saver) -> None:
    global _guard
    with _lock:
        if saver not in _savers:
            _savers.append(saver)
        if not (_guard and _guard.is_in_place):  # The job may have installed a handler since the last window.
            _end_guard()
            try:
                _guard = install_guard(_save, lambda: any(one.is_bad_moment_to_save() for one in _savers))
                _undo.append(patch(faulthandler, "register", _making_way(faulthandler.register)))
            except (OSError, RuntimeError):
                log.debug("SIGTERM is left alone, since its timer could not be started.", exc_info=True)


def release(saver: Saver, is_safe: Callable[[], bool] = lambda: True) -> bool:
    """From any thread. Returns whether that is done, or must be called again on the main thread."""
    with _lock:
        if saver in _savers and is_safe() and not has_come():
            _savers.remove(saver)
        if not _savers:
            _end_guard()
        return saver not in _savers and not _ending


def has_come() -> bool:
    """Whether SIGTERM is being held back at this moment."""
    return (guard := _guard) is not None and guard.has_come


def wait_until_passed_on() -> None:
    """While SIGTERM is held back for another thread's window, the job must not run on or exit by itself."""
    if guard := _guard:
        guard.wait_until_passed_on()


def is_fatal() -> bool:
    """Whether it is guarded for a job that has no handler of its own."""
    return (guard := _guard) is not None and guard.is_fatal


def leave_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _savers.clear()
    _end_guard()


def block_for_fork() -> bool:
    """A child that is terminated at once would get the signal while it still has our handler, and would survive."""
    is_guarded = _guard is not None or bool(_ending)
    return is_guarded and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _save(is_fatal: bool, deadline: Deadline) -> None:
    # The latest first, since only that one can still be recording.
    for saver in _savers[::-1]:
        saver.save_before_sigterm(is_fatal, deadline)


def _making_way(register: Callable[..., None]) -> Callable[..., None]:
    """faulthandler would keep our handler for good, as the one to pass the signal on to. So ours goes first."""

    @functools.wraps(register)
    def wrapper(signum: int, *args: Any, **kwargs: Any) -> None:
        if signum == signal.SIGTERM:
            with _lock:
                _end_guard()
        register(signum, *args, **kwargs)

    return wrapper


def _end_guard() -> None:
    global _guard
    while _undo:
        _undo.pop()()
    guards, _guard = [*_ending, *filter(None, [_guard])], None
    _ending[:] = [guard for guard in guards if not guard.end()]
