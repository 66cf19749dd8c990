"""What the default process group knows, read without a collective."""

import torch.distributed as dist


def rank_and_size() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def first_proposal(key: str, rank: int, proposal: str) -> str:
    """Each rank's n-th call with `key` returns what the first of them proposed."""
    store = dist.distributed_c10d._get_default_store()
    call = store.add(f"step_profiler/{key}/calls/{rank}", 1)
    return store.compare_set(f"step_profiler/{key}/value/{call}", "", proposal).decode()
