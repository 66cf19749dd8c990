"""Captures beside a device: capturing.py cuda|stand-in SCENARIO. It prints what it saw as JSON."""

import contextlib
import json
import os
import signal
import sys
import time
from statistics import median

import torch
from common import make, wait_until_settled, work
from gpu.hardware import choose, keep_journals

from profiler import Profiler
from profiler.bench import measure

gpu = choose(sys.argv[1])
seen = {}
keep_journals()


def run(prof, steps, action=lambda _: gpu.busy(0.002)):
    for step in range(steps):
        action(step)
        prof.step()


def pace():
    """The stand-in is asked whether it is attached, since a busy machine would skew its pace."""
    if gpu.is_tracing() is not None:
        return 2 if gpu.is_tracing() else 1
    lengths = []
    for _ in range(60):
        began = time.perf_counter()
        gpu.launches()
        torch.cuda.synchronize()
        lengths.append(time.perf_counter() - began)
    return median(lengths)


def two_windows():
    gpu.begin()
    before = pace()
    with make(10, 12, every=3, repeat=2) as prof:
        run(prof, 16, lambda _: gpu.launches())
        wait_until_settled(prof)
        run(prof, 30, lambda _: gpu.launches())
    seen.update(pace=pace() / before, variable=os.environ.get("TEARDOWN_CUPTI"))
    seen.update(contexts=gpu.contexts(), index=gpu.index)
    return prof


def stopped_early():
    gpu.begin()
    before = pace()
    with contextlib.suppress(ZeroDivisionError), make(1, 9) as prof:
        run(prof, 3)
        1 / (not sys.argv[3:])
    seen["pace"] = pace() / before
    return prof


def dead_peer():
    def checkpoint(*_):
        wait_until_settled(prof)
        print(json.dumps({"captures": [vars(one) for one in prof.captures]}), flush=True)
        os._exit(0)

    gpu.begin()
    signal.signal(signal.SIGTERM, checkpoint)
    prof = make(1, 9).start()
    run(prof, 3)
    prof._session.set_paused(bool(sys.argv[3:]))
    gpu.busy(90)
    os.kill(os.getpid(), signal.SIGTERM)
    signal.pause()


def device_error():
    gpu.begin()
    prof = make(1, 9).start()
    run(prof, 3)
    gpu.break_device()
    prof.stop()
    return prof


def full_buffers():
    gpu.begin()

    def fill():
        gpu.fill_buffers()
        torch.cuda.synchronize()
        seen["were_full"] = torch.autograd._is_kineto_stopped()

    with make(2, 6, level="level0") as prof:
        run(prof, 7, lambda step: fill() if step == int(sys.argv[3]) else gpu.busy(0.002))
    return prof


def late_kernels():
    gpu.begin()
    with make(2, 4) as prof:
        run(prof, 2, lambda step: gpu.busy(0.5 * step))
        seen["is_idle"] = torch.cuda.current_stream().query()
        run(prof, 2, lambda step: gpu.busy(0.002 + float(sys.argv[3]) * step))
    return prof


def host_job():
    memory = {"enable": True, "mem_info": True}
    with make(top={"monitor": {"enable": True}, "memory_profile": memory}) as prof:
        run(prof, 6, lambda _: work())
        prof.metrics()
    seen.update(is_initialized=torch.cuda.is_initialized(), contexts=gpu.contexts())
    return prof


def device_comes_late():
    with make(0, 2) as prof:
        gpu.begin()
        run(prof, 2)
    return prof


def step_inside_a_graph():
    """One capture has the step at which a window would open, and the next the one at which it would end."""
    gpu.begin()
    value = torch.zeros(1, device=gpu.device)
    with make(2, 5, warmup_steps=0) as prof:
        for step in range(8):
            if step in (1, 4):
                with gpu.capturing(graph := torch.cuda.CUDAGraph()):
                    value += 1
                    prof.step()
                graph.replay()
            else:
                run(prof, 1)
    seen["value"] = value.item()
    return prof


def without_host():
    gpu.begin()
    with make(with_cpu=False) as prof:
        run(prof, 6, lambda _: (gpu.busy(0.002), time.sleep(0.02)))
    return prof


def peaks():
    prof = Profiler({"enable": False, "memory_profile": {"enable": True, "mem_info": True}})
    seen["was_initialized"] = torch.cuda.is_initialized()
    gpu.begin()
    with prof:
        run(prof, 2, lambda step: gpu.allocate((300, 100)[step] * 10**6))
    seen.update(contexts=gpu.contexts(), index=gpu.index)
    return prof


def host_runs_ahead():
    if sys.argv[3:]:
        gpu.plug_allocator()
    gpu.begin()
    config = {"profile_type": "dynamic", "static_param": {"save_path": "out"}}
    with Profiler({**config, "monitor": {"enable": True, "max_captures": 0}}) as prof:
        run(prof, 80, lambda step: (gpu.busy(0.02), step % 10 == 9 and torch.cuda.synchronize()))
        # The host is far ahead as the monitor sets its clock by the device's again.
        run(prof, 70, lambda _: (gpu.busy(0.02), time.sleep(0.016)))
        torch.cuda.synchronize()
    return prof


def nsight():
    gpu.begin()
    with make(top={"engine": "nsight"}) as prof:
        run(prof, 6)
    return prof


def random_state():
    gpu.begin()
    torch.cuda.manual_seed_all(7)
    before, inside = torch.cuda.get_rng_state_all(), []
    measure(lambda: inside.append(torch.cuda.get_rng_state_all()), warmup=0, runs=1, device="cpu", memory=False)
    seen["was_seeded"] = not torch.equal(before[-1], inside[0][-1])
    seen["is_restored"] = all(map(torch.equal, before, torch.cuda.get_rng_state_all()))
    return Profiler()


captures = globals()[sys.argv[2]]().captures
print(json.dumps({"captures": [vars(capture) for capture in captures], **seen}), flush=True)
if sys.argv[2] == "device_error":
    os._exit(0)
