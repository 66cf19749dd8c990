"""Our threads in the job: starting them unseen, a hook for the end of one, and limits on waiting for one.

Torch crashes if a recording is stopped from another thread (https://github.com/pytorch/pytorch/issues/64795), so a
thread that ends must stop its own.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from profiler.capture.process.guard import Guard

T = TypeVar("T")
_threading: Any = threading


class _OwnThread(threading.Thread):
    pass


class _JobsThreads(dict[object, threading.Thread]):
    """Stands in for a table of the threading module, so that `enumerate()` and `active_count()` leave ours out.

    A script may join every thread that it finds there, or wait until it is alone. Looking a thread up works as before.
    """

    def values(self) -> Any:
        return [thread for thread in list(super().values()) if not isinstance(thread, _OwnThread)]

    def __len__(self) -> int:
        return len(self.values())


def start_thread(name: str, target: Callable[..., object], *arguments: Any) -> threading.Thread:
    """Raises RuntimeError while Python is exiting, since it then starts no thread."""
    if not isinstance(_threading._active, _JobsThreads):
        with _threading._active_limbo_lock:
            _threading._active = _JobsThreads(_threading._active)
            _threading._limbo = _JobsThreads(_threading._limbo)
    guard = Guard(f"The profiler's {name} thread")
    thread = _OwnThread(target=guard.run, args=(target, *arguments), name=f"profiler-{name}", daemon=True)
    thread.start()
    return thread


def all_threads() -> list[threading.Thread]:
    """The job's and ours."""
    return list(dict.values(_threading._active))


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

    start_thread("bounded-call", run).join(seconds)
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
