"""The two tools with which our code enters the job safely.

A `Guard` stands wherever the job's code calls ours, so that no error of ours reaches the job. Probes, trainer
callbacks, the garbage collector's callback, the import hook and our threads all go through one. `patch` replaces an
attribute of a class or a module in a way that can be undone.
"""

import contextlib
import functools
import signal
import threading
import traceback
from collections.abc import Callable
from types import CodeType

from profiler.common.errors import ProfilerError, describe
from profiler.common.logs import log

Undo = Callable[[], None]
"""A function that takes back a patch or a subscription."""
Reporter = Callable[[str, str], None]
"""A function that is given a fault's message, and a cause by which it can tell that it has had that fault before."""

_ABSENT = object()

reporters: list[Reporter] = []
"""Each running profiler adds one. The latest is told of faults, so that `strict` and `profiler status` have them."""
callers_of_signal_handlers: list[Callable[..., None]] = []
"""Our functions that call a signal handler of the job's, after its signal has been put off."""


class Guard:
    """Protects the job from one activity, such as "Timing the forward pass". Its first error turns it off."""

    def __init__(self, activity: str) -> None:
        self.is_on = True
        self._activity = activity
        self._first_fault = threading.Lock()
        """The first thread to fail takes this lock and keeps it, so that the fault is reported once."""

    def run(self, action: Callable[..., object], *args: object, **kwargs: object) -> None:
        """Call `action`, unless the activity has been turned off."""
        if self.is_on:
            try:
                action(*args, **kwargs)
            except Exception as error:
                self.turn_off(error)

    def turn_off(self, error: Exception) -> None:
        """Turn the activity off and report the error, or raise it again if it is meant for the job.

        Call this while handling the error.
        """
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
    """Return whether an error must reach the job, although it came out of our code.

    It must if the job has asked for it with `strict`, or if the job's own signal handler raised it while our code ran.
    """
    if isinstance(error, ProfilerError) and error.is_for_the_job:
        return True
    installed_handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    handler_codes = set(map(_code_of, [*installed_handlers, *callers_of_signal_handlers]))
    return any(frame.f_code in handler_codes for frame, _ in traceback.walk_tb(error.__traceback__))


def patch(owner: object, name: str, replacement: object) -> Undo:
    """Replace an attribute of a class or a module, and return the function that puts it back."""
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


def _code_of(handler: Callable[..., object]) -> CodeType | None:
    """Return the code that runs when a function, a partial or a callable object is called. None if it is native."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
