"""One of three ranks, which stand still from step 30 until they are ended: RANK FAULT."""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

from profiler import Profiler

rank, fault = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=3)
tp, dp = (dist.new_group(group_desc=name) for name in ("tp", "dp"))


def parse():
    ctypes.PyDLL(None).sleep(1000)


config = {"enable": True, "hang_seconds": 2, "max_captures": 0}
with Profiler({"monitor": config, "profile_type": "dynamic", "static_param": {"save_path": "out"}}) as prof:
    for step in range(100):
        time.sleep(0.02)
        is_guilty = (rank, step) == (1, 30)
        if is_guilty and fault == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        if is_guilty and fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if is_guilty and fault == "native":
            parse()
        if not is_guilty:
            dist.all_reduce(torch.ones(4), group=tp)
        dist.all_reduce(torch.ones(4), group=dp)
        prof.step()
