"""The measuring core beside torch.utils.benchmark, and `compare` on a machine that is kept busy."""

import subprocess
import sys
import timeit
from statistics import median

import torch
from torch.utils.benchmark import Timer

from benchmarks.scoring import exit_status, score
from profiler.bench import compare, measure

TRIALS = 60
NOISE = """
import random, time
while True:
    until = time.perf_counter() + random.expovariate(20)
    while time.perf_counter() < until:
        bytes(1 << 20)
    time.sleep(random.expovariate(30))
"""


def overhead():
    def nothing():
        pass

    bare = min(timeit.repeat(nothing, number=10**6, repeat=3))
    score(
        "time added to a sample, microseconds",
        measure(nothing, runs=10**6, memory=False).mean_ms * 1e3 - bare,
        at_most=1,
    )


def agreement():
    for size in (64, 256, 768):
        matrix = torch.randn(size, size)

        def product(matrix=matrix):
            return matrix @ matrix

        ratios = []
        for _ in range(101):  # Many short turns, since the machine's speed drifts.
            theirs = Timer("product()", globals={"product": product}).blocked_autorange(min_run_time=0.04).median
            ours = measure(product, warmup=2, runs=int(0.04 / theirs) + 1, threads=1, memory=False)
            ratios.append(ours.p50_ms / 1e3 / theirs)
        score(
            f"median of a {size}-wide product: percent from torch's",
            abs(median(ratios) - 1) * 100,
            f"{theirs * 1e6:.0f} us",
            at_most=5,
        )


def verdicts():
    def summing(count):
        return lambda: sum(range(count))

    def trials(count):
        return [
            compare({"a": summing(20_000), "b": summing(count)}, check=False, seconds=0.25, seed=seed)
            .results["b"]
            .verdict
            for seed in range(TRIALS)
        ]

    busy = [subprocess.Popen([sys.executable, "-c", NOISE]) for _ in range(3)]
    try:
        same, slower = trials(20_000), trials(22_000)
    finally:
        for process in busy:
            process.kill()
            process.wait()
    score(
        "under load: a function called different from itself",
        1 - same.count("no difference") / TRIALS,
        f"of {TRIALS} trials",
        at_most=0.05,
    )
    score("under load: a 10% difference found", slower.count("slower") / TRIALS, f"of {TRIALS} trials", at_least=0.95)


if __name__ == "__main__":
    overhead()
    agreement()
    verdicts()
    sys.exit(exit_status())
