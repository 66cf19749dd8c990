"""Wrote checkpoint.pt, under the first release: a whole model with every object of ours that can end up in one."""

import torch

from profiler import Profiler, load_config
from profiler.integrations.trainer import TrainerProfiler

config = load_config(
    {
        "ranks": [0],
        "monitor": {"enable": True},
        "static_param": {"save_path": "out", "start_step": 1, "end_step": 2, "analyse_flag": False},
    }
)
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with Profiler(config) as prof:
    prof.attach(model, optimizer)
    model.profiler = prof
    checkpoint = {
        "model": model,
        "optimizer": optimizer,
        "config": config,
        "span": prof.span("augment"),
        "loader": prof.timed([1, 2, 3]),
        "trainer_profiler": TrainerProfiler(config),
    }
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
        prof.step()
    checkpoint["captures"] = prof.captures
    prof.captures[0].paths = []
    torch.save(checkpoint, "checkpoint.pt")
