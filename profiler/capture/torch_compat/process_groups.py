"""What this rank's process groups are like. No release has a public way to list them."""

import contextlib
from typing import Any

import torch.distributed as dist

HOST_BACKENDS = {"gloo", "mpi"}


def gloo_groups() -> list[Any]:
    """Those whose collectives run on the host's threads, which also holds for MPI."""
    return [group for group in _groups() if backend_names(group) & HOST_BACKENDS]


def groups_with_members() -> dict[Any, list[int]]:
    """Each with its global ranks, in the group's own order."""
    every = list(dist.distributed_c10d._world.pg_group_ranks.items()) if _groups() else []
    # A number stands for the groups that this rank is not in.
    return {group: sorted(ranks, key=ranks.get) for group, ranks in every if isinstance(group, dist.ProcessGroup)}


def backend_names(group: Any) -> set[str]:
    """As the backends call themselves. A group's own name can be "undefined", "cuda:nccl" or "nccl-legacy"."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return {group._get_backend(device).name() for device in group._device_types}
    return set()


def shortest_group_timeout() -> float | None:
    """How many seconds this rank's peers will wait for it, or None without a process group."""
    timeouts = []
    for group in _groups():
        with contextlib.suppress(AttributeError, RuntimeError):  # Some backends have no options.
            timeouts += [group._get_backend(device).options._timeout.total_seconds() for device in group._device_types]
    return min((timeout for timeout in timeouts if timeout > 0), default=None)


def _groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map) if dist.is_available() and dist.is_initialized() else []
