"""Steps until it is ended. It stands still while the file `hang` is there, and captures when `capture` appears."""

import os
import time
from pathlib import Path

import torch

from profiler import Profiler


def wait_for_a_lock():
    while os.path.exists("hang"):
        time.sleep(0.05)


monitor = {"enable": True, "hang_seconds": 2, "flush_seconds": 1, "max_captures": 0}
with Profiler({"monitor": monitor, "profile_type": "dynamic", "static_param": {"save_path": "out"}}) as prof:
    while True:
        torch.ones(8).neg()
        time.sleep(0.02)
        wait_for_a_lock()
        if os.path.exists("capture"):
            prof.trigger(steps=int(Path("capture").read_text()))
            os.remove("capture")
        prof.step()
