"""Joins a process group after making the profiler, then profiles twice."""

import os

import torch.distributed as dist
from common import loop, make

rank, world_size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
prof = make(1, 2, top={"ranks": "1-2"})
dist.init_process_group("gloo", rank=rank, world_size=world_size)
for _ in range(2):
    with prof:
        loop(prof, 3)
assert dist.group.WORLD._get_sequence_number_for_group() == 0, "a collective was called"
dist.barrier()
