"""Holds a gigabyte on its GPU, and then asks for more than there is: runs_out.py cuda|stand-in"""

import sys

import stand_in
import torch
from gpu.hardware import keep_journals

from profiler import Profiler

keep_journals()
if is_real := sys.argv[1] == "cuda":
    held = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
else:
    stand_in.install(), torch.cuda.set_device(1)
    stand_in.state.allocated = stand_in.state.peak = 1 << 30
with Profiler({"profile_type": "dynamic", "monitor": {"enable": True}, "static_param": {"save_path": "out"}}) as prof:
    prof.step()
    if is_real:
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 4096.00 GiB.")
