"""What the default process group knows, read without a collective."""

import torch.distributed as dist


def rank_and_size() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def first_proposal(key: str, rank: int, proposal: str) -> str:
    """What the first rank proposed in the latest round, unless this rank was in that round: then a new one begins."""
    store, prefix, number = dist.distributed_c10d._get_default_store(), f"step_profiler/{key}", 0
    while store.check([f"{prefix}/{number + 1}"]) or store.add(f"{prefix}/{number}/{rank}", 1) > 1:
        number += 1
    return store.compare_set(f"{prefix}/{number}", "", proposal).decode()
