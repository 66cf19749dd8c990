"""Track the host collectives that a window began, by wrapping the methods of `ProcessGroup` while it is open.

One that ends after torch's profiler has stopped writes its end time into freed memory. Device collectives are safe:
their host range ends when they are queued. Every supported release needs this.
"""

import contextlib
import functools
from typing import Any

import torch
import torch.distributed as dist

from profiler.capture.torch_compat.compiling import is_compiling
from profiler.capture.torch_compat.patch import patch

_METHODS = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "barrier", "gather", "scatter", "send", "recv"),
    *("allgather", "allgather_coalesced", "_allgather_base", "all_gather_single", "allgather_into_tensor_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "alltoall", "alltoall_base", "recv_anysource"),
)


class InFlight:
    def __init__(self) -> None:
        self._works: list[Any] = []
        self._patches = contextlib.ExitStack()

    def watch(self) -> None:
        for name in _METHODS if dist.is_available() else ():
            if name in vars(dist.ProcessGroup):
                self._patches.callback(patch(dist.ProcessGroup, name, self._noting(getattr(dist.ProcessGroup, name))))

    def any(self) -> bool:
        self._works = [work for work in self._works if not work.is_completed()]
        return bool(self._works)

    def forget(self) -> None:
        self._works = []
        self.unwatch()

    def unwatch(self) -> None:
        self._patches.close()

    def _noting(self, method: Any) -> Any:
        @functools.wraps(method)
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            work = method(group, *args, **kwargs)
            if (
                not is_compiling()
                and work is not None
                and torch.autograd._profiler_enabled()
                and _is_on_host(group, args)
            ):
                self.any()  # Finished ones must not keep their tensors alive.
                self._works.append(work)
            return work

        return call


def _is_on_host(group: Any, arguments: tuple[Any, ...]) -> bool:
    first: Any = arguments
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return group.name() in ("gloo", "mpi") or (torch.is_tensor(first) and first.is_cpu)
