"""Runs 900 very short steps under the monitor, and prints the seconds they took."""

import time

import torch
from common import make, model

optimizer, batch, began = torch.optim.SGD(model.parameters(), 0.1), torch.ones(4, 8), time.monotonic()
with make(10**8, 10**8 + 1, top={"monitor": {"enable": True, "ignore_steps": 0, "max_captures": 0}}) as prof:
    prof.attach(model, optimizer)
    for _ in range(3):
        for _ in range(300):
            model(batch).sum().backward(), model(batch).sum().backward(), optimizer.step(), prof.step()
        time.sleep(0.25)
print(time.monotonic() - began)
