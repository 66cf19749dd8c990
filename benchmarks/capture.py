"""What capturing costs the job, beside stock torch.profiler."""

import functools
import gc
import random
import timeit
from statistics import fmean, median
from typing import NamedTuple

import torch

from benchmarks.running.figures import Median
from benchmarks.timing import timed
from benchmarks.workload import idle_stock_profiler, training_step
from profiler import Profiler

MINUTES = 8
KINDS = {"idle": 1, "level0": 2, "level1": 2}
FIGURES = [
    Median("idle ns", "Idle `step()`", unit=" ns"),
    Median("idle static", "Times cheaper than stock's, in static mode", at_least=25),
    Median("idle dynamic", "The same in dynamic mode", at_least=25),
    Median("idle monitor", "The same with the monitor on", at_least=5),
    Median("level0 pause", "Pause at level0", unit=" s"),
    Median("level0 plain", "Of the plain handler's", at_most=0.5),
    Median("level0 at once", "The same without what later steps lose"),
    Median("level0 gzip", "Of the gzip handler's", at_most=0.25),
    Median("level1 pause", "Pause at level1", unit=" s"),
    Median("level1 plain", "Of the plain handler's", at_most=0.75),
    Median("level1 at once", "The same without what later steps lose"),
    Median("level1 gzip", "Of the gzip handler's", at_most=0.25),
    Median("level0 step", "A recorded step at level0, of stock's", at_most=1.05),
    Median("level1 step", "A recorded step at level1, of stock's", at_most=1.05),
]
STEPS = 5
NORMAL_STEPS = 15


class Window(NamedTuple):
    step: float
    pause: float
    pause_at_once: float


def step_cost(profiler, calls):
    """Seconds for each call. The longest run would be unfair to stock, and the shortest would hide our threads."""
    with profiler:
        return median(timeit.repeat(profiler.step, number=calls, repeat=5)) / calls


def idle_step(folder):
    stock = step_cost(idle_stock_profiler(), 50_000)
    window = {"save_path": folder, "start_step": 10**9, "end_step": 10**9 + 1}
    modes = {"static": {}, "dynamic": {"profile_type": "dynamic"}, "monitor": {"monitor": {"enable": True}}}
    ours = {name: step_cost(Profiler({**config, "static_param": window}), 2_000_000) for name, config in modes.items()}
    return {"idle ns": ours["static"] * 1e9} | {f"idle {name}": stock / cost for name, cost in ours.items()}


def one_window(profiler, train):
    """The median recorded step, and all that the training thread loses to the end of the window.

    That is the step() that ends it, what the following steps take beyond normal ones while the trace is exported,
    published and freed, and the freeing of stock's events, which it leaves until its object is dropped.
    """
    gc.collect()
    normal = [timed(train) for _ in range(NORMAL_STEPS)]
    with profiler:
        train(), profiler.step()
        steps = [timed(lambda: (train(), profiler.step())) for _ in range(STEPS - 1)]
        train()
        lost, after = timed(profiler.step), []
        if isinstance(profiler, Profiler):
            while profiler.captures[0].state == "exported":
                after.append(timed(lambda: (train(), profiler.step())))
        else:
            lost += timed(lambda: setattr(profiler, "profiler", None))
    normal += [timed(train) for _ in range(NORMAL_STEPS)]
    return Window(median(steps), lost + max(sum(after) - len(after) * fmean(normal), 0), lost)


def pause(folder, train, level, seed):
    def stock(use_gzip):
        return torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=1, active=STEPS, repeat=1),
            on_trace_ready=torch.profiler.tensorboard_trace_handler(folder, use_gzip=use_gzip),
            record_shapes=level != "level0",
        )

    window = {"save_path": folder, "start_step": 1, "end_step": 1 + STEPS, "level": level}
    makers = {
        "ours": lambda: Profiler({"strict": True, "static_param": window}),
        "plain": lambda: stock(False),
        "gzip": lambda: stock(True),
    }
    windows = {name: one_window(makers[name](), train) for name in random.Random(seed).sample(list(makers), 3)}
    ours = windows["ours"]
    return {
        f"{level} pause": ours.pause,
        f"{level} plain": ours.pause / windows["plain"].pause,
        f"{level} gzip": ours.pause / windows["gzip"].pause,
        f"{level} at once": ours.pause_at_once / windows["plain"].pause_at_once,
        f"{level} step": ours.step / windows["plain"].step,
    }


@functools.cache
def warm_training_step():
    """A process's first capture imports hundreds of modules, which would count against whichever tool came first."""
    train = training_step()
    with torch.profiler.profile():
        train()
    return train


def trial(kind, seed, folder):
    if kind == "idle":
        return idle_step(str(folder))
    return pause(str(folder), warm_training_step(), kind, seed)
