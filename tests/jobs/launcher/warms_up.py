"""warms_up.py STEPS SLOW_STEPS: each step spends its time in `log`, and the first few far more in `warm_up`."""

import os
import sys
import time

import torch
import torch.distributed as dist

steps, slow_steps = map(int, sys.argv[1:])
if "RANK" in os.environ:
    dist.init_process_group("gloo")
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def warm_up():
    time.sleep(0.4)


def log():
    time.sleep(0.05 if dist.is_initialized() and dist.get_rank() == 0 else 0.1)


for step in range(steps):
    if step < slow_steps:
        warm_up()
    model(torch.ones(8)).sum().backward()
    if dist.is_initialized():
        dist.all_reduce(model.weight.grad)
    optimizer.step()
    log()
print("done")
