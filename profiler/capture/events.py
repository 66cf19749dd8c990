"""Hands events to the callbacks that were given to `Profiler.on_event`.

Each callback has a thread of its own, so that none can hold up the job or another callback.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from profiler.capture.private.threads import start_thread
from profiler.common.logs import log

# A callback that has fallen this many events behind misses further ones.
_MAX_QUEUED_EVENTS = 100
# How long stop() waits for all callbacks together.
_CLOSING_SECONDS = 2.0


@dataclass(frozen=True)
class Event:
    """Something that has happened on this rank. Checkpoints can hold one, so its module and fields must stay."""

    kind: Literal["slow_step", "slowdown", "hang", "memory_growth", "capture"]
    rank: int
    step: int
    message: str
    where: str | None = None
    """The place in the user's code, if it is known."""
    paths: tuple[str, ...] = ()
    """The files of a capture."""


class Events:
    """A profiler's callbacks. They are kept across stop() and start(), but have threads only while it runs."""

    def __init__(self) -> None:
        self._callbacks: list[Callable[[Event], object]] = []
        self._subscribers: list[_Subscriber] | None = None
        """None unless this is open."""

    def add(self, callback: Callable[[Event], object]) -> None:
        self._callbacks.append(callback)
        if self._subscribers is not None:
            self._subscribers.append(_Subscriber(callback))

    def open(self) -> None:
        """Start a thread for each callback, unless they are running."""
        if not self._subscribers:
            self._subscribers = [_Subscriber(callback) for callback in self._callbacks]

    def send(self, event: Event | None) -> None:
        """Queue the event for each callback, without waiting for room. None tells their threads to end."""
        for subscriber in self._subscribers or ():
            with contextlib.suppress(queue.Full):
                subscriber.queue.put_nowait(event)

    def close(self) -> None:
        """End the threads, and give the callbacks a moment for the last events, such as the job's last capture."""
        self.send(None)
        subscribers = self._subscribers or []
        self._subscribers = None
        deadline = time.monotonic() + _CLOSING_SECONDS
        for subscriber in subscribers:
            # A callback may itself have called stop().
            if subscriber.thread is not threading.current_thread():
                subscriber.thread.join(max(deadline - time.monotonic(), 0))


class _Subscriber:
    """One callback, with its queue and its thread."""

    def __init__(self, callback: Callable[[Event], object]) -> None:
        self._callback = callback
        self.queue: queue.Queue[Event | None] = queue.Queue(_MAX_QUEUED_EVENTS)
        # A process that the callback starts would inherit blocked signals.
        self.thread = start_thread("events", self._run, blocks_signals=False)

    def _run(self) -> None:
        has_failed = False
        while event := self.queue.get():
            try:
                self._callback(event)
            except BaseException:
                if not has_failed:
                    log.warning("A callback given to on_event() raised. The job goes on.", exc_info=True)
                has_failed = True
