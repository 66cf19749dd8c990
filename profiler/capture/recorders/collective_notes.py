"""Note what gloo's events leave out: each collective's group, each send's peer, and when the program waits.

Groups come from torch's flight recorder, which also sees calls made from C++, but not sends and receives. Those, and
`Work.wait`, are noted while a window is open, in a job that has a process group on gloo.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from profiler.capture.probes.places import RECEIVE, SEND, WORK_WAIT
from profiler.capture.torch_compat.compiling import is_compiling
from profiler.capture.torch_compat.flight_recorder import gloo_entries
from profiler.capture.torch_compat.process_groups import gloo_groups
from profiler.capture.torch_compat.profile_internals import is_profiling_this_thread
from profiler.store.manifest import Call
from profiler.trace.classify import MARKED_WAIT

_MOST_CALLS = 100_000


class CollectiveNotes:
    def __init__(self) -> None:
        self.marks_waits = False
        self._calls: list[Call] = []
        self._since = 0
        self._subscriptions = contextlib.ExitStack()

    def watch(self) -> None:
        self._calls, self._since = [], time.time_ns()
        self.marks_waits = bool(gloo_groups())
        if self.marks_waits:
            self._subscriptions.callback(SEND.subscribe(functools.partial(self._note_message, "send")))
            self._subscriptions.callback(RECEIVE.subscribe(functools.partial(self._note_message, "recv")))
            self._subscriptions.callback(WORK_WAIT.subscribe(_mark_wait))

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

    def _note_message(self, name: str, method: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and is_profiling_this_thread() and len(self._calls) < _MOST_CALLS:
            with contextlib.suppress(Exception):  # The call itself reports what is wrong with its arguments.
                if args[0][0].is_cpu or group.name() == "gloo":
                    peer = dist.get_global_rank(group, args[1])
                    self._calls.append((time.time_ns(), f"gloo:{name}", group.group_name, peer))
        return method(group, *args, **kwargs)


def _mark_wait(wait: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if is_compiling() else torch.profiler.record_function(MARKED_WAIT):
        return wait(*args, **kwargs)
