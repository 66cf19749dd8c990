"""Note what gloo's events leave out: each collective's group, each send's peer, and when the program waits.

Groups come from torch's flight recorder, which also sees calls made from C++, but not sends and receives. Those, and
`Work.wait`, are noted while a window is open, in a job that has a process group on gloo.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from profiler.capture.probes import probe
from profiler.capture.probes.places import RECEIVE, SEND, WORK_WAIT
from profiler.capture.process.threads import Deadline
from profiler.capture.torch_compat.flight_recorder import gloo_entries, sees_all_host_collectives
from profiler.capture.torch_compat.process_groups import gloo_groups
from profiler.capture.torch_compat.profile_internals import is_profiling_this_thread
from profiler.store.manifest import Call
from profiler.trace.classify import MARKED_WAIT

_MOST_CALLS = 100_000
_LOOK_SECONDS = 0.02


class CollectiveNotes:
    def __init__(self) -> None:
        self.marks_waits = False
        self._calls: list[Call] = []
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

    def take(self) -> list[Call]:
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
            if is_on_gloo and len(self._calls) < _MOST_CALLS:
                peer = dist.get_global_rank(group, peer)
                self._calls.append((time.time_ns(), f"gloo:{name}", group.group_name, peer))
        yield
        if is_on_gloo and call.has_returned:
            self._messages_in_flight.add(id(call.result))

    def _mark_wait(self, call: probe.Call) -> Iterator[None]:
        with torch.profiler.record_function(MARKED_WAIT):
            yield
        self._messages_in_flight.discard(id(call.args[0]))
