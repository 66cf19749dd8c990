"""torch's LBFGS fits a network to a differential equation, as a physics-informed network is trained."""

import reporting
import torch
from torch import nn

UPDATES = 40

model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.LBFGS(model.parameters())
points = torch.rand(4000, 1, requires_grad=True)
ends = torch.tensor([[0.0], [1.0]])
evaluations = []
losses = []


def closure():
    optimizer.zero_grad()
    (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), points, create_graph=True)
    loss = (curvature + 400 * torch.sin(20 * points)).square().mean() + model(ends).square().mean()
    loss.backward()
    evaluations.append(loss.item())
    return loss


with reporting.loop(lambda: len(losses) / UPDATES):
    for _ in range(UPDATES):
        losses.append(optimizer.step(closure).item())
reporting.report([losses, *model.parameters()], updates=UPDATES, evaluations=len(evaluations))
