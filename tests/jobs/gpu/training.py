"""Real training on a device or the CPU: training.py cuda|cpu [PART ...]. Each part writes into a folder of its name.

A fault is captured, and then captured again fixed, so that the predicted gain can be set against the real one.
"""

import json
import sys
import threading
import time
from functools import partial
from pathlib import Path

import torch
from common import many_operators

from profiler import Profiler
from profiler.capture.recorders.kineto import KinetoResult
from profiler.cli.doctor_jobs import Training

device = torch.device(sys.argv[1])
# On the CPU, short steps keep the recording of this job small.
training = Training(device, step_seconds=0.04 if device.type == "cuda" else 0.01)
tiny = torch.ones(8, device=device)
large = torch.ones((100 if device.type == "cuda" else 40) << 20, dtype=torch.uint8)
usual = training.seconds(training.step)


def capture(folder, step, **top):
    """The steps before the window tell how much recording slows the job."""
    window = {"save_path": folder, "start_step": 8, "end_step": 12, "analyse_flag": False}
    with Profiler({"static_param": window, "strict": True, **top}) as prof:
        for _ in range(12):
            step()
            prof.step()


def times_in_a_step(action):
    return range(max(round(usual / training.seconds(lambda: (action(), training.wait()), 5)), 1))


def against_stock():
    capture("ours", training.step)
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=4, repeat=1)
    # By default the file would be named after the host.
    export = torch.profiler.tensorboard_trace_handler("stock", worker_name="stock")
    with torch.profiler.profile(schedule=schedule, record_shapes=True, on_trace_ready=export) as profile:
        for _ in range(6):
            training.step()
            profile.step()


def export_in_background():
    export = KinetoResult.export

    def note_thread(*given):
        Path("export_thread.json").write_text(json.dumps(threading.current_thread().name))
        return export(*given)

    KinetoResult.export = note_thread
    capture("background", lambda: (training.step(), many_operators()), background_export=True)
    KinetoResult.export = export


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 99

    def __getitem__(self, index):
        time.sleep(usual)
        return 0


def square_to_read_from():
    """A GPU needs longer for its product than the host needs to launch it, so only a wait can leave the GPU idle."""
    if device.type == "cpu":
        return torch.ones(64, 64)
    square = torch.randn(1024, 1024, device=device, dtype=training.dtype)
    while training.seconds(partial(multiply_ten_times, square)) < 10 * 80e-6:
        square = torch.randn(len(square) + 512, len(square) + 512, device=device, dtype=training.dtype)
    return square


def multiply_ten_times(square):
    for _ in range(10):
        square @ square
    training.wait()


def launch_small_operators():
    for _ in range(50):
        tiny.neg()


def copy_to_the_device():
    large.to(device, copy=True)


def capture_with(name, action, then):
    """The action is repeated until it takes as long as a usual step."""
    repeats = times_in_a_step(action)

    def step():
        for _ in repeats:
            action()
        then()

    capture(name, step)


def faults():
    square = square_to_read_from()
    batches = iter(torch.utils.data.DataLoader(SlowData()))
    # Training ends with a wait for the GPU. That wait would keep the launches from overlapping, and rightly come first.
    capture_with("launches", launch_small_operators, training.step if device.type == "cpu" else lambda: None)
    capture_with("copies", copy_to_the_device, training.step)
    capture("starved", lambda: (next(batches), training.step()))
    capture("fixed", training.step)
    for name, read in {"item": torch.Tensor.item, "no item": id}.items():
        capture(
            name,
            lambda read=read: (
                [read((square @ square)[0, 0]) for _ in range(400 if square.is_cuda else 40)],
                training.wait(),
            ),
        )


parts = {"faults": faults, "against_stock": against_stock, "export_in_background": export_in_background}
for part in sys.argv[2:] or parts:
    parts[part]()
