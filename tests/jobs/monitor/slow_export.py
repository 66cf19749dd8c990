"""Runs under the monitor with an export that takes a second."""

import time

import torch
from common import make, work

export = torch.profiler.profile.export_chrome_trace
torch.profiler.profile.export_chrome_trace = lambda *arguments: (time.sleep(1), export(*arguments))
with make(60, 62, top={"monitor": {"enable": True, "max_captures": 0}}) as prof:
    for _ in range(70):
        work(), time.sleep(0.01), prof.step()
