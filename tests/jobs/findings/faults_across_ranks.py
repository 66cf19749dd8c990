"""Trains on two ranks with each fault between ranks planted, and once with both equally slow."""

import time

import torch
import torch.distributed as dist
from workload import net, train

dist.init_process_group("gloo")
ddp, is_second = torch.nn.parallel.DistributedDataParallel(net), dist.get_rank() == 1
big, square = torch.ones(40_000_000), torch.ones(1500, 1500)
train("data", delay=0.25 * is_second, net=ddp)
train("compute", lambda: is_second and [square @ square for _ in range(4)], net=ddp)
train("sleep", lambda: is_second or time.sleep(0.25), net=ddp)
train("communication", lambda: [dist.all_reduce(big) for _ in range(2)], net=ddp)
# Both ranks end each one at the same tick of the clock.
train("even", lambda: time.sleep(0.5 - time.time() % 0.5), net=ddp)
dist.barrier()
