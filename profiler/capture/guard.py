"""
Replace an attribute of a class or a module, and put it back.

The guard that stands where the job's code calls ours, so that no error of ours reaches the job.

Probes, trainer callbacks, the garbage collector's callback, the import hook and our threads all go through it.
"""

import contextlib
import functools
import signal
import threading
import traceback
from collections.abc import Callable
from typing import Any

from profiler.common.errors import ProfilerError, describe
from profiler.common.logs import log

Reporter = Callable[[str, str], None]
"""It is given a message, and a cause by which it can tell that it has had that message before."""
reporters: list[Reporter] = []
"""One for each running profiler. The latest is told of faults, so that `strict` and `profiler status` have them."""
callers_of_signal_handlers: list[Callable[..., None]] = []
"""Our functions that call a handler of the job's, after its signal has been put off."""


class Guard:
    """For one activity, such as "Timing the forward pass". Its first error is logged, and turns it off."""

    def __init__(self, activity: str) -> None:
        self.is_on = True
        self._activity = activity
        self._first_fault = threading.Lock()

    def run(self, action: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        if self.is_on:
            try:
                action(*args, **kwargs)
            except Exception as error:
                self.turn_off(error)

    def turn_off(self, error: Exception) -> None:
        """Call this while handling the error. One that is meant for the job is raised again."""
        if is_meant_for_the_job(error):
            raise error
        self.is_on = False
        if not self._first_fault.acquire(blocking=False):
            return
        # The job may be at its recursion limit, or may have replaced the logging module's handlers.
        with contextlib.suppress(Exception):
            log.debug("%s failed.", self._activity, exc_info=error)
            message = f"{self._activity} failed: {describe(error)}. That is turned off, and the job goes on."
            if reporters:
                reporters[-1](message, self._activity)
            else:
                log.warning("%s", message)


def is_meant_for_the_job(error: Exception) -> bool:
    """The job has asked for it with `strict`, or its own signal handler has raised it while our code was running."""
    if isinstance(error, ProfilerError) and error.is_for_the_job:
        return True
    handlers = [*filter(callable, map(signal.getsignal, signal.valid_signals())), *callers_of_signal_handlers]
    codes = set(map(_code_of, handlers))
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


Undo = Callable[[], None]
_ABSENT = object()


def patch(owner: object, name: str, replacement: Any) -> Undo:
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)

    def undo() -> None:
        # If other code has wrapped ours since, removing ours would remove theirs too. Ours then stays below it.
        if vars(owner).get(name) is not replacement:
            return
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    return undo
