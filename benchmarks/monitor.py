"""What the monitor costs a job with 10 ms steps, and its memory over a million steps."""

import math
import tempfile
import time
from statistics import fmean

import psutil
import torch

from benchmarks import workload  # noqa: F401 (one thread, and quiet)
from benchmarks.scoring import score, timed
from profiler import Profiler
from profiler.bench.stats import median_interval

PAIRS, BLOCK_STEPS = 60, 60


def config(folder, is_on):
    return {
        "enable": is_on,
        "profile_type": "dynamic",
        "static_param": {"save_path": folder},
        "monitor": {"enable": True, "max_captures": 0},
    }


def overhead(folder):
    model = torch.nn.Sequential(*(layer for _ in range(8) for layer in (torch.nn.Linear(128, 128), torch.nn.GELU())))
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def train(batch):
        model(batch).sum().backward()
        optimizer.step(), optimizer.zero_grad()

    rows = 512
    for _ in range(4):
        batch = torch.randn(rows, 128)
        rows = int(rows * 0.010 / min(timed(lambda batch=batch: train(batch)) for _ in range(20)))

    def block(is_on):
        """The mean step, with every hook in use. The first steps, while the monitor learns the pace, are left out."""
        with Profiler(config(folder, is_on)) as prof:
            prof.attach(model, optimizer)
            for step, inputs in enumerate(prof.timed([batch] * (BLOCK_STEPS + 20))):
                if step == 20:
                    began = time.perf_counter()
                train(inputs)
                prof.step()
            return (time.perf_counter() - began) / BLOCK_STEPS

    pairs = [{is_on: block(is_on) for is_on in ((True, False) if pair % 2 else (False, True))} for pair in range(PAIRS)]
    low, middle, high = (
        100 * (math.exp(bound) - 1)
        for bound in median_interval((math.log(pair[True] / pair[False]) for pair in pairs), 0.95)
    )
    score(
        "slowdown with the monitor on, percent",
        middle,
        f"95% interval {low:.2f} to {high:.2f}; steps of {fmean(pair[False] for pair in pairs) * 1e3:.1f} ms",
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
