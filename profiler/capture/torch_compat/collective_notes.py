"""Note what gloo's events leave out: each collective's group, each send's peer, and when the program waits.

Groups come from torch's flight recorder, which also sees calls made from C++, but not sends and receives. Those, and
`Work.wait`, are wrapped while a window is open, in a job that has a process group on gloo.
"""

import contextlib
import functools
import json
import time
from typing import Any

import torch
import torch.distributed as dist

from profiler.capture.torch_compat.compiling import is_compiling
from profiler.capture.torch_compat.patch import patch
from profiler.store.manifest import Call
from profiler.trace.classify import MARKED_WAIT

_MOST_CALLS = 100_000


class CollectiveNotes:
    def __init__(self) -> None:
        self.marks_waits = False
        self._calls: list[Call] = []
        self._since = 0
        self._patches = contextlib.ExitStack()

    def watch(self) -> None:
        self._calls, self._since = [], time.time_ns()
        self.marks_waits = bool(gloo_groups())
        if self.marks_waits:
            for name in ("send", "recv"):
                self._patches.callback(patch(dist.ProcessGroup, name, self._noting(name)))
            self._patches.callback(patch(dist.Work, "wait", _marking(dist.Work.wait)))

    def unwatch(self) -> None:
        self._patches.close()

    def take(self) -> list[Call]:
        calls, self._calls = self._calls, []
        dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", None) if self.marks_waits else None
        # Reading a full recorder takes about 60 ms, and one group needs no telling apart.
        if dump and len(gloo_groups()) > 1:
            with contextlib.suppress(RuntimeError, ValueError, LookupError):
                calls += [
                    (entry["time_created_ns"], entry["profiling_name"], entry["process_group"][0], None)
                    for entry in json.loads(dump()).get("entries", ())
                    if entry["time_created_ns"] >= self._since and not entry["is_p2p"]
                ]
        return calls

    def _noting(self, name: str) -> Any:
        method = getattr(dist.ProcessGroup, name)

        @functools.wraps(method)
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and torch.autograd._profiler_enabled() and len(self._calls) < _MOST_CALLS:
                with contextlib.suppress(Exception):  # The call itself reports what is wrong with its arguments.
                    if args[0][0].is_cpu or group.name() == "gloo":
                        peer = dist.get_global_rank(group, args[1])
                        self._calls.append((time.time_ns(), f"gloo:{name}", group.group_name, peer))
            return method(group, *args, **kwargs)

        return call


def _marking(wait: Any) -> Any:
    @functools.wraps(wait)
    def marked(work: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if is_compiling() else torch.profiler.record_function(MARKED_WAIT):
            return wait(work, *args, **kwargs)

    return marked


def gloo_groups() -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return []
    return [group for group, (backend, _) in dist.distributed_c10d._world.pg_map.items() if backend != "nccl"]
