"""Put Python's signal handlers off while the main thread is in the middle of our own work."""

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator

from profiler.capture.process.guard import callers_of_signal_handlers
from profiler.capture.process.native_handlers import python_handler, set_python_handler
from profiler.capture.process.threads import on_main_thread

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
