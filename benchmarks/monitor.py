"""What the monitor costs a job with 10 ms steps, and its memory over a million steps."""

import contextlib
import ctypes
import itertools
import math
import multiprocessing
import os
import sys
import tempfile
import time
from statistics import median

import psutil
import torch

from benchmarks import workload  # noqa: F401 (one thread, and quiet)
from benchmarks.scoring import exit_status, score, timed
from profiler import Profiler
from profiler.bench.stats import median_interval

# A round is long enough to hold one of the monitor's writes.
ROUNDS, ROUND_SECONDS = 24, 10.5
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def config(folder, is_on):
    return {
        "enable": is_on,
        "profile_type": "dynamic",
        "static_param": {"save_path": folder},
        "monitor": {"enable": True, "max_captures": 0},
    }


def training_step_of(seconds):
    model = torch.nn.Sequential(*(layer for _ in range(8) for layer in (torch.nn.Linear(128, 128), torch.nn.GELU())))
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def train(batch):
        model(batch).sum().backward()
        optimizer.step(), optimizer.zero_grad()

    rows = 512
    for _ in range(4):
        batch = torch.randn(rows, 128)
        rows = int(rows * seconds / median(timed(lambda batch=batch: train(batch)) for _ in range(30)))
    return model, optimizer, train, batch


def job(folder, work, is_on, together, mean_steps):
    model, optimizer, train, batch = work
    with Profiler(config(folder, is_on)) as prof:
        prof.attach(model, optimizer)
        # The first steps, while the monitor learns the pace, are left out.
        for step, inputs in enumerate(prof.timed(itertools.repeat(batch)), -30):
            if step == 0:
                together.wait()
                began = time.perf_counter()
            elif step > 0 and (elapsed := time.perf_counter() - began) > ROUND_SECONDS:
                mean_steps[is_on] = elapsed / step
                return
            train(inputs)
            prof.step()


def side_by_side(folder, work, order):
    """The mean step without and with the monitor.

    A machine's speed drifts by far more than 1%, so both run at once and keep swapping cores. Each has one core for
    all of its threads.
    """
    fork = multiprocessing.get_context("fork")
    together, mean_steps = fork.Barrier(2), fork.Array("d", 2)
    jobs = [fork.Process(target=job, args=(folder, work, is_on, together, mean_steps)) for is_on in order]
    for process in jobs:
        process.start()
    cores = sorted(os.sched_getaffinity(0))[:2]
    while any(process.is_alive() for process in jobs):
        cores.reverse()
        for process, core in zip(jobs, cores, strict=True):
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{process.pid}/task"):
                    os.sched_setaffinity(int(thread), {core})
        time.sleep(0.03)
    return mean_steps[:]


def overhead(folder):
    # Otherwise glibc gives tensors back to the kernel, at a cost of several percent that depends on the heap's layout.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 25)
    Profiler(config(folder, True)).start().stop()  # Its imports, once for all rounds.
    orders = [(False, True), (True, False)] * (ROUNDS // 2)
    pairs = [side_by_side(folder, training_step_of(0.010), order) for order in orders]
    low, middle, high = (
        100 * (math.exp(bound) - 1) for bound in median_interval((math.log(on / off) for off, on in pairs), 0.95)
    )
    score(
        "slowdown with the monitor on, percent",
        middle,
        f"95% interval {low:.2f} to {high:.2f}; steps of {median(off for off, _ in pairs) * 1e3:.1f} ms",
        at_most=1,
    )


def memory(folder):
    sizes = []
    with Profiler(config(folder, True)) as prof:
        for _ in range(12):
            for _ in range(100):
                for _ in prof.timed(range(1000)):
                    with prof.span("work"):
                        prof.step()
                time.sleep(0.01)
            sizes.append(psutil.Process().memory_info().rss)
    score(
        "memory after a million more steps, of before",
        sizes[-1] / sizes[1],
        f"{(sizes[-1] - sizes[1]) / 1e6:+.1f} MB",
        at_most=1.01,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        overhead(scratch)
        memory(scratch)
    sys.exit(exit_status())
