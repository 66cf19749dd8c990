"""
For the monitor, note what the flight recorder leaves out on gloo: sends, receives, and Python's waits.

Tell the watcher which collectives this rank has called.

Beside a device, the process groups' own hooks do that where torch has them. Otherwise it is read from the flight
recorder, seldom, and never while a CUDA graph is being captured.

Note what gloo's events leave out: each collective's group, each send's peer, and when the program waits.

Groups come from torch's flight recorder, which also sees calls made from C++, but not sends and receives. Those, and
`Work.wait`, are noted while a window is open, in a job that has a process group on gloo.
"""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Iterator
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist

from profiler.capture.private.distributed import (
    HOST_BACKENDS,
    backend_names,
    gloo_entries,
    gloo_groups,
    groups_with_members,
    recorded_calls,
    sees_all_host_collectives,
)
from profiler.capture.private.threads import Deadline
from profiler.capture.private.torch_profiler import is_profiling_this_thread
from profiler.capture.probes import probe
from profiler.capture.probes.torch_calls import GRAPH_CAPTURE_BEGIN, GRAPH_CAPTURE_END, RECEIVE, SEND, WORK_WAIT
from profiler.common.accelerators import used_accelerators
from profiler.common.logs import log
from profiler.common.ranks import format_ranks
from profiler.records.journal import THREAD
from profiler.records.manifest import CollectiveCall
from profiler.records.monitor_record import Call, message_call
from profiler.trace.classify import MARKED_WAIT

_MAX_CALLS = 100_000
_LOOK_SECONDS = 0.02


class CollectiveNotes:
    def __init__(self) -> None:
        self.marks_waits = False
        self._calls: list[CollectiveCall] = []
        self._since = 0
        self._messages_in_flight: set[int] = set()
        self._subscriptions = contextlib.ExitStack()

    def watch(self) -> None:
        self._calls, self._since = [], time.time_ns()
        self._messages_in_flight.clear()
        self.marks_waits = bool(gloo_groups())
        if self.marks_waits:
            for name, place in {"send": SEND, "recv": RECEIVE}.items():
                observer = functools.partial(self._note_message, name)
                self._subscriptions.callback(place.observe("Noting the peers of sends and receives", observer))
            self._subscriptions.callback(WORK_WAIT.observe("Marking waits for other ranks", self._mark_wait))

    def unwatch(self) -> None:
        self._subscriptions.close()

    def take(self) -> list[CollectiveCall]:
        calls, self._calls = self._calls, []
        # Reading a full recorder takes about 60 ms, and one group needs no telling apart.
        if self.marks_waits and len(gloo_groups()) > 1:
            with contextlib.suppress(RuntimeError, ValueError, LookupError):
                calls += [
                    (entry["time_created_ns"], entry["profiling_name"], entry["process_group"][0], None)
                    for entry in gloo_entries()
                    if entry["time_created_ns"] >= self._since and not entry["is_p2p"]
                ]
        return calls

    def wait_for_work_in_flight(self, seconds: float) -> bool:
        """Whether all that was begun in the window has ended within that time. False where that cannot be told."""
        # Gloo ends a send or a receive in the job's own wait(), so waiting for one here would not help.
        if self._messages_in_flight or not sees_all_host_collectives():
            return False
        deadline = Deadline(seconds)
        while any(self._is_in_flight(entry) for entry in gloo_entries()):
            if not deadline.left:
                return False
            time.sleep(_LOOK_SECONDS)
        return True

    def _is_in_flight(self, entry: dict[str, Any]) -> bool:
        """Gloo's thread retires an entry after the collective's callbacks, of which one writes to the profiler."""
        return entry["time_created_ns"] >= self._since and not entry["is_p2p"] and not entry["retired"]

    def _note_message(self, name: str, call: probe.Call) -> Iterator[None]:
        if not is_profiling_this_thread():
            return
        is_on_gloo = False
        # The call itself reports what is wrong with its arguments.
        with contextlib.suppress(IndexError, AttributeError, TypeError, ValueError, RuntimeError):
            group, tensors, peer = call.args[:3]
            is_on_gloo = tensors[0].is_cpu or group.name() == "gloo"
            if is_on_gloo and len(self._calls) < _MAX_CALLS:
                peer = dist.get_global_rank(group, peer)
                self._calls.append((time.time_ns(), f"gloo:{name}", group.group_name, peer))
        yield
        if is_on_gloo and call.has_returned:
            self._messages_in_flight.add(id(call.result))

    def _mark_wait(self, call: probe.Call) -> Iterator[None]:
        with torch.profiler.record_function(MARKED_WAIT):
            yield
        self._messages_in_flight.discard(id(call.args[0]))


