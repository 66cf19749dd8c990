"""Which thread this is, a hook for the end of one, and limits on waiting for one.

Torch crashes if a recording is stopped from another thread (https://github.com/pytorch/pytorch/issues/64795), so a
thread that ends must stop its own.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class AtThreadExit:
    """Kept in thread-local storage, it is finalised on its own thread as that thread ends."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._owner = (os.getpid(), threading.get_ident())

    def __del__(
        self, getpid: Callable[[], int] = os.getpid, get_ident: Callable[[], int] = threading.get_ident
    ) -> None:
        # The defaults keep these reachable while the interpreter shuts down.
        if self._owner == (getpid(), get_ident()):
            self._action()


def within(seconds: float, action: Callable[[], T]) -> T:
    """Run `action` on a thread of its own. Raises TimeoutError if it takes longer, and leaves that thread behind."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="profiler-bounded-call", daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._at = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return min(max(self._at - time.monotonic(), 0), threading.TIMEOUT_MAX)


def kernel_id(thread: threading.Thread) -> int:
    """After a fork, Python keeps the parent's id for the main thread."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id or 0
