"""Each call of a compiled function stops one Profiler inside its window, and starts the next."""

import torch
from common import make, model

profilers = [make(0, 5).start()]


@torch.compiler.disable
def restart():
    profilers[-1].stop()
    profilers.append(make(0, 5).start())


@torch.compile(backend="eager")
def train(batch, restarts):
    hidden = model(batch)
    if restarts:
        restart()
    return hidden.sum()


for step in range(8):
    train(torch.ones(4, 8), step % 2 == 1).backward()
    profilers[-1].step()
profilers[-1].stop()
print("done")
