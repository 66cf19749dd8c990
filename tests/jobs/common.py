"""The small model and the helpers that jobs share."""

import json
import time

import torch

from profiler import Profiler

model = torch.nn.Linear(8, 8)


def work():
    model(torch.ones(4, 8)).sum().backward()


def make(start=2, end=5, top=None, **options):
    window = {"save_path": "out", "start_step": start, "end_step": end, "analyse_flag": False}
    return Profiler({**(top or {}), "static_param": {**window, **options}})


def loop(prof, steps):
    for _ in range(steps):
        work()
        prof.step()


def show(prof):
    print(json.dumps([vars(capture) for capture in prof.captures]), flush=True)


def many_operators():
    """Enough events for the export to leave the training thread."""
    for _ in range(20_000):
        torch.ones(1)


def wait_until_settled(prof):
    while any(capture.state == "exported" for capture in prof.captures):
        time.sleep(0.01)
