"""Handlers for `dynamic_param.signal`. Each function returns what puts the earlier handler back."""

import signal
from collections.abc import Callable
from typing import Any

from profiler.capture.process.threads import on_main_thread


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
