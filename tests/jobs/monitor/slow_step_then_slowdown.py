"""Has a second rank with one slow step, and later a lasting slowdown."""

import time

import torch.distributed as dist
from common import make, work

dist.init_process_group("gloo")


def rotate_logs():
    time.sleep(1.5)


monitor = {"enable": True, "slowdown_factor": 4, "max_captures": 1, "cooldown_seconds": 0}
with make(top={"profile_type": "dynamic", "monitor": monitor}) as prof:
    for step in range(190):
        work(), time.sleep(0.01)
        if dist.get_rank() == 1:
            step == 100 and rotate_logs()
            step >= 130 and time.sleep(0.15)
        dist.barrier(), prof.step()
