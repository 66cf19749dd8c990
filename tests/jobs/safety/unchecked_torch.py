"""On a torch that has not been checked, the first rank's collective is in flight as a window ends.

In the first window its peer comes a moment later. In the second it comes only once that window is over.
"""

import time

import torch
import torch.distributed as dist
from common import make, show, work

from profiler.capture.private import libtorch
from profiler.capture.recorders import kineto

libtorch._CHECKED_RELEASES, kineto._IN_FLIGHT_SECONDS = set(), 60
dist.init_process_group("gloo")
side, is_first = dist.new_group(), dist.get_rank() == 0
with make(0, 1, every=3, repeat=3, top={"ranks": [0]}) as prof:
    for step in range(9):
        work()
        if step == 3:
            kineto._IN_FLIGHT_SECONDS = 0.1
            is_first or dist.barrier(group=side)
        time.sleep(0.3 * (not is_first and step == 0))
        pending = dist.all_reduce(total := torch.ones(9), async_op=True)
        prof.step()
        if step == 3 and is_first:
            dist.barrier(group=side)
        pending.wait()
        assert total.sum() == 18
dist.barrier()
dist.destroy_process_group()
is_first and show(prof)