Recorded = list[tuple[list[Call], bool]]
_MAX_CALLS_OF_COLLECTIVE_CALLS = 4096
_FOLLOWING_GRAPHS = "Following the capture of CUDA graphs"
# Beside a device the calls only show in which phases collectives lie, and that seldom changes.
_FIRST_READINGS, _SHARE_OF_TIME = 2, 0.0002


class CollectiveCalls:
    def __init__(self, rank: int) -> None:
        self._rank, self._undo = rank, contextlib.ExitStack()
        self._hooked: dict[str, tuple[list[int], str]] = {}
        self._calls: deque[tuple[float, str, str, int]] = deque(maxlen=_MAX_CALLS_OF_COLLECTIVE_CALLS)
        self._lock, self._captured_graphs = threading.Lock(), set[int]()
        self._readings, self._read_again_at = 0, 0.0
        groups = _device_groups()
        if groups or torch.version.cuda or torch.version.hip:
            self._undo.callback(GRAPH_CAPTURE_BEGIN.observe(_FOLLOWING_GRAPHS, self._begin_capture))
            self._undo.callback(GRAPH_CAPTURE_END.observe(_FOLLOWING_GRAPHS, self._end_capture))
        for group, members in groups.items():
            if hasattr(group, "register_pre_hook"):
                self._hooked[group.group_name] = (members, format_ranks(members))
                group.register_pre_hook(id(self), functools.partial(self._note, group.group_name))
                self._undo.callback(group.unregister_pre_hook, id(self))

    def close(self) -> None:
        self._undo.close()

    def of_latest_steps(self) -> Recorded:
        groups = _device_groups()
        if groups and self._hooked.keys() >= {group.group_name for group in groups} and any(used_accelerators(torch)):
            calls = self._calls.copy()
            return [([self._call(*one) for one in calls], len(calls) == _MAX_CALLS_OF_COLLECTIVE_CALLS)]
        if groups and self._readings >= _FIRST_READINGS and time.monotonic() < self._read_again_at:
            return []
        began, recorded = time.monotonic(), self.from_recorder()
        self._readings += bool(recorded)
        self._read_again_at = began + (time.monotonic() - began) / _SHARE_OF_TIME
        return recorded

    def from_recorder(self) -> Recorded:
        """Only it knows which calls have finished."""
        with self._lock:
            try:
                return [] if self._captured_graphs else recorded_calls()
            except Exception:  # The rest of the record must still be written. Analysis says what is missing.
                log.debug("Torch's flight recorder could not be read.", exc_info=True)
                return []

    def _begin_capture(self, call: probe.Call) -> Iterator[None]:
        with self._lock:
            self._captured_graphs.add(id(call.args[0]))
        yield
        if not call.has_returned:
            self._captured_graphs.discard(id(call.args[0]))

    def _end_capture(self, call: probe.Call) -> Iterator[None]:
        yield
        self._captured_graphs.discard(id(call.args[0]))

    def _note(self, group: str, arguments: Any) -> None:
        """On whichever thread makes the call. An exception here would fail the collective."""
        with contextlib.suppress(Exception):
            self._calls.append((time.time(), group, arguments.name.name, arguments.root))

    def _call(self, at: float, group: str, operation: str, peer: int) -> Call:
        members, text = self._hooked[group]
        if operation in ("SEND", "RECV") and 0 <= peer < len(members):
            return message_call(at, group, group, operation.lower(), self._rank, members[peer], is_pending=False)
        return Call(at, group, group, text, 0, operation.lower(), "", is_pending=False)


def _device_groups() -> dict[Any, list[int]]:
    return {group: members for group, members in groups_with_members().items() if backend_names(group) - HOST_BACKENDS}


_MAX_WAITS, _MAX_MESSAGES, _MAX_OPEN = 8192, 4096, 1024
_Message = tuple[float, str, str, int]


class PeerWaits:
    def __init__(self, words: memoryview, rank: int) -> None:
        self.waits: deque[tuple[int, int]] = deque(maxlen=_MAX_WAITS)
        """Start and end, in monotonic nanoseconds."""
        self._words, self._rank = words, rank
        self._messages: deque[_Message] = deque(maxlen=_MAX_MESSAGES)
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
        return list(map(self._call, messages)), len(messages) == _MAX_MESSAGES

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
                if len(self._open) >= _MAX_OPEN:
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
