"""How long this rank's peers will wait for it. No release has a public way to list the groups or their timeouts."""

import contextlib

import torch.distributed as dist


def shortest_group_timeout() -> float | None:
    """In seconds, or None without a process group."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    timeouts = []
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(AttributeError, RuntimeError):  # Some backends have no options.
            timeouts += [group._get_backend(device).options._timeout.total_seconds() for device in group._device_types]
    return min((timeout for timeout in timeouts if timeout > 0), default=None)
