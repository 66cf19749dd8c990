"""Note what torch's own records leave out of the job's collectives, sends and receives.

`GlooCollector` serves a capture. `CollectiveCalls` and `PeerWaits` serve the monitor, for as long as the job runs.
"""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Iterator
from threading import get_ident
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from profiler.capture.collectors.base import Collector, EndedWindow
from profiler.capture.private.distributed import (
    HOST_BACKENDS,
    backend_names,
    flight_recorder_calls,
    gloo_recorder_entries,
    groups_with_members,
    host_backend_groups,
    sees_all_host_collectives,
)
from profiler.capture.private.threads import Deadline
from profiler.capture.private.torch_profiler import is_profiling_this_thread
from profiler.capture.probes import probe
from profiler.capture.probes.torch_calls import GRAPH_CAPTURE_BEGIN, GRAPH_CAPTURE_END, RECEIVE, SEND, WORK_WAIT
from profiler.common.accelerators import used_accelerators
from profiler.common.logs import log
from profiler.common.ranks import format_ranks
from profiler.records.capture_notes import CaptureNotes, CollectiveCall
from profiler.records.collective_calls import message_call
from profiler.records.journal import THREAD
from profiler.records.monitor_record import Call
from profiler.trace.classify import MARKED_WAIT

_Direction = Literal["send", "recv"]
_MESSAGE_PROBES: dict[_Direction, probe.Probe] = {"send": SEND, "recv": RECEIVE}
# The probed send and receive begin with the group, the tensors and the peer.
_MESSAGE_ARGUMENTS = 3

# These bound the memory that the notes take, whatever the job does.
_MAX_MESSAGES_IN_WINDOW = 100_000
_MAX_HOOKED_CALLS = 4096
_MAX_WAITS = 8192
_MAX_MESSAGES = 4096
_MAX_UNAWAITED_MESSAGES = 1024

# How often the flight recorder is read while the end of a window waits for a collective.
_POLL_SECONDS = 0.02
# On a GPU the calls only show in which phases collectives lie, and that seldom changes. So after the first few
# readings, the flight recorder may take only this share of the time.
_FIRST_READINGS = 2
_MAX_READING_SHARE = 0.0002

_FOLLOWING_GRAPHS = "Following the capture of CUDA graphs"

RecordedCalls = list[tuple[list[Call], bool]]
"""For each flight recorder, its calls, and whether earlier ones are lost."""
# The time of the call, its group, its operation, and its peer. These are plain tuples, since each call makes one.
_NotedCall = tuple[float, str, str, int]


class GlooCollector(Collector):
    """Notes what gloo's events leave out: each collective's group, each send's peer, and when the program waits.

    Groups come from torch's flight recorder, which also sees calls made from C++, but not sends and receives. Those,
    and `Work.wait`, are noted while a window is open, in a job that has a process group on gloo.
    """

    def __init__(self) -> None:
        super().__init__()
        self._has_gloo = False
        self._began_ns = 0
        self._messages: list[CollectiveCall] = []
        self._messages_in_flight: set[int] = set()
        """The id of each send's or receive's `Work` that the job has not waited for yet."""

    def before_profiler_starts(self) -> None:
        self._messages = []
        self._began_ns = time.time_ns()
        self._messages_in_flight.clear()
        self._has_gloo = bool(host_backend_groups())
        if not self._has_gloo:
            return
        for direction, message_probe in _MESSAGE_PROBES.items():
            observer = functools.partial(self._note_message, direction)
            self._subscriptions.callback(message_probe.observe("Noting the peers of sends and receives", observer))
        self._subscriptions.callback(WORK_WAIT.observe("Marking waits for other ranks", self._mark_wait))

    def write_notes(self, notes: CaptureNotes, window: EndedWindow) -> None:
        calls = self._messages
        self._messages = []
        # Reading a full flight recorder takes about 60 ms, and one group needs no telling apart.
        if self._has_gloo and len(host_backend_groups()) > 1:
            with contextlib.suppress(RuntimeError, ValueError, LookupError):
                calls += [
                    (entry["time_created_ns"], entry["profiling_name"], entry["process_group"][0], None)
                    for entry in gloo_recorder_entries()
                    if self._is_collective_of_window(entry)
                ]
        notes.calls = calls
        notes.marks_waits = self._has_gloo

    def wait_for_work_in_flight(self, seconds: float) -> bool:
        """Wait for all that was begun in the window to end. Return False if it has not, or if that cannot be told."""
        # Gloo ends a send or a receive in the job's own wait(), so waiting for one here would not help.
        if self._messages_in_flight or not sees_all_host_collectives():
            return False
        deadline = Deadline(seconds)
        # Gloo's thread retires an entry after the collective's callbacks, of which one writes to the profiler.
        while any(self._is_collective_of_window(entry) and not entry["retired"] for entry in gloo_recorder_entries()):
            if not deadline.left:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _is_collective_of_window(self, entry: dict[str, Any]) -> bool:
        return entry["time_created_ns"] >= self._began_ns and not entry["is_p2p"]

    def _note_message(self, direction: _Direction, call: probe.Call) -> Iterator[None]:
        if not is_profiling_this_thread():
            return
        is_on_gloo = False
        # The call itself reports what is wrong with its arguments.
        with contextlib.suppress(IndexError, AttributeError, TypeError, ValueError, RuntimeError):
            group, tensors, peer = call.args[:_MESSAGE_ARGUMENTS]
            is_on_gloo = tensors[0].is_cpu or group.name() == "gloo"
            if is_on_gloo and len(self._messages) < _MAX_MESSAGES_IN_WINDOW:
                global_peer = dist.get_global_rank(group, peer)
                self._messages.append((time.time_ns(), f"gloo:{direction}", group.group_name, global_peer))
        yield
        if is_on_gloo and call.has_returned:
            self._messages_in_flight.add(id(call.result))

    def _mark_wait(self, call: probe.Call) -> Iterator[None]:
        with torch.profiler.record_function(MARKED_WAIT):
            yield
        self._messages_in_flight.discard(id(call.args[0]))


