"""For the monitor, note what the flight recorder leaves out on gloo: sends, receives, and Python's waits."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Iterator
from threading import get_ident

import torch.distributed as dist

from profiler.capture.probes import probe
from profiler.capture.probes.places import RECEIVE, SEND, WORK_WAIT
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
            for name, place in {"send": SEND, "recv": RECEIVE}.items():
                observer = functools.partial(self._note_message, name)
                self._subscriptions.callback(place.observe("Noting sends and receives", observer))
            self._subscriptions.callback(WORK_WAIT.observe("Timing waits for other ranks", self._time_wait))

    def close(self) -> None:
        self._subscriptions.close()

    def messages(self) -> tuple[list[Call], bool]:
        """Also returns whether earlier ones are lost."""
        messages = self._messages.copy()
        return list(map(self._call, messages)), len(messages) == _MOST_MESSAGES

    def _call(self, message: _Message) -> Call:
        at, group, operation, peer = message
        return message_call(at, group, group, operation, self._rank, peer, message is self._awaited)

    def _note_message(self, name: str, call: probe.Call) -> Iterator[None]:
        at = time.monotonic()
        yield
        if not call.has_returned or len(call.args) < 3:
            return
        group, tensors, peer = call.args[:3]
        with contextlib.suppress(ValueError, RuntimeError):  # The job has made the group without torch.distributed.
            if tensors[0].is_cpu:
                if len(self._open) >= _MOST_OPEN:
                    self._open.clear()
                message = (at, group.group_name, name, dist.get_global_rank(group, peer))
                self._open[id(call.result)] = message
                self._messages.append(message)

    def _time_wait(self, call: probe.Call) -> Iterator[None]:
        if get_ident() != self._words[THREAD]:
            return
        began = time.monotonic_ns()
        self._awaited = self._open.pop(id(call.args[0]), None)
        yield
        self._awaited = None
        self.waits.append((began, time.monotonic_ns()))
