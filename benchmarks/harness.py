"""The measuring core beside torch.utils.benchmark, and `compare` on a machine that is kept busy."""

import random
import timeit
from statistics import median

import torch
from torch.utils.benchmark import Timer

from benchmarks.running.figures import Median, Rate
from benchmarks.timing import busy_processes
from profiler.bench import compare, measure

MINUTES = 3
KINDS = {"overhead": 1, "agreement": 1, "verdicts": 12}
FIGURES = [
    Median("overhead", "Time that `measure` adds to a sample", at_most=1, unit=" µs"),
    Median("apart", "Its median of a matmul, apart from `torch.utils.benchmark`'s", at_most=5, unit="%"),
    Rate("false", "`compare` calls a function different from itself, beside three busy processes", at_most=0.05),
    Rate("found", "It finds a 10% difference there", at_least=0.95),
]
NOISE = """
import random, time
while True:
    until = time.perf_counter() + random.expovariate(20)
    while time.perf_counter() < until:
        bytes(1 << 20)
    time.sleep(random.expovariate(30))
"""


def overhead(_seed):
    def nothing():
        pass

    # A million calls in seconds is one call in microseconds.
    bare = min(timeit.repeat(nothing, number=10**6, repeat=3))
    return {"overhead": measure(nothing, runs=10**6, memory=False).mean_ms * 1e3 - bare}


def agreement(seed):
    size = random.Random(seed).choice([64, 256, 768])
    matrix = torch.randn(size, size)

    def product():
        return matrix @ matrix

    ratios = []
    for _ in range(101):  # Many short turns, since the machine's speed drifts.
        theirs = Timer("product()", globals={"product": product}).blocked_autorange(min_run_time=0.04).median
        ours = measure(product, warmup=2, runs=int(0.04 / theirs) + 1, threads=1, memory=False)
        ratios.append(ours.p50_ms / 1e3 / theirs)
    return {"apart": abs(median(ratios) - 1) * 100, "size": size}


def verdicts(seed):
    def verdict_against(count):
        functions = {"a": lambda: sum(range(20_000)), "b": lambda: sum(range(count))}
        return compare(functions, check=False, seconds=0.25, seed=seed).results["b"].verdict

    with busy_processes(3, NOISE):
        return {"false": verdict_against(20_000) != "no difference", "found": verdict_against(22_000) == "slower"}


def trial(kind, seed, _folder):
    return {"overhead": overhead, "agreement": agreement, "verdicts": verdicts}[kind](seed)
