"""Gets SIGINT, SIGALRM and SIGTERM in turn, each as a recording stops."""

import signal
import sys

import torch
from common import loop, make

signal.signal(signal.SIGINT, signal.default_int_handler)
disable = torch.autograd.profiler._disable_profiler
signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
for number in (signal.SIGINT, signal.SIGALRM, signal.SIGTERM):
    torch.autograd.profiler._disable_profiler = lambda number=number: (disable(), signal.raise_signal(number))[0]
    try:
        with make() as prof:
            loop(prof, 9)
        sys.exit("the signal was swallowed")
    except (KeyboardInterrupt, ZeroDivisionError):
        pass
