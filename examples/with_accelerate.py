"""Accelerate with gradient accumulation: a step ends when the gradients are applied.

python examples/with_accelerate.py configs/static.yaml
"""

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from profiler import Profiler

accelerator = Accelerator(gradient_accumulation_steps=2)
model = torch.nn.Linear(64, 1)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.01), DataLoader(torch.randn(512, 64), batch_size=8)
)

with Profiler(sys.argv[1]) as prof:
    prof.attach(model, optimizer)
    for batch in prof.timed(loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            prof.step()
accelerator.end_training()
