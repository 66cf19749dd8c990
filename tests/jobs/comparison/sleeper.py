"""A job whose steps sleep, so that their time is known: sleeper.py [KEY=VALUE ...]"""

import fcntl
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from profiler import Profiler

DEFAULTS = {
    "step": 0.01,
    "load": 0,
    "load_every": 1,
    "thread": 0,
    "steps": 10**6,
    "slow_until": 0,
    "loss": 1,
    "fail_at": -1,
    "exclusive": 0,
}
options = DEFAULTS | {key: float(value) for key, value in (one.split("=") for one in sys.argv[1:])}
weight = torch.ones(2, requires_grad=True)
if options["exclusive"]:
    fcntl.flock(lock := os.open("device", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
if "RANK" in os.environ:
    dist.init_process_group("gloo")


def read(number):
    time.sleep(options["load"] * (number % options["load_every"] == 0))
    return torch.ones(2)


def compute(step):
    time.sleep(options["step"] * (4 if step < options["slow_until"] else 1))


batches = torch.utils.data.DataLoader(
    range(int(options["steps"])), None, num_workers=int(options["load"] > 0), collate_fn=read
)
if options["thread"]:
    threading.Thread(target=lambda: time.sleep(1e6), daemon=True).start()
with Profiler({"static_param": {"save_path": "own", "start_step": 0, "end_step": 99}}) as prof:
    for step, batch in enumerate(batches):
        assert step != options["fail_at"], "it broke"
        (options["loss"] * weight @ batch).backward(), compute(step)
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1))
        step == 3 and Path(f"pid{os.getpid()}").touch()
        prof.step()
