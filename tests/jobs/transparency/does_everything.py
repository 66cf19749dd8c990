"""Trains, and does all that programs do before, inside and after the window of steps 5 to 9: does_everything.py MODE

It prints what it got. With `attach` it has a Profiler of its own.
"""

import contextlib
import sys

import torch
from torch import nn

from benchmarks.program_habits import HABITS, outcome_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, batch):
        return self.layers(batch)


torch.manual_seed(0)
model = Net()
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
prof = None
if sys.argv[1] == "attach":
    from profiler import Profiler

    window = {"start_step": 5, "end_step": 10, "with_memory": True, "analyse_flag": False}
    prof = Profiler(
        {
            "strict": True,
            "monitor": {"enable": True},
            "static_param": window,
            "max_window_mb": 1e5,
            "max_pause_seconds": 1e4,
        }
    )
    prof.attach(model, optimizer)
# Under `profiler run`, the model has yet to be found.
for name in ("export", "trace_with_fx", "trace", "script"):
    print(name, outcome_of(name, model, optimizer, torch.ones(4, 8)))
with prof or contextlib.nullcontext():
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(56, 8), 4)):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        for name in HABITS if step in (1, 6, 12) else ():
            print(step, name, outcome_of(name, model, optimizer, batch))
        optimizer.step()
        scheduler.step()
        print(step, loss.item())
        if prof:
            prof.step()
