"""Agree on a value through the default process group's key-value store, without a collective.

No release has a public way to reach that store.
"""

import torch.distributed as dist


def first_proposal(key: str, rank: int, proposal: str) -> str:
    """What the first rank proposed in the latest round, unless this rank was in that round: then a new one begins."""
    store, prefix, number = dist.distributed_c10d._get_default_store(), f"step_profiler/{key}", 0
    while store.check([f"{prefix}/{number + 1}"]) or store.add(f"{prefix}/{number}/{rank}", 1) > 1:
        number += 1
    return store.compare_set(f"{prefix}/{number}", "", proposal).decode()
