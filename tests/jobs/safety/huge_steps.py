"""Has steps that are too large for a default capture, and prints its peak MB before one and at the end.

huge_steps.py LOOPS main|thread|checkpoints|'one call'
"""

import resource
import sys
import threading

import torch
from torch.utils.checkpoint import checkpoint

way = sys.argv[2]
cell = torch.nn.GRU(8, 8) if way == "one call" else torch.nn.GRUCell(8, 8)


def loop(state, count):
    for _ in range(count):
        state = cell(state, state)
    return state


def forward(count):
    state = torch.ones(2, 8, requires_grad=True)
    if way == "one call":
        return cell(state.expand(count, 2, 8))[0]
    if way == "checkpoints":
        for _ in range(max(count // 100, 1)):
            state = checkpoint(loop, state, min(count, 100), use_reentrant=True)
        return state
    return loop(state, count)


def train():
    optimizer = torch.optim.SGD(cell.parameters(), 0.001)
    for step in range(7):
        forward(int(sys.argv[1]) if step > 3 else 1).sum().backward(), optimizer.step()
        if step in (4, 6):
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)


threading.Thread(target=train).start() if way == "thread" else train()