class _HookedGroup(NamedTuple):
    members: list[int]
    members_text: str


class CollectiveCalls:
    """Tells the watcher which collectives this rank has called.

    On a GPU, the process groups' own hooks note them, where torch has such hooks. Otherwise they are read from the
    flight recorder, seldom, and never while a CUDA graph is being captured.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._subscriptions = contextlib.ExitStack()
        self._hooked_groups: dict[str, _HookedGroup] = {}
        self._hooked_calls: deque[_NotedCall] = deque(maxlen=_MAX_HOOKED_CALLS)
        self._lock = threading.Lock()
        """Held while the flight recorder is read, so that no graph's capture begins meanwhile."""
        self._graphs_being_captured: set[int] = set()
        self._readings = 0
        self._next_reading = 0.0

        groups = _device_groups()
        if groups or torch.version.cuda or torch.version.hip:
            self._subscriptions.callback(GRAPH_CAPTURE_BEGIN.observe(_FOLLOWING_GRAPHS, self._on_graph_capture_begin))
            self._subscriptions.callback(GRAPH_CAPTURE_END.observe(_FOLLOWING_GRAPHS, self._on_graph_capture_end))
        for group, members in groups.items():
            if hasattr(group, "register_pre_hook"):
                self._hooked_groups[group.group_name] = _HookedGroup(members, format_ranks(members))
                group.register_pre_hook(id(self), functools.partial(self._on_collective, group.group_name))
                self._subscriptions.callback(group.unregister_pre_hook, id(self))

    def close(self) -> None:
        self._subscriptions.close()

    def of_latest_steps(self) -> RecordedCalls:
        """Return the latest calls by the cheapest way, or nothing if the flight recorder is not due to be read."""
        groups = _device_groups()
        are_all_hooked = all(group.group_name in self._hooked_groups for group in groups)
        if groups and are_all_hooked and any(used_accelerators(torch)):
            calls = [self._as_call(noted) for noted in self._hooked_calls.copy()]
            return [(calls, len(calls) == _MAX_HOOKED_CALLS)]
        if groups and self._readings >= _FIRST_READINGS and time.monotonic() < self._next_reading:
            return []
        began = time.monotonic()
        recorded = self.from_recorder()
        if recorded:
            self._readings += 1
        self._next_reading = began + (time.monotonic() - began) / _MAX_READING_SHARE
        return recorded

    def from_recorder(self) -> RecordedCalls:
        """Return the calls in the flight recorder, which alone knows which of them have finished."""
        with self._lock:
            if self._graphs_being_captured:
                return []
            try:
                return flight_recorder_calls()
            except Exception:  # The rest of the record must still be written. Analysis says what is missing.
                log.debug("Torch's flight recorder could not be read.", exc_info=True)
                return []

    def _on_graph_capture_begin(self, call: probe.Call) -> Iterator[None]:
        with self._lock:
            self._graphs_being_captured.add(id(call.args[0]))
        yield
        if not call.has_returned:
            self._graphs_being_captured.discard(id(call.args[0]))

    def _on_graph_capture_end(self, call: probe.Call) -> Iterator[None]:
        yield
        self._graphs_being_captured.discard(id(call.args[0]))

    def _on_collective(self, group_name: str, arguments: Any) -> None:
        """Note a call, on whichever thread makes it. An exception here would fail the collective."""
        with contextlib.suppress(Exception):
            self._hooked_calls.append((time.time(), group_name, arguments.name.name, arguments.root))

    def _as_call(self, noted: _NotedCall) -> Call:
        called_at, group_name, operation, peer = noted
        group = self._hooked_groups[group_name]
        name = operation.lower()
        if operation in ("SEND", "RECV") and 0 <= peer < len(group.members):
            global_peer = group.members[peer]
            return message_call(called_at, group_name, group_name, name, self._rank, global_peer, is_pending=False)
        return Call(called_at, group_name, group_name, group.members_text, 0, name, "", is_pending=False)


