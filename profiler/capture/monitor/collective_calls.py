"""Tell the watcher which collectives this rank has called.

Beside a device, the process groups' own hooks do that where torch has them. Otherwise it is read from the flight
recorder, seldom, and never while a CUDA graph is being captured.
"""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from profiler.accelerators import used_accelerators
from profiler.capture.probes import probe
from profiler.capture.probes.places import GRAPH_CAPTURE_BEGIN, GRAPH_CAPTURE_END
from profiler.capture.torch_compat.flight_recorder import recorded_calls
from profiler.capture.torch_compat.process_groups import HOST_BACKENDS, backend_names, groups_with_members
from profiler.logs import log
from profiler.ranks import format_ranks
from profiler.store.flight_entries import message_call
from profiler.store.monitor_record import Call

Recorded = list[tuple[list[Call], bool]]
_MOST_CALLS = 4096
_FOLLOWING_GRAPHS = "Following the capture of CUDA graphs"
# Beside a device the calls only show in which phases collectives lie, and that seldom changes.
_FIRST_READINGS, _SHARE_OF_TIME = 2, 0.0002


class CollectiveCalls:
    def __init__(self, rank: int) -> None:
        self._rank, self._undo = rank, contextlib.ExitStack()
        self._hooked: dict[str, tuple[list[int], str]] = {}
        self._calls: deque[tuple[float, str, str, int]] = deque(maxlen=_MOST_CALLS)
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
            return [([self._call(*one) for one in calls], len(calls) == _MOST_CALLS)]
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
