"""Hands events to the user's callbacks. Each has a thread of its own, so none can hold up the job or another."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from profiler.capture.private.threads import start_thread
from profiler.common.logs import log

_MAX_WAITING = 100
_CLOSING_SECONDS = 2.0


@dataclass(frozen=True)
class Event:
    kind: Literal["slow_step", "slowdown", "hang", "memory_growth", "capture"]
    rank: int
    step: int
    message: str
    where: str | None = None
    paths: tuple[str, ...] = ()
    """Of a capture."""


class _Subscriber:
    def __init__(self, callback: Callable[[Event], object]) -> None:
        self._callback = callback
        self.waiting: queue.Queue[Event | None] = queue.Queue(_MAX_WAITING)
        self.thread = start_thread("events", self._run)

    def _run(self) -> None:
        has_failed = False
        while event := self.waiting.get():
            try:
                self._callback(event)
            except BaseException:
                if not has_failed:
                    log.warning("A callback given to on_event() raised. The job goes on.", exc_info=True)
                has_failed = True


class Events:
    def __init__(self) -> None:
        self._callbacks: list[Callable[[Event], object]] = []
        self._subscribers: list[_Subscriber] | None = None

    def add(self, callback: Callable[[Event], object]) -> None:
        self._callbacks.append(callback)
        if self._subscribers is not None:
            self._subscribers.append(_Subscriber(callback))

    def open(self) -> None:
        self._subscribers = self._subscribers or list(map(_Subscriber, self._callbacks))

    def send(self, event: Event | None) -> None:
        for subscriber in self._subscribers or ():
            with contextlib.suppress(queue.Full):
                subscriber.waiting.put_nowait(event)

    def close(self) -> None:
        """Gives the callbacks a moment for the last events, such as the job's last capture."""
        self.send(None)
        subscribers, self._subscribers, until = self._subscribers or [], None, time.monotonic() + _CLOSING_SECONDS
        for subscriber in subscribers:
            if subscriber.thread is not threading.current_thread():
                subscriber.thread.join(max(until - time.monotonic(), 0))
