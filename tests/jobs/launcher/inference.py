"""Runs a model's forward pass with no optimizer."""

import torch

model, warm = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), torch.nn.Linear(2, 2)
torch.nn.ReLU()(warm(torch.ones(2)))
for _ in range(6):
    model(torch.ones(2))
