"""`record()` beside stock torch.profiler's table."""

from functools import partial

import torch

import profiler
from benchmarks.running.figures import Median
from benchmarks.timing import timed
from benchmarks.workload import training_step

MINUTES = 2
KINDS = {"a small and a large block": 1}
FIGURES = [
    Median("small seconds", "`record()` of one small layer", unit=" s"),
    Median("small", "Of stock's time", at_most=5),
    Median("large seconds", "`record()` of three steps of the workload", unit=" s"),
    Median("large", "Of stock's time", at_most=1),
]


def ours(block):
    with profiler.record() as recording:
        block()
    return str(recording)


def stock(block):
    with torch.profiler.profile(record_shapes=True) as profile:
        block()
    return profile.key_averages().table()


def trial(_kind, _seed, _folder):
    small = partial(torch.nn.Linear(64, 64), torch.ones(8, 64))
    train = training_step()

    def large():
        for _ in range(3):
            train()

    values = {}
    for name, block, repeats in (("small", small, 5), ("large", large, 1)):
        own, theirs = (min(timed(partial(tool, block)) for _ in range(repeats)) for tool in (ours, stock))
        values[f"{name} seconds"] = own
        values[name] = own / theirs
    return values
