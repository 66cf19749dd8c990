"""Has steps too large for a default capture, and prints its peak MB: huge_steps.py LOOPS main|thread|'one call'"""

import resource
import sys
import threading

import torch


def train():
    cell = torch.nn.GRU(4, 8) if (is_one_call := "one call" in sys.argv) else torch.nn.LSTMCell(4, 8)
    optimizer = torch.optim.SGD(cell.parameters(), 0.001)
    for step in range(7):
        state, loops = None, int(sys.argv[1]) if step > 3 else 1
        for _ in range(loops * (not is_one_call)):
            state = cell(torch.ones(2, 4), state)
        state = state or cell(torch.ones(loops, 2, 4))
        state[0].sum().backward(), optimizer.step()
        if step == 4:
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)


threading.Thread(target=train).start() if "thread" in sys.argv else train()
