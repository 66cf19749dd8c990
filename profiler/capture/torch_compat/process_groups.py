"""What this rank's process groups are like. No release has a public way to list them."""

import contextlib
from typing import Any

import torch.distributed as dist


def gloo_groups() -> list[Any]:
    """Those whose collectives run on the host's threads, which also holds for MPI."""
    return [group for group in _groups() if _has_host_backend(group)]


def shortest_group_timeout() -> float | None:
    """How many seconds this rank's peers will wait for it, or None without a process group."""
    timeouts = []
    for group in _groups():
        with contextlib.suppress(AttributeError, RuntimeError):  # Some backends have no options.
            timeouts += [group._get_backend(device).options._timeout.total_seconds() for device in group._device_types]
    return min((timeout for timeout in timeouts if timeout > 0), default=None)


def _groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map) if dist.is_available() and dist.is_initialized() else []


def _has_host_backend(group: Any) -> bool:
    """A group's own name can be "undefined", or list several backends."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return any(group._get_backend(device).name() in ("gloo", "mpi") for device in group._device_types)
    return False
