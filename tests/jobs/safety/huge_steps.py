"""Each step is too large for a default capture. It prints its peak memory in MB: huge_steps.py LOOPS [thread]"""

import resource
import sys
import threading

import torch


def train():
    cell = torch.nn.LSTMCell(4, 8)
    optimizer = torch.optim.SGD(cell.parameters(), 0.001)
    for step in range(7):
        state = None
        for _ in range(int(sys.argv[1]) if step > 3 else 1):
            state = cell(torch.ones(2, 4), state)
        state[0].sum().backward(), optimizer.step()
        if step == 4:
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)


threading.Thread(target=train).start() if "thread" in sys.argv else train()
