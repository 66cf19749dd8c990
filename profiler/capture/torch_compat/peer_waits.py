"""For the monitor, note what the flight recorder leaves out on gloo: sends, receives, and Python's waits."""

import contextlib
import functools
import time
from collections import deque
from threading import get_ident
from typing import Any

import torch.distributed as dist

from profiler.capture.clock import StepClock
from profiler.capture.torch_compat.collective_notes import gloo_groups
from profiler.capture.torch_compat.compiling import is_compiling
from profiler.capture.torch_compat.patch import patch
from profiler.store.flight_entries import message_call
from profiler.store.monitor_record import Call

_MOST_KEPT = 8192
_MOST_OPEN = 1024
_Message = tuple[float, str, str, int]


class PeerWaits:
    def __init__(self, clock: StepClock, rank: int) -> None:
        self.waits: deque[tuple[int, int]] = deque(maxlen=_MOST_KEPT)
        """Start and end on the performance counter."""
        self._clock, self._rank = clock, rank
        self._messages: deque[_Message] = deque(maxlen=_MOST_KEPT)
        self._open: dict[int, _Message] = {}
        self._awaited: _Message | None = None
        self._patches = contextlib.ExitStack()
        if gloo_groups():
            for name in ("send", "recv"):
                self._patches.callback(patch(dist.ProcessGroup, name, self._noting(name)))
            self._patches.callback(patch(dist.Work, "wait", self._timing(dist.Work.wait)))

    def close(self) -> None:
        self._patches.close()

    def messages(self, since: float) -> tuple[list[Call], float]:
        """Also returns the Unix time from which none is missing."""
        messages = self._messages.copy()
        whole_from = messages[0][0] if len(messages) == _MOST_KEPT else since
        return [self._call(message) for message in messages if message[0] >= since], whole_from

    def _call(self, message: _Message) -> Call:
        at, group, operation, peer = message
        return message_call(at, group, group, operation, self._rank, peer, message is self._awaited)

    def _noting(self, name: str) -> Any:
        method = getattr(dist.ProcessGroup, name)

        @functools.wraps(method)
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return method(group, *args, **kwargs)
            at, work = time.time(), method(group, *args, **kwargs)
            with contextlib.suppress(Exception):
                if args[0][0].is_cpu:
                    if len(self._open) >= _MOST_OPEN:
                        self._open.clear()
                    self._open[id(work)] = message = (at, group.group_name, name, dist.get_global_rank(group, args[1]))
                    self._messages.append(message)
            return work

        return call

    def _timing(self, wait: Any) -> Any:
        @functools.wraps(wait)
        def timed(work: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or get_ident() != self._clock.thread:
                return wait(work, *args, **kwargs)
            began, self._awaited = time.perf_counter_ns(), self._open.pop(id(work), None)
            try:
                return wait(work, *args, **kwargs)
            finally:
                self._awaited = None
                self.waits.append((began, time.perf_counter_ns()))

        return timed
