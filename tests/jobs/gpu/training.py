"""Real training on a device or the CPU: training.py cuda|cpu. Each part writes into a folder of its name.

A fault is captured, and then captured again fixed, so that the predicted gain can be set against the real one.
"""

import sys
import threading
import time

import torch
from common import many_operators

from profiler import Profiler
from profiler.capture.recorders.kineto_result import KinetoResult
from profiler.doctor.jobs import Training

device = torch.device(sys.argv[1])
training, tiny, large = Training(device), torch.ones(8, device=device), torch.ones(100 << 20, dtype=torch.uint8)
usual = training.seconds(training.step)


def capture(folder, step, **top):
    window = {"save_path": folder, "start_step": 2, "end_step": 6, "analyse_flag": False}
    with Profiler({"static_param": window, "strict": True, **top}) as prof:
        for _ in range(6):
            step()
            prof.step()


def times_in_a_step(action):
    return range(max(round(usual / training.seconds(lambda: (action(), training.wait()), 5)), 1))


def against_stock():
    capture("ours", training.step)
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=4, repeat=1)
    export = torch.profiler.tensorboard_trace_handler("stock")
    with torch.profiler.profile(schedule=schedule, record_shapes=True, on_trace_ready=export) as profile:
        for _ in range(6):
            training.step()
            profile.step()


def export_in_background():
    export = KinetoResult.export
    KinetoResult.export = lambda *given: print("exported on", threading.current_thread().name) or export(*given)
    capture("background", lambda: (training.step(), many_operators()), background_export=True)
    KinetoResult.export = export


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 99

    def __getitem__(self, index):
        time.sleep(usual)
        return 0


def faults():
    def launches():
        for _ in range(50):
            tiny.neg()

    square = torch.ones(*[64 if device.type == "cpu" else 1024] * 2, device=device)
    batches, counts = iter(torch.utils.data.DataLoader(SlowData())), {}
    for name, action in {"launches": launches, "copies": lambda: large.to(device, copy=True)}.items():
        counts[name] = times_in_a_step(action)
        capture(name, lambda action=action, name=name: ([action() is None for _ in counts[name]], training.step()))
    capture("starved", lambda: (next(batches), training.step()))
    capture("fixed", training.step)
    for name, read in {"item": torch.Tensor.item, "no item": id}.items():
        capture(name, lambda read=read: ([read((square @ square)[0, 0]) for _ in range(400)], training.wait()))


against_stock(), export_in_background(), faults()
