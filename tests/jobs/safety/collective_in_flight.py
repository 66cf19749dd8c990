"""Ends each window while the first rank's all-reduce is still pending."""

import torch
import torch.distributed as dist
from common import make, work

dist.init_process_group("gloo")
side, is_first = dist.new_group(), dist.get_rank() == 0
with make(0, 1, every=3, repeat=5) as prof:
    for step in range(15):
        work()
        if is_first:
            pending = dist.all_reduce(torch.ones(9), async_op=True)
        prof.step()
        # Torch would write the collective's end into freed memory, had its profiler stopped by now.
        assert not is_first or step % 3 or torch.autograd._profiler_enabled()
        dist.barrier(group=side)
        pending.wait() if is_first else dist.all_reduce(torch.ones(9))
dist.barrier()
dist.destroy_process_group()
