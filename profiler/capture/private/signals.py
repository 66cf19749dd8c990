"""
Handlers for `dynamic_param.signal`. Each function returns what puts the earlier handler back.

Put Python's signal handlers off while the main thread is in the middle of our own work.

A signal has two handlers: the one in Python's table, and the native one that the kernel calls.

`signal.signal` replaces both. That would remove a native one of the job's, such as `faulthandler.register` installs.
"""

import _signal
import contextlib
import ctypes
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from profiler.capture.guard import callers_of_signal_handlers
from profiler.capture.private.threads import on_main_thread

# SA_RESETHAND: the kernel puts the default action back as it delivers the signal.
ONE_SHOT = 0x80000000
_sigaction = ctypes.PyDLL(None).sigaction


class Action(ctypes.Structure):
    """C's `struct sigaction`. A new one is the default action."""

    _fields_ = [
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    ]


def swap_action(number: int, new: Action | None = None) -> Action:
    """Returns the action as it was. From any thread."""
    old = Action()
    _sigaction(number, new and ctypes.byref(new), ctypes.byref(old))
    return old


def python_handler(number: int) -> Any:
    """The very object, where `signal.getsignal` turns an integer into a constant."""
    return _signal.getsignal(number)


def set_python_handler(number: int, handler: Any) -> None:
    """In place of another Python function. The native action stays as it is. On the main thread."""
    action = swap_action(number)
    _signal.signal(number, handler)
    swap_action(number, action)


def set_both_handlers(number: int, handler: Any) -> Action:
    """Like `signal.signal`, which would take a handler that is an integer for a constant. Returns the new action."""
    _signal.signal(number, handler)
    return swap_action(number)


_INTERRUPTS = (
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGCHLD,
)
_waiting: list[Callable[[], object]] | None = None


@contextlib.contextmanager
def deferring_signals(interrupts: bool = False) -> Iterator[None]:
    """Our handler of SIGTERM waits until the block is over.

    With `interrupts`, so do the job's handlers of the usual signals. One that raises as torch stops drops its result.
    """
    global _waiting
    if not on_main_thread():
        yield
        return
    waiting: list[Callable[[], object]] = []
    outer, _waiting = _waiting, waiting
    try:
        with _collecting_calls(_INTERRUPTS if interrupts else (), waiting):
            yield
    finally:
        _waiting = outer
        for action in waiting:
            now_or_later(action)


@contextlib.contextmanager
def deferring_child_signal() -> Iterator[None]:
    """For a block that SIGTERM and Ctrl-C may end. Torch's handler of SIGCHLD raises when a DataLoader worker dies."""
    waiting: list[Callable[[], object]] = []
    try:
        with _collecting_calls([signal.SIGCHLD] if on_main_thread() else [], waiting):
            yield
    finally:
        for action in waiting:
            now_or_later(action)


@contextlib.contextmanager
def _collecting_calls(numbers: Iterable[int], waiting: list[Callable[[], object]]) -> Iterator[None]:
    """The job's handlers of these signals are not called. Each call that was due is added to `waiting`."""
    handlers = {number: one for number in numbers if callable(one := python_handler(number))}
    for number in handlers:
        set_python_handler(number, lambda number, frame: waiting.append(lambda: handlers[number](number, frame)))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            set_python_handler(number, handler)


def now_or_later(action: Callable[[], object]) -> None:
    """For a signal handler."""
    if _waiting is None:
        action()
    else:
        _waiting.append(action)


callers_of_signal_handlers.append(now_or_later)


def take_signal(name: str, action: Callable[[], None]) -> Callable[[], None]:
    """Run `action`, and then the job's own handler if it has one. Call this on the main thread."""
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


def absorb_signal(name: str | None) -> Callable[[], None]:
    """The signal may be sent to all of a job's processes. It must not end those that do not listen for it."""
    if name is None or not on_main_thread() or signal.getsignal(signal.Signals[name]) != signal.SIG_DFL:
        return lambda: None
    return take_signal(name, lambda: None)
