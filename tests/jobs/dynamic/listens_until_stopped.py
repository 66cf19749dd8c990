"""Steps and listens for requests until a file named stop appears."""

import os
import time

import torch
import torch.distributed as dist
from common import make, work

together = "MASTER_PORT" in os.environ
if together:
    dist.init_process_group("gloo")
control = {"config_path": "out", "signal": "SIGUSR1", "max_steps": 20}
with make(0, 2, top={"profile_type": "dynamic", "dynamic_param": control}) as prof:
    done = torch.zeros(1)
    while not done.item():
        work(), time.sleep(0.005)
        if os.environ["RANK"] == "1" and os.path.exists("call"):
            os.unlink("call"), prof.trigger(3)
        done += os.path.exists("stop")
        if together:
            dist.all_reduce(done)
        prof.step()
