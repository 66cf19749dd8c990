"""The monitor beside a device: monitored.py cuda|stand-in SCENARIO. It prints what it saw as JSON."""

import _thread
import json
import sys
import threading
import time

import torch
import torch.distributed as dist
from gpu.hardware import choose, keep_journals
from torch.testing._internal.distributed.fake_pg import FakeStore

from profiler import Profiler, analyse
from profiler.capture.collectors.collectives import CollectiveCalls

gpu, is_real = choose(sys.argv[1]), sys.argv[1] == "cuda"
CONFIG = {
    "profile_type": "dynamic",
    "static_param": {"save_path": "out"},
    "monitor": {"enable": True, "max_captures": 0},
}
keep_journals()
gpu.begin()
held = torch.ones(8, device=gpu.device, requires_grad=True)


def collectives():
    """On NCCL with one rank, or on torch's fake backend."""
    if is_real:
        dist.init_process_group("cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    recorder = getattr(torch._C._distributed_c10d, "FlightRecorderHook", None)
    attached = recorder.attach(dist.group.WORLD, [0, 1]) if recorder and not is_real else None
    calls, tensor = CollectiveCalls(0), held.detach()
    dist.all_reduce(tensor), dist.broadcast(tensor, 0), torch.cuda.synchronize()

    def names(recorded):
        return [call.operation.replace("_", "") for own, _ in recorded for call in own]

    with gpu.capturing(torch.cuda.CUDAGraph()):
        tensor.neg()
        beside = []
        reader = threading.Thread(target=lambda: beside.extend(calls.from_recorder()))
        reader.start(), reader.join()
    seen = {"latest": names(calls.of_latest_steps()), "recorded": names(calls.from_recorder()), "beside": beside}
    seen |= {"recorders": len(calls.from_recorder()), "can_record": is_real or bool(attached)}
    calls.close()
    return seen


def statistics():
    threads, originals = set(), {name: getattr(torch.cuda, name) for name in ("memory_stats", "memory_allocated")}
    for name, original in originals.items():
        setattr(
            torch.cuda, name, lambda *given, own=original: threads.add(threading.current_thread().name) or own(*given)
        )
    with Profiler(CONFIG) as prof:
        for _ in range(120):
            gpu.busy(0.02), torch.cuda.synchronize(), prof.step()
    (rank,) = analyse("out").runs[0].ranks
    return {"threads": list(threads), "clock": rank.gpu and rank.gpu.clock_mhz, "peak": rank.peak_device_bytes}


def slow_hook(is_slow):
    time.sleep(1.5 * is_slow)


def on_autograds_thread(is_slow):
    """As on a GPU: the caller waits in native code, for a thread that Python did not start."""

    def _engine_run_backward(done):
        done.acquire()

    (done := _thread.allocate_lock()).acquire()
    _thread.start_new_thread(lambda: (slow_hook(is_slow), done.release()), ())
    _engine_run_backward(done)


def backward():
    with Profiler(CONFIG) as prof:
        for step in range(40):
            if is_real:
                loss = held.sum()
                loss.register_hook(lambda _, step=step: slow_hook(step == 30))
                loss.backward()
            else:
                on_autograds_thread(step == 30)
            gpu.busy(0.02), torch.cuda.synchronize(), prof.step()
    return [one.where for one in analyse("out").slow_steps if one.duration_us > 1e6]


print(json.dumps(globals()[sys.argv[2]]()))
