"""The job that everything is measured on: about 27,000 events in each step."""

import logging

import torch
from torch import nn

from profiler.common.logs import log

log.setLevel(logging.ERROR)
torch.set_num_threads(1)


def training_step():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64), 24, enable_nested_tensor=False)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(2, 8, 32)

    def train():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    train()
    return train


def write_trace(path, steps):
    """Stock torch.profiler's own export, with shapes: 10 MB for each step."""
    train, schedule = training_step(), torch.profiler.schedule(wait=0, warmup=1, active=steps, repeat=1)
    with torch.profiler.profile(
        schedule=schedule, record_shapes=True, on_trace_ready=lambda done: done.export_chrome_trace(str(path))
    ) as profile:
        for _ in range(steps + 1):
            train()
            profile.step()
    return path


def idle_stock_profiler():
    return torch.profiler.profile(schedule=torch.profiler.schedule(wait=10**9, warmup=1, active=1))
