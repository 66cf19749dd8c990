"""Hold SIGTERM back while a capture exists only in memory, and then let the job end just as it would have.

At all other times SIGTERM is left alone. All profilers of a process share one interceptor, which stands in front of the
signal. There are three kinds, and which one is used depends on the job's handler and on the thread:

- `_BeforeJobHandler`, on the main thread of a job that has a Python handler of its own.
- `_InPlaceOfDefault`, on the main thread of a job that has no handler.
- `_OffMainThread`, on any other thread.

Where the job has no handler, ours is a one-shot, and the program sigterm_timer.py ends the job if ours cannot run.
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
    SigAction,
    python_handler,
    run_or_defer,
    set_both_handlers,
    set_python_handler,
    swap_action,
)
from profiler.capture.private.threads import Deadline, on_main_thread, start_thread
from profiler.common.helper_process import HelperProcess
from profiler.common.logs import log

# The job is gone at most 10 s after SIGTERM. The worker outlives it, and finishes what has been exported.
SAVE_SECONDS = 8.0
"""How long the captures may take to save."""
TIMER_SECONDS = 9.0
"""How long after SIGTERM the timer ends a job that is still there."""
# A thread that waits for another to pass the signal on gives up after this many times the timer's limit.
_PASS_ON_WAIT_FACTOR = 2
# At a bad moment for stopping torch's profiler, a fatal signal is sent again a little later.
_RETRY_SECONDS = 0.002
_MAX_RETRIES = 50
_MAX_MESSAGE_BYTES = 4096
_STANDARD_ERROR = 2
# C's `struct ucred`: the process, user and group that have sent a message.
_CREDENTIALS = struct.Struct("iII")

_lock = threading.RLock()
_savers: list["Saver"] = []
_interceptor: "_Interceptor | None" = None
_half_removed: list["_Interceptor"] = []
"""The interceptors whose removal only the main thread can finish."""
_faulthandler_patches: list[Undo] = []


class Saver(Protocol):
    """Something that has a capture in memory, which must be saved before SIGTERM takes effect."""

    def save_before_sigterm(self, is_fatal: bool, deadline: Deadline) -> None:
        """Save what can be saved by the deadline. `is_fatal` says that the job has no handler of its own."""

    def is_bad_moment_to_save(self) -> bool:
        """Return whether it is unsafe to stop torch's profiler at the point where the signal has stopped the job."""


def hold_back(saver: Saver) -> None:
    """Have `saver` save its capture before SIGTERM takes effect, until it is released."""
    global _interceptor
    with _lock:
        if saver not in _savers:
            _savers.append(saver)
        # The job may have installed a handler since the last window, and so have displaced ours.
        if _interceptor and _interceptor.is_in_place:
            return
        _remove_interceptor()
        try:
            _interceptor = _install_interceptor()
            _faulthandler_patches.append(patch(faulthandler, "register", _wrap_register(faulthandler.register)))
        except (OSError, RuntimeError):
            log.debug("SIGTERM is left alone, since its timer could not be started.", exc_info=True)


def release(saver: Saver, is_safe: Callable[[], bool] = lambda: True) -> bool:
    """Stop holding SIGTERM back for `saver`, if `is_safe` agrees and the signal has not arrived.

    This works on any thread. It returns whether that is done. If not, it must be called again on the main thread.
    """
    with _lock:
        if saver in _savers and is_safe() and not is_held_back():
            _savers.remove(saver)
        if not _savers:
            _remove_interceptor()
        return saver not in _savers and not _half_removed


def is_held_back() -> bool:
    """Return whether SIGTERM has arrived, and is being held back at this moment."""
    interceptor = _interceptor  # Another thread may remove it meanwhile.
    return interceptor is not None and interceptor.has_arrived


def is_fatal() -> bool:
    """Return whether SIGTERM is intercepted for a job that has no handler of its own, and so would die of it."""
    interceptor = _interceptor
    return interceptor is not None and interceptor.is_fatal


def wait_until_passed_on() -> None:
    """Block while SIGTERM is held back for another thread's window, so that the job neither runs on nor exits."""
    interceptor = _interceptor
    if interceptor:
        interceptor.wait_until_passed_on()


def block_for_fork() -> bool:
    """Block SIGTERM on this thread if it is intercepted, and return whether the caller must unblock it after the fork.

    A child that is terminated at once would otherwise get the signal while it still has our handler, and would survive.
    """
    if _interceptor is None and not _half_removed:
        return False
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, {SIGTERM})
    return SIGTERM not in blocked_before


