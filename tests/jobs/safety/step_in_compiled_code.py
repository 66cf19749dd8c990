"""Steps the profiler from inside a compiled function."""

import torch
from common import make, model, show

prof = make(6, 8).start()


@torch.compile(backend="eager")
def train_step(x):
    y = model(x)
    prof.step()
    return y


train_step(torch.ones(8))
with torch._dynamo.config.patch(error_on_recompile=True):
    for _ in range(11):
        train_step(torch.ones(8))
prof.stop(), show(prof)
