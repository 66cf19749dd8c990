"""For the monitor, note what the flight recorder leaves out on gloo: sends, receives, and Python's waits."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch.distributed as dist

from profiler.capture.probes.places import RECEIVE, SEND, WORK_WAIT
from profiler.capture.torch_compat.compiling import is_compiling
from profiler.capture.torch_compat.process_groups import gloo_groups
from profiler.store.flight_entries import message_call
from profiler.store.journal import THREAD
from profiler.store.monitor_record import Call

_MOST_WAITS, _MOST_MESSAGES, _MOST_OPEN = 8192, 4096, 1024
_Message = tuple[float, str, str, int]


class PeerWaits:
    def __init__(self, words: memoryview, rank: int) -> None:
        self.waits: deque[tuple[int, int]] = deque(maxlen=_MOST_WAITS)
        """Start and end, in monotonic nanoseconds."""
        self._words, self._rank = words, rank
        self._messages: deque[_Message] = deque(maxlen=_MOST_MESSAGES)
        self._open: dict[int, _Message] = {}
        self._awaited: _Message | None = None
        self._subscriptions = contextlib.ExitStack()
        if gloo_groups():
            self._subscriptions.callback(SEND.subscribe(functools.partial(self._note_message, "send")))
            self._subscriptions.callback(RECEIVE.subscribe(functools.partial(self._note_message, "recv")))
            self._subscriptions.callback(WORK_WAIT.subscribe(self._time_wait))

    def close(self) -> None:
        self._subscriptions.close()

    def messages(self) -> tuple[list[Call], bool]:
        """Also returns whether earlier ones are lost."""
        messages = self._messages.copy()
        return list(map(self._call, messages)), len(messages) == _MOST_MESSAGES

    def _call(self, message: _Message) -> Call:
        at, group, operation, peer = message
        return message_call(at, group, group, operation, self._rank, peer, message is self._awaited)

    def _note_message(self, name: str, method: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return method(group, *args, **kwargs)
        at, work = time.monotonic(), method(group, *args, **kwargs)
        with contextlib.suppress(Exception):
            if args[0][0].is_cpu:
                if len(self._open) >= _MOST_OPEN:
                    self._open.clear()
                self._open[id(work)] = message = (at, group.group_name, name, dist.get_global_rank(group, args[1]))
                self._messages.append(message)
        return work

    def _time_wait(self, wait: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or get_ident() != self._words[THREAD]:
            return wait(work, *args, **kwargs)
        began, self._awaited = time.monotonic_ns(), self._open.pop(id(work), None)
        try:
            return wait(work, *args, **kwargs)
        finally:
            self._awaited = None
            self.waits.append((began, time.monotonic_ns()))
