"""Ends windows while the first rank's collectives are pending: plain ones, functional ones, and FSDP2's."""

import torch
import torch.distributed as dist
from common import make, work
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
side, is_first = dist.new_group(), dist.get_rank() == 0
sharded = torch.nn.Embedding(4, 4)
if torch.__version__ >= "2.7":  # Before that, FSDP2 needs a GPU.
    fully_shard(sharded)


def begin():
    plain = dist.all_reduce(torch.ones(9), async_op=True)
    return plain, [functional.all_reduce(torch.ones(9), "sum", dist.group.WORLD) for _ in range(4)]


with make(0, 1, every=3, repeat=8) as prof:
    for step in range(24):
        work(), sharded(torch.tensor([1])).sum().backward()
        pending = begin() if is_first else None
        prof.step()
        assert step % 3 or prof.captures[step // 3].state in ("exported", "published")
        dist.barrier(group=side)
        plain, results = pending or begin()
        plain.wait()
        assert [result.sum().item() for result in results] == [18] * 4
dist.barrier()
dist.destroy_process_group()
