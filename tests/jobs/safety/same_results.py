"""Trains with and without the profiler, and compares the losses and weights."""

import random

import torch
from common import make


def train(prof):
    torch.manual_seed(0), random.seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
    optimizer, losses = torch.optim.AdamW(net.parameters()), []
    with prof:
        prof.attach(net, optimizer)
        for batch in prof.timed(torch.utils.data.DataLoader(torch.randn(40, 8), 4, shuffle=True)):
            with prof.span("forward"):
                loss = net(batch).square().mean() * random.random()
            optimizer.zero_grad(), loss.backward(), optimizer.step(), prof.step()
            losses.append(loss.item())
    return losses, [weight.tolist() for weight in net.parameters()]


profiled = train(make(every=4, repeat=2, level="level2", top={"monitor": {"enable": True}}))
assert profiled == train(make(top={"enable": False}))
