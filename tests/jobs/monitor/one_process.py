"""Jobs of one process, with the monitor alone. Each is monitored into a folder of its name."""

import contextlib
import json
import os
import queue
import signal
import threading
import time
from pathlib import Path
from statistics import fmean, median
from types import SimpleNamespace

import torch

from profiler import Profiler
from profiler.capture import devices


def monitored(folder, **options):
    options = {"enable": True, "hang_seconds": 2, "max_captures": 0, "ignore_steps": 0, **options}
    return Profiler({"profile_type": "dynamic", "monitor": options, "static_param": {"save_path": folder}})


def save_weights():
    time.sleep(0.4)


def idle_server():
    requests = queue.Queue()

    def client():
        for number in range(40):
            time.sleep(3 if number == 30 else 0.01)
            requests.put(number)

    threading.Thread(target=client).start()
    with monitored("idle") as prof:
        for _ in range(40):
            requests.get()
            prof.step()


def threaded_server():
    def serve():
        for _ in range(20):
            began = time.perf_counter()
            time.sleep(0.1)
            prof.step()
            lengths.append(time.perf_counter() - began)

    lengths = []
    with monitored("threads") as prof:
        threads = [threading.Thread(target=serve) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    Path("threads.json").write_text(json.dumps([median(lengths) * 1e6, len(threads) / fmean(lengths)]))


class Device:
    """A stand-in for a GPU. Its one busy stream is a time at which all queued work is done."""

    busy_until, has_statistics = 0.0, True

    class Event:
        def __init__(self, enable_timing):
            self.at = None

        def record(self, stream):
            self.at = max(time.perf_counter(), Device.busy_until * stream.is_busy)

        def query(self):
            return time.perf_counter() >= self.at

        def elapsed_time(self, later):
            assert self.query() and later.query()
            return (later.at - self.at) * 1e3

    def memory_allocated(self, _):
        if not self.has_statistics:
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")
        return 1

    is_initialized = device_count = staticmethod(lambda: 1)
    current_device = staticmethod(lambda: 0)
    is_current_stream_capturing = staticmethod(lambda: False)
    current_stream = staticmethod(lambda _: SimpleNamespace(is_busy=True))
    Stream = staticmethod(lambda _: SimpleNamespace(is_busy=False))


def host_runs_ahead(folder, device):
    usual, devices.accelerator = devices.accelerator, lambda: device
    weight = torch.ones(2, requires_grad=True)

    def launch(_):
        Device.busy_until = max(Device.busy_until, time.perf_counter()) + 0.02

    weight.register_hook(launch)
    with monitored(folder, ignore_steps=10) as prof:
        for step in range(80):
            weight.sum().backward()
            if step % 10 == 9:
                time.sleep(max(Device.busy_until - time.perf_counter(), 0))
            prof.step()
    devices.accelerator = usual


def events():
    prof, seen = monitored("events"), []
    prof.on_event(lambda _: 1 / 0)
    prof.on_event(lambda _: threading.Event().wait())
    prof.on_event(seen.append)
    before = prof.metrics()

    def has_seen(kind):
        return any(event.kind == kind for event in seen)

    def step(seconds):
        began = time.perf_counter()
        time.sleep(seconds)
        torch.ones(4).sum()
        prof.step()
        lengths.append(time.perf_counter() - began)

    lengths = []
    with prof:
        for number in range(50):
            step(0.01)
            if number == 20:
                save_weights()
            while number == 30 and not has_seen("hang"):
                time.sleep(0.01)
        while not (metrics := prof.metrics()).get("step_ms/p50"):
            step(0.01)
        median_ms = median(lengths) * 1e3
        while not has_seen("slowdown"):
            step(0.06)
        prof.trigger()
        while not has_seen("capture"):
            step(0.06)
    Path("events.json").write_text(json.dumps([before, metrics, [vars(event) for event in seen], median_ms]))


idle_server()
threaded_server()
host_runs_ahead("ahead", Device())
Device.has_statistics = False
host_runs_ahead("pluggable", Device())
events()
with contextlib.suppress(ZeroDivisionError), monitored("exception") as prof:
    for step in range(20):
        prof.step()
        1 / (15 - step)
with monitored("sigterm") as prof:
    for _ in range(20):
        prof.step()
    os.kill(os.getpid(), signal.SIGTERM)
