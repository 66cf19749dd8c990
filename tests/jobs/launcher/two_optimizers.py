"""Trains with two optimizers, one of which calls its parent's step."""

import torch


class Outer(torch.optim.SGD):
    def step(self):
        super().step()


model = torch.nn.Linear(2, 2)
optimizers = [torch.optim.SGD(model.parameters(), 0.1), Outer(model.parameters(), 0.1)]
for _ in range(6):
    model(torch.ones(2)).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