def leave_in_child() -> None:
    """Give SIGTERM back to the job in the child of a fork, which has no capture to save."""
    global _lock
    _lock = threading.RLock()
    _savers.clear()
    _remove_interceptor()


def _install_interceptor() -> "_Interceptor | None":
    """Install the interceptor that suits the job, or return None if it ignores SIGTERM or handles it in native code."""
    job_handler = signal.getsignal(SIGTERM)
    native_handler = swap_action(SIGTERM).handler
    has_default_action = job_handler == signal.SIG_DFL and not native_handler
    if not has_default_action and not callable(job_handler):
        return None
    if not on_main_thread():
        if native_handler == _native_handler_of_faulthandler():
            return None
        return _OffMainThread(is_fatal=has_default_action)
    if has_default_action:
        return _InPlaceOfDefault()
    return _BeforeJobHandler(job_handler)


def _remove_interceptor() -> None:
    """Remove the interceptor, and finish removing earlier ones, as far as this thread can."""
    global _interceptor
    while _faulthandler_patches:
        undo = _faulthandler_patches.pop()
        undo()
    interceptors = list(_half_removed)
    if _interceptor:
        interceptors.append(_interceptor)
    _interceptor = None
    unfinished = []
    for interceptor in interceptors:
        if not interceptor.remove():
            unfinished.append(interceptor)
    _half_removed[:] = unfinished


def _wrap_register(register: Callable[..., None]) -> Callable[..., None]:
    """Return a `faulthandler.register` that removes our interceptor before it registers SIGTERM.

    faulthandler would otherwise keep our handler for good, as the one to pass the signal on to.
    """

    @functools.wraps(register)
    def wrapper(signum: int, *args: Any, **kwargs: Any) -> None:
        if signum == SIGTERM:
            with _lock:
                _remove_interceptor()
        register(signum, *args, **kwargs)

    return wrapper


def _save_captures(is_fatal: bool, deadline: Deadline) -> None:
    # The latest saver goes first, since only that one can still be recording.
    for saver in _savers[::-1]:
        saver.save_before_sigterm(is_fatal, deadline)


def _is_bad_moment_to_save() -> bool:
    return any(saver.is_bad_moment_to_save() for saver in _savers)


# The interceptors


class _Interceptor:
    """A way to stand in front of SIGTERM. Making one installs it."""

    is_fatal = False
    """Whether the job has left SIGTERM to end it."""
    has_arrived = False
    """Whether the signal has arrived, and has yet to be passed on."""

    @property
    def is_in_place(self) -> bool:
        """Whether our handler is still the one that gets the signal."""
        raise NotImplementedError

    def remove(self) -> bool:
        """Give the signal back to the job. Return False if the rest must be done by calling this on the main thread."""
        raise NotImplementedError

    def wait_until_passed_on(self) -> None:
        """Block while the signal is held back. A handler on the main thread holds that thread up by itself."""


class _BeforeJobHandler(_Interceptor):
    """Saves the captures, and then calls the job's own handler, which decides whether the job ends, and when."""

    def __init__(self, job_handler: Any) -> None:
        self._job_handler = job_handler
        # Each look-up of a method makes a new object, so we keep the one that is installed, to recognise it later.
        self._handler = self._on_signal
        set_python_handler(SIGTERM, self._handler)

    @property
    def is_in_place(self) -> bool:
        return python_handler(SIGTERM) is self._handler

    def remove(self) -> bool:
        if self.is_in_place and on_main_thread():
            set_python_handler(SIGTERM, self._job_handler)
        return not self.is_in_place

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        def save_and_pass_on() -> None:
            try:
                _save_captures(is_fatal=False, deadline=Deadline(SAVE_SECONDS))
            finally:
                self.has_arrived = False
            self._job_handler(number, frame)

        self.has_arrived = True
        run_or_defer(save_and_pass_on)


class _HandlerLikeDefault(int):
    """A handler that `signal.getsignal` reports as SIG_DFL, which is 0.

    Code that installs its own handler inside a window then decides what to chain to just as it would have. Only
    Python's table of handlers refers to this object, so it is finalised as soon as the job replaces it.
    """

    interceptor: "_InPlaceOfDefault"

    def __call__(self, *_: object) -> None:
        self.interceptor.on_signal()

    def __del__(self) -> None:
        self.interceptor.socket.end_timer()


