"""Install signal handlers without disturbing the job's, and put handlers off while we are in the middle of our work.

A signal has two handlers: the one in Python's table, and the native one that the kernel calls. `signal.signal` replaces
both. That would remove a native handler of the job's, such as `faulthandler.register` installs. So this file also
uses C's `sigaction`.
"""

import _signal
import contextlib
import ctypes
import functools
import signal
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from profiler.capture.guard import Undo, callers_of_signal_handlers
from profiler.capture.private.threads import on_main_thread

ONE_SHOT = 0x80000000
"""C's SA_RESETHAND: the kernel puts the default action back as it delivers the signal."""
# The signals for which jobs usually have handlers, other than SIGTERM.
_INTERRUPTS = (
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGCHLD,
)

_DeferredCalls = list[Callable[[], object]]

_sigaction = ctypes.PyDLL(None).sigaction
_deferred_calls: _DeferredCalls | None = None
"""The calls of handlers that wait for the innermost `deferring_signals` block to end. None outside such a block."""


# Python's handler and the native one


class SigAction(ctypes.Structure):
    """C's `struct sigaction`. A new one is the default action."""

    _fields_ = [
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    ]


def swap_action(number: int, new: SigAction | None = None) -> SigAction:
    """Return a signal's native action, and replace it with `new` if that is given. This works on any thread."""
    old = SigAction()
    new_pointer = None if new is None else ctypes.byref(new)
    _sigaction(number, new_pointer, ctypes.byref(old))
    return old


def python_handler(number: int) -> Any:
    """Return the very object in Python's table. The public `signal.getsignal` turns an integer into a constant."""
    return _signal.getsignal(number)


def set_python_handler(number: int, handler: Callable[..., object]) -> None:
    """Replace one Python handler with another, and leave the native action as it is. Call this on the main thread."""
    action = swap_action(number)
    _signal.signal(number, handler)
    swap_action(number, action)


def set_both_handlers(number: int, handler: Callable[..., object]) -> SigAction:
    """Install a handler as `signal.signal` does, and return the new native action.

    The public function would take a handler that is also an integer for a constant.
    """
    _signal.signal(number, handler)
    return swap_action(number)


# Putting handlers off


@contextlib.contextmanager
def deferring_signals(interrupts: bool = False) -> Iterator[None]:
    """Have our handler of SIGTERM wait until the block is over. This does nothing off the main thread.

    With `interrupts`, the job's handlers of the usual signals wait too. If one of them raised while torch's profiler
    was stopping, torch would drop its result.
    """
    global _deferred_calls
    if not on_main_thread():
        yield
        return
    calls: _DeferredCalls = []
    outer_calls = _deferred_calls
    _deferred_calls = calls
    try:
        with _collecting_calls(_INTERRUPTS if interrupts else (), calls):
            yield
    finally:
        _deferred_calls = outer_calls
        for call in calls:
            run_or_defer(call)


@contextlib.contextmanager
def deferring_child_signal() -> Iterator[None]:
    """Have the job's handler of SIGCHLD wait until the block is over, while SIGTERM and Ctrl-C may still end it.

    Torch's handler of SIGCHLD raises when a DataLoader worker dies.
    """
    calls: _DeferredCalls = []
    numbers = [signal.SIGCHLD] if on_main_thread() else []
    try:
        with _collecting_calls(numbers, calls):
            yield
    finally:
        for call in calls:
            run_or_defer(call)


def run_or_defer(action: Callable[[], object]) -> None:
    """Run a signal handler's work at once or, inside a `deferring_signals` block, when that block is over."""
    if _deferred_calls is None:
        action()
    else:
        _deferred_calls.append(action)


callers_of_signal_handlers.append(run_or_defer)


@contextlib.contextmanager
def _collecting_calls(numbers: Iterable[int], calls: _DeferredCalls) -> Iterator[None]:
    """Keep the job's handlers of these signals from running in the block, and add each call that is due to `calls`."""
    job_handlers = {}
    for number in numbers:
        handler = python_handler(number)
        if callable(handler):
            job_handlers[number] = handler

    def collect(number: int, frame: FrameType | None) -> None:
        calls.append(functools.partial(job_handlers[number], number, frame))

    for number in job_handlers:
        set_python_handler(number, collect)
    try:
        yield
    finally:
        for number, handler in job_handlers.items():
            set_python_handler(number, handler)


# The signal that asks for a capture, which is `dynamic_param.signal`


def install_signal_handler(name: str, action: Callable[[], None]) -> Undo:
    """Install a handler that runs `action`, and then the job's own handler if it has one.

    Call this on the main thread. The result puts the earlier handler back.
    """
    number = signal.Signals[name]
    previous = signal.getsignal(number)

    def handler(*arguments: Any) -> None:
        action()
        if callable(previous):
            previous(*arguments)

    def undo() -> None:
        if on_main_thread() and signal.getsignal(number) is handler:
            signal.signal(number, signal.SIG_DFL if previous is None else previous)

    signal.signal(number, handler)
    return undo


def absorb_signal(name: str | None) -> Undo:
    """Install a handler that does nothing, if the signal has its default action. The result removes it again.

    The signal may be sent to all of a job's processes, and must not end those that do not listen for it.
    """
    if name is None or not on_main_thread() or signal.getsignal(signal.Signals[name]) != signal.SIG_DFL:
        return lambda: None
    return install_signal_handler(name, lambda: None)
