"""
Hold SIGTERM back while a capture exists only in memory, and then let the job end just as it would have.

At all other times SIGTERM is left alone. All profilers of a process share one guard.

The three ways to stand in front of SIGTERM. Which one is used depends on the job's handler, and on the thread.

Where the job has no handler, ours is a one-shot, and `sigterm_timer` ends the job if ours cannot run.

A socket that a native signal handler and the timer's process write to, and a thread that reads it.

A forked child inherits both the handler and the socket. The kernel stamps each message with its sender, so a child's
signal is never taken for ours.
"""

import contextlib
import faulthandler
import functools
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from signal import SIGTERM
from types import FrameType
from typing import Any, Protocol

from profiler.capture.guard import Undo, patch
from profiler.capture.private import sigterm_timer
from profiler.capture.private.signals import (
    ONE_SHOT,
    Action,
    now_or_later,
    python_handler,
    set_both_handlers,
    set_python_handler,
    swap_action,
)
from profiler.capture.private.threads import Deadline, on_main_thread, start_thread
from profiler.common.helper_process import HelperProcess
from profiler.common.logs import log

_CREDENTIALS = struct.Struct("iII")


class SigtermSocket:
    """`on_message` is also told whether the sender is the timer. Raises OSError if that cannot be started."""

    def __init__(self, on_message: Callable[[bytes, bool], None], timer_seconds: float | None) -> None:
        self._reader, self._writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._reader.setblocking(True)
        self._writer.setblocking(False)
        self._owner, self._timer = os.getpid(), None
        if timer_seconds is not None:
            arguments = ["-I", "-S", sigterm_timer.__file__, str(self._owner), str(timer_seconds)]
            self._timer = HelperProcess(arguments, self._writer.fileno())
        start_thread("sigterm", self._read, on_message)

    def fileno(self) -> int:
        return self._writer.fileno()

    def start_timer(self) -> None:
        with contextlib.suppress(OSError):
            self._reader.send(sigterm_timer.HAS_COME, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def end_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer:
            timer.kill()
            timer.wait()

    def close(self) -> None:
        self.end_timer()
        if os.getpid() != self._owner:
            self._reader.close()
        else:
            with contextlib.suppress(OSError):
                self._writer.shutdown(socket.SHUT_WR)
        self._writer.close()

    def _read(self, on_message: Callable[[bytes, bool], None]) -> None:
        with self._reader, contextlib.suppress(ConnectionError):
            while True:
                message, stamps, _, _ = self._reader.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
                if not message:
                    return
                sender = _CREDENTIALS.unpack(stamps[0][2])[0] if stamps else 0
                if sender == self._owner or ((timer := self._timer) and sender == timer.pid):
                    on_message(message, sender != self._owner)


# The job is gone at most 10 s after SIGTERM. The worker outlives it, and finishes what has been exported.
SAVE_SECONDS, TIMER_SECONDS = 8.0, 9.0
# At a bad moment for stopping torch's profiler, a fatal signal is sent again a little later.
_RETRY_SECONDS, _MAX_RETRIES = 0.002, 50
Save = Callable[[bool, Deadline], None]


class Guard:
    is_fatal = False
    """Whether the job has left SIGTERM to end it."""
    has_come = False

    @property
    def is_in_place(self) -> bool:
        raise NotImplementedError

    def end(self) -> bool:
        """False if the rest must be done by calling this on the main thread."""
        raise NotImplementedError

    def wait_until_passed_on(self) -> None:
        """A guard on the main thread holds that thread up by itself."""


def install_guard(save: Save, is_bad_moment: Callable[[], bool]) -> Guard | None:
    """None if the signal is ignored, or is handled by native code."""
    handler, native = signal.getsignal(SIGTERM), swap_action(SIGTERM).handler
    is_default = handler == signal.SIG_DFL and not native
    if not is_default and not callable(handler):
        return None
    if not on_main_thread():
        return None if native == _faulthandlers_own() else _OffTheMainThread(save, is_default)
    return _InPlaceOfTheDefault(save, is_bad_moment) if is_default else _BeforeTheJobsHandler(save, handler)


class _BeforeTheJobsHandler(Guard):
    """The job's handler decides whether it ends, and when."""

    def __init__(self, save: Save, jobs_handler: Any) -> None:
        self._save, self._jobs_handler, self._handler = save, jobs_handler, self._on_signal
        set_python_handler(SIGTERM, self._handler)

    @property
    def is_in_place(self) -> bool:
        return python_handler(SIGTERM) is self._handler

    def end(self) -> bool:
        if self.is_in_place and on_main_thread():
            set_python_handler(SIGTERM, self._jobs_handler)
        return not self.is_in_place

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        def save_and_pass_on() -> None:
            try:
                self._save(False, Deadline(SAVE_SECONDS))
            finally:
                self.has_come = False
            self._jobs_handler(number, frame)

        self.has_come = True
        now_or_later(save_and_pass_on)


class _LikeDefault(int):
    """A handler that `signal.getsignal` reports as SIG_DFL, which is 0.

    Code that installs its own handler inside a window then decides what to chain to just as it would have. Python
    alone refers to it, so it is finalised as soon as the job replaces it.
    """

    guard: "_InPlaceOfTheDefault"

    def __call__(self, *_: object) -> None:
        self.guard.on_signal()

    def __del__(self) -> None:
        self.guard.socket.end_timer()


class _InPlaceOfTheDefault(Guard):
    is_fatal = True

    def __init__(self, save: Save, is_bad_moment: Callable[[], bool]) -> None:
        self._save, self._is_bad_moment, self._retries = save, is_bad_moment, 0
        self._deadline: Deadline | None = None
        self._is_saving = False
        self._action = Action()
        self.socket = SigtermSocket(self._on_message, TIMER_SECONDS)
        handler = _LikeDefault()
        handler.guard = self
        self._action = set_both_handlers(SIGTERM, handler)
        self._action.flags |= ONE_SHOT
        swap_action(SIGTERM, self._action)
        # This only tells us sooner, while the main thread is in native code. An event loop may have it, or take it.
        if (taken := signal.set_wakeup_fd(self.socket.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)

    @property
    def is_in_place(self) -> bool:
        return getattr(python_handler(SIGTERM), "guard", None) is self

    def end(self) -> bool:
        self.socket.end_timer()
        is_ours = self.is_in_place and swap_action(SIGTERM).handler in (self._action.handler, None)
        if not on_main_thread():
            if is_ours:
                swap_action(SIGTERM, Action())
            return False
        # A native handler of the job's may pass the signal on to ours. Ours then stays, and does what the default does.
        if is_ours:
            signal.signal(SIGTERM, signal.SIG_DFL)
        if (current := signal.set_wakeup_fd(-1)) != self.socket.fileno():
            signal.set_wakeup_fd(current)
        self.socket.close()
        return True

    def on_signal(self) -> None:
        deadline = self._note_arrival()
        if self._is_saving:
            return
        if self._retries < _MAX_RETRIES and self._is_bad_moment():
            self._retries += 1
            start_thread("sigterm-retry", _send_again)
            return
        self._is_saving = True
        now_or_later(lambda: self._save_and_die(deadline))

    def _on_message(self, message: bytes, is_from_timer: bool) -> None:
        if is_from_timer and message == sigterm_timer.TIME_IS_UP:
            self._action = Action()  # The timer's signal must find the default action.
            swap_action(SIGTERM, self._action)
        elif is_from_timer and not (self.has_come or _has_fired()):
            self.socket.end_timer()  # Native code has removed our handler.
        elif (is_from_timer or SIGTERM in message) and self.is_in_place:
            self._note_arrival()

    def _note_arrival(self) -> Deadline:
        """A scheduler and a launcher often both send it, so the one-shot is set again."""
        self.has_come, self._deadline = True, self._deadline or Deadline(SAVE_SECONDS)
        self.socket.start_timer()
        if self._deadline.left and not swap_action(SIGTERM).handler:
            swap_action(SIGTERM, self._action)
        return self._deadline

    def _save_and_die(self, deadline: Deadline) -> None:
        try:
            self._save(True, deadline)
        finally:
            signal.signal(SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), SIGTERM)
            self.has_come = False  # The first process of a container outlives that.


class _OffTheMainThread(Guard):
    """Python installs no handler from another thread. faulthandler does, and what it writes is news of the signal."""

    def __init__(self, save: Save, is_fatal: bool) -> None:
        self._save, self.is_fatal, self._is_passed_on = save, is_fatal, threading.Event()
        self._socket = SigtermSocket(self._on_message, TIMER_SECONDS if is_fatal else None)
        # Reading the stacks of other threads, which go on running, would crash.
        faulthandler.register(SIGTERM, self._socket.fileno(), all_threads=False)
        self._is_registered = True
        self._action = swap_action(SIGTERM)
        if is_fatal:
            self._action.flags |= ONE_SHOT
            swap_action(SIGTERM, self._action)

    @property
    def is_in_place(self) -> bool:
        return self._is_registered and swap_action(SIGTERM).handler == self._action.handler

    def end(self) -> bool:
        self._socket.end_timer()
        if self._is_registered:
            self._is_registered = False
            current = swap_action(SIGTERM)
            faulthandler.unregister(SIGTERM)
            if current.handler not in (self._action.handler, None):
                swap_action(SIGTERM, current)  # The job has installed a handler since, which that has just removed.
        self._socket.close()
        return True

    def wait_until_passed_on(self) -> None:
        if self.has_come or (self.is_fatal and self._is_registered and _has_fired()):
            self._is_passed_on.wait(2 * TIMER_SECONDS)

    def _on_message(self, _message: bytes, is_from_timer: bool) -> None:
        if is_from_timer and not (self.has_come or _has_fired()):
            self._socket.end_timer()  # The job has removed our handler.
        elif not (self.has_come or self._is_passed_on.is_set()):
            self.has_come = True
            self._socket.start_timer()
            swap_action(SIGTERM, self._action)
            try:
                self._save(self.is_fatal, Deadline(SAVE_SECONDS))
            finally:
                self.end()
                os.kill(os.getpid(), SIGTERM)
                self.has_come = False
                self._is_passed_on.set()


def _send_again() -> None:
    time.sleep(_RETRY_SECONDS)
    os.kill(os.getpid(), SIGTERM)


def _has_fired() -> bool:
    action = swap_action(SIGTERM)
    return not action.handler and bool(action.flags & ONE_SHOT)


def _faulthandlers_own() -> int | None:
    """The native handler that faulthandler installs, read from a signal that programs leave alone."""
    with contextlib.ExitStack() as undo:
        faulthandler.register(signal.SIGRTMAX, 2)
        undo.callback(faulthandler.unregister, signal.SIGRTMAX)
        return swap_action(signal.SIGRTMAX).handler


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