class _InPlaceOfDefault(_Interceptor):
    """Saves the captures, and then ends the job with SIGTERM's default action."""

    is_fatal = True

    def __init__(self) -> None:
        self._retries = 0
        self._deadline: Deadline | None = None
        self._is_saving = False
        self._action = SigAction()
        self.socket = _SigtermSocket(self._on_message, TIMER_SECONDS)
        handler = _HandlerLikeDefault()
        handler.interceptor = self
        self._action = set_both_handlers(SIGTERM, handler)
        self._action.flags |= ONE_SHOT
        swap_action(SIGTERM, self._action)
        # The wakeup descriptor only tells us sooner, while the main thread is in native code. An event loop may have
        # set its own, which then stays, or may set one later.
        job_wakeup_fd = signal.set_wakeup_fd(self.socket.fileno(), warn_on_full_buffer=False)
        if job_wakeup_fd != -1:
            signal.set_wakeup_fd(job_wakeup_fd)

    @property
    def is_in_place(self) -> bool:
        return getattr(python_handler(SIGTERM), "interceptor", None) is self

    def remove(self) -> bool:
        self.socket.end_timer()
        has_both_handlers = self.is_in_place and swap_action(SIGTERM).handler in (self._action.handler, None)
        if not on_main_thread():
            if has_both_handlers:
                swap_action(SIGTERM, SigAction())
            return False
        # A native handler of the job's may pass the signal on to ours. Ours then stays, and does what the default does.
        if has_both_handlers:
            signal.signal(SIGTERM, signal.SIG_DFL)
        wakeup_fd = signal.set_wakeup_fd(-1)
        if wakeup_fd != self.socket.fileno():
            signal.set_wakeup_fd(wakeup_fd)
        self.socket.close()
        return True

    def on_signal(self) -> None:
        """Handle the signal on the main thread."""
        deadline = self._note_arrival()
        if self._is_saving:
            return
        if self._retries < _MAX_RETRIES and _is_bad_moment_to_save():
            self._retries += 1
            start_thread("sigterm-retry", _send_sigterm_again)
            return
        self._is_saving = True
        run_or_defer(lambda: self._save_and_die(deadline))

    def _on_message(self, message: bytes, is_from_timer: bool) -> None:
        """Handle a message from the timer, or the signal numbers that Python writes to the wakeup descriptor."""
        if is_from_timer and message == sigterm_timer.TIME_IS_UP:
            self._action = SigAction()  # The timer's signal must find the default action.
            swap_action(SIGTERM, self._action)
        elif is_from_timer and not (self.has_arrived or _has_one_shot_fired()):
            self.socket.end_timer()  # Native code has removed our handler.
        elif (is_from_timer or SIGTERM in message) and self.is_in_place:
            self._note_arrival()

    def _note_arrival(self) -> Deadline:
        """Start the timer, and return the deadline for saving, which counts from the first signal."""
        deadline = self._deadline or Deadline(SAVE_SECONDS)
        self.has_arrived = True
        self._deadline = deadline
        self.socket.start_timer()
        # A scheduler and a launcher often both send the signal, so the one-shot is set again.
        if self._deadline.left and not swap_action(SIGTERM).handler:
            swap_action(SIGTERM, self._action)
        return self._deadline

    def _save_and_die(self, deadline: Deadline) -> None:
        try:
            _save_captures(is_fatal=True, deadline=deadline)
        finally:
            signal.signal(SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), SIGTERM)
            self.has_arrived = False  # The first process of a container outlives that signal.


class _OffMainThread(_Interceptor):
    """Saves the captures on the socket's thread, and then sends the signal again, to whatever the job had set up.

    Python installs no handler from a thread other than the main one, but faulthandler does. The stack that it writes
    to our socket tells us of the signal.
    """

    def __init__(self, is_fatal: bool) -> None:
        self.is_fatal = is_fatal
        self._is_passed_on = threading.Event()
        self._socket = _SigtermSocket(self._on_message, TIMER_SECONDS if is_fatal else None)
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

    def remove(self) -> bool:
        self._socket.end_timer()
        if self._is_registered:
            self._is_registered = False
            action = swap_action(SIGTERM)
            faulthandler.unregister(SIGTERM)
            # If the job has installed a handler since ours, faulthandler has just removed that one.
            if action.handler not in (self._action.handler, None):
                swap_action(SIGTERM, action)
        self._socket.close()
        return True

    def wait_until_passed_on(self) -> None:
        if self.has_arrived or (self.is_fatal and self._is_registered and _has_one_shot_fired()):
            self._is_passed_on.wait(_PASS_ON_WAIT_FACTOR * TIMER_SECONDS)

    def _on_message(self, _message: bytes, is_from_timer: bool) -> None:
        if is_from_timer and not (self.has_arrived or _has_one_shot_fired()):
            self._socket.end_timer()  # The job has removed our handler.
        elif not (self.has_arrived or self._is_passed_on.is_set()):
            self._save_and_pass_on()

    def _save_and_pass_on(self) -> None:
        self.has_arrived = True
        self._socket.start_timer()
        swap_action(SIGTERM, self._action)  # A second signal must not find the default action.
        try:
            _save_captures(self.is_fatal, Deadline(SAVE_SECONDS))
        finally:
            self.remove()
            os.kill(os.getpid(), SIGTERM)
            self.has_arrived = False
            self._is_passed_on.set()


