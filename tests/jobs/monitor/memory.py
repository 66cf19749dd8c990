"""Leaks tensors, asks for more memory than there is, or loses a DataLoader worker."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

from profiler import Profiler

way, kept = sys.argv[1], []


def leak():
    kept.append(torch.ones(250_000))


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        kept.append(b"x" * 100_000)
        return os.getpid()


def workers_have_been_seen():
    charts = [json.loads(path.read_text())["memory"]["chart"] for path in Path("out").rglob("*.monitor.json")]
    return any(level[4] > 2e6 for chart in charts for level in chart)


config = {
    "profile_type": "dynamic",
    "monitor": {"enable": True, "flush_seconds": 1, "slowdown_factor": 100},
    "static_param": {"save_path": "out"},
}
workers = {"num_workers": 1, "multiprocessing_context": "fork"} if way == "worker" else {}
with Profiler(config) as prof:
    for step, worker in enumerate(torch.utils.data.DataLoader(Samples(), **workers)):
        torch.ones(1 << 50 if way == "allocate" and step == 20 else 1000).neg()
        time.sleep(0.05)
        if way == "leak":
            leak()
            if any(one.state == "published" for one in prof.captures):
                break
        elif way == "worker" and workers_have_been_seen():
            os.kill(int(worker), signal.SIGKILL)
            time.sleep(300)  # Torch's handler of SIGCHLD ends this with its error.
        prof.step()