class PeerWaits:
    """Notes for the monitor what the flight recorder leaves out on gloo: sends, receives, and Python's waits."""

    def __init__(self, slots: memoryview, rank: int) -> None:
        """`slots` are the journal's, and say which thread calls step(). Only that thread's waits are timed."""
        self.waits: deque[tuple[int, int]] = deque(maxlen=_MAX_WAITS)
        """The start and end of each wait, in monotonic nanoseconds."""
        self._slots = slots
        self._rank = rank
        self._messages: deque[_NotedCall] = deque(maxlen=_MAX_MESSAGES)
        self._unawaited: dict[int, _NotedCall] = {}
        """The messages that the job has not waited for yet, by the id of their `Work`."""
        self._awaited: _NotedCall | None = None
        self._subscriptions = contextlib.ExitStack()
        if host_backend_groups():
            for direction, message_probe in _MESSAGE_PROBES.items():
                observer = functools.partial(self._note_message, direction)
                self._subscriptions.callback(message_probe.observe("Noting sends and receives", observer))
            self._subscriptions.callback(WORK_WAIT.observe("Timing waits for other ranks", self._time_wait))

    def close(self) -> None:
        self._subscriptions.close()

    def messages(self) -> tuple[list[Call], bool]:
        """Return the latest sends and receives, and whether earlier ones are lost."""
        calls = [self._as_call(message) for message in self._messages.copy()]
        return calls, len(calls) == _MAX_MESSAGES

    def _as_call(self, message: _NotedCall) -> Call:
        called_at, group_name, direction, peer = message
        is_pending = message is self._awaited
        return message_call(called_at, group_name, group_name, direction, self._rank, peer, is_pending)

    def _note_message(self, direction: _Direction, call: probe.Call) -> Iterator[None]:
        called_at = time.monotonic()
        yield
        if not call.has_returned or len(call.args) < _MESSAGE_ARGUMENTS:
            return
        group, tensors, peer = call.args[:_MESSAGE_ARGUMENTS]
        with contextlib.suppress(ValueError, RuntimeError):  # The job has made the group without torch.distributed.
            if tensors[0].is_cpu:
                if len(self._unawaited) >= _MAX_UNAWAITED_MESSAGES:
                    self._unawaited.clear()
                message = (called_at, group.group_name, direction, dist.get_global_rank(group, peer))
                self._unawaited[id(call.result)] = message
                self._messages.append(message)

    def _time_wait(self, call: probe.Call) -> Iterator[None]:
        if get_ident() != self._slots[THREAD]:
            return
        began_ns = time.monotonic_ns()
        self._awaited = self._unawaited.pop(id(call.args[0]), None)
        yield
        self._awaited = None
        self.waits.append((began_ns, time.monotonic_ns()))


def _device_groups() -> dict[Any, list[int]]:
    """Return the process groups that have a backend for a device, such as NCCL, with the global ranks of each."""
    return {group: members for group, members in groups_with_members().items() if backend_names(group) - HOST_BACKENDS}