def _send_sigterm_again() -> None:
    time.sleep(_RETRY_SECONDS)
    os.kill(os.getpid(), SIGTERM)


def _has_one_shot_fired() -> bool:
    """Return whether the kernel has delivered SIGTERM to a one-shot, which clears the handler and leaves the flag."""
    action = swap_action(SIGTERM)
    return not action.handler and bool(action.flags & ONE_SHOT)


def _native_handler_of_faulthandler() -> int | None:
    """Return the address of faulthandler's native handler, which is read from a signal that programs leave alone."""
    faulthandler.register(signal.SIGRTMAX, _STANDARD_ERROR)
    try:
        return swap_action(signal.SIGRTMAX).handler
    finally:
        faulthandler.unregister(signal.SIGRTMAX)


# The socket and the timer


class _SigtermSocket:
    """A socket that a native signal handler and the timer's process write to, with a thread that reads it.

    A forked child inherits both the handler and the socket. The kernel stamps each message with its sender, so a
    child's signal is never taken for ours.
    """

    def __init__(self, on_message: Callable[[bytes, bool], None], timer_seconds: float | None) -> None:
        """Start the thread, and the timer's process unless `timer_seconds` is None. Raise OSError if that cannot start.

        `on_message` is given each message, and whether its sender is the timer.
        """
        self._reader, self._writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._reader.setblocking(True)
        self._writer.setblocking(False)
        self._job_pid = os.getpid()
        self._timer: HelperProcess | None = None
        if timer_seconds is not None:
            arguments = ["-I", "-S", sigterm_timer.__file__, str(self._job_pid), str(timer_seconds)]
            self._timer = HelperProcess(arguments, self._writer.fileno())
        start_thread("sigterm", self._read, on_message)

    def fileno(self) -> int:
        """Return the descriptor for a native handler to write to."""
        return self._writer.fileno()

    def start_timer(self) -> None:
        """Tell the timer that SIGTERM has arrived."""
        with contextlib.suppress(OSError):
            self._reader.send(sigterm_timer.SIGTERM_ARRIVED, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def end_timer(self) -> None:
        timer = self._timer
        self._timer = None
        if timer:
            timer.kill()
            timer.wait()

    def close(self) -> None:
        self.end_timer()
        if os.getpid() == self._job_pid:
            # The reading thread then ends, and closes its side.
            with contextlib.suppress(OSError):
                self._writer.shutdown(socket.SHUT_WR)
        else:
            # A forked child has no such thread, and a shutdown would reach its parent's.
            self._reader.close()
        self._writer.close()

    def _read(self, on_message: Callable[[bytes, bool], None]) -> None:
        with self._reader, contextlib.suppress(ConnectionError):
            while True:
                message, sender_pid = self._receive()
                if not message:
                    return
                if sender_pid == self._job_pid:
                    on_message(message, False)
                elif self._is_timer(sender_pid):
                    on_message(message, True)

    def _receive(self) -> tuple[bytes, int]:
        """Return the next message and the process that has sent it, which is 0 if the kernel does not say."""
        message, ancillary_data, _, _ = self._reader.recvmsg(_MAX_MESSAGE_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size))
        if not (message and ancillary_data):
            return message, 0
        _, _, credentials = ancillary_data[0]
        sender_pid, _, _ = _CREDENTIALS.unpack(credentials)
        return message, sender_pid

    def _is_timer(self, pid: int) -> bool:
        timer = self._timer  # Another thread may end it meanwhile.
        return timer is not None and pid == timer.pid
