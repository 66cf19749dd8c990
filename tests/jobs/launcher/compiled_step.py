"""Trains with a compiled step that accumulates gradients, and fails if that is compiled again."""

import torch

model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)


@torch.compile(backend="eager")
def train():
    model(torch.ones(2)).sum().backward()
    model(torch.ones(2)).sum().backward()
    optimizer.step(), optimizer.zero_grad()


for step in range(8):
    torch._dynamo.config.error_on_recompile = step > 1
    train()
