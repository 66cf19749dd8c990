"""`record()` beside stock torch.profiler's table."""

import sys
from functools import partial

import torch

import profiler
from benchmarks.scoring import exit_status, score, timed
from benchmarks.workload import training_step


def ours(block):
    with profiler.record() as recording:
        block()
    return str(recording)


def stock(block):
    with torch.profiler.profile(record_shapes=True) as profile:
        block()
    return profile.key_averages().table()


def one_off():
    layer, batch, train = torch.nn.Linear(64, 64), torch.ones(8, 64), training_step()
    small, large = partial(layer, batch), lambda: [train() for _ in range(3)]
    score("a small block, the first time, seconds", timed(partial(ours, small)))
    times = [min(timed(partial(tool, small)) for _ in range(5)) for tool in (ours, stock)]
    score("a small block, seconds", times[0], f"against stock's {times[1]:.3f}")
    times = [min(timed(partial(tool, large)) for _ in range(2)) for tool in (ours, stock)]
    score("a large block, of stock's time", times[0] / times[1], f"{times[0]:.2f} s against {times[1]:.2f}", at_most=1)


if __name__ == "__main__":
    one_off()
    sys.exit(exit_status())
