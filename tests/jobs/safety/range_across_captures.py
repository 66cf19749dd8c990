"""Keeps ranges open from one capture into the next."""

import torch
from common import make, show, work

with make(0, 1, every=1, repeat=20) as prof:
    for _ in range(10):
        with torch.profiler.record_function("long"), prof.span("ours"):
            for _ in range(200):
                work()
            prof.step()
        work(), prof.step()
assert "record" not in vars(torch.profiler.record_function)
show(prof)
