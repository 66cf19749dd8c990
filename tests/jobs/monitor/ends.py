"""Trains for a few steps, and ends in the way that its argument names."""

import os
import sys

import torch
import torch.distributed as dist

way, rank = sys.argv[1], int(os.environ.get("RANK", 0))
model = torch.nn.Linear(4, 4)
if way == "peer":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(30):
    if step == 20 and (way, rank) in (("error", 0), ("peer", 1)):
        raise KeyError("a secret")
    model(torch.ones(4)).sum().backward()
    optimizer.step()
sys.exit(3 if way == "status" else 0)
