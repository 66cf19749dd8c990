"""What capturing costs the job, beside stock torch.profiler."""

import gc
import sys
import tempfile
import timeit
from statistics import fmean, median

import torch

from benchmarks.scoring import exit_status, score, timed
from benchmarks.workload import idle_stock_profiler, training_step
from profiler import Profiler

STEPS, ROUNDS, NORMAL_STEPS = 5, 9, 15


def step_cost(profiler, calls):
    """Seconds for each call. The longest run would be unfair to stock, and the shortest would hide our threads."""
    with profiler:
        return median(timeit.repeat(profiler.step, number=calls, repeat=5)) / calls


def idle_step(folder):
    stock = step_cost(idle_stock_profiler(), 50_000)
    window = {"save_path": folder, "start_step": 10**9, "end_step": 10**9 + 1}
    modes = {
        "static": ({}, 25),
        "dynamic": ({"profile_type": "dynamic"}, 25),
        "monitor on": ({"monitor": {"enable": True}}, 5),
    }
    for name, (config, target) in modes.items():
        ours = step_cost(Profiler({**config, "static_param": window}), 2_000_000)
        score(
            f"idle step(), {name}: times cheaper",
            stock / ours,
            f"{ours * 1e9:.0f} ns against {stock * 1e9:.0f} ns",
            at_least=target,
        )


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
    return median(steps), lost + max(sum(after) - len(after) * fmean(normal), 0), lost


def pause(folder, train, level):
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
    runs = {name: [] for name in makers}
    for round_ in range(ROUNDS):
        for name in [*makers, *makers][round_ % 3 :][:3]:
            runs[name].append(one_window(makers[name](), train))
    steps, pauses = ({name: median(run[at] for run in runs[name]) for name in runs} for at in (0, 1))

    def ratio(peer, at):
        """Within each round, since the machine's speed drifts between them."""
        return median(ours[at] / theirs[at] for ours, theirs in zip(runs["ours"], runs[peer], strict=True))

    for peer, target in (("plain", {"level0": 0.5, "level1": 0.75}[level]), ("gzip", 0.25)):
        score(
            f"pause at {level}, of the {peer} handler's",
            ratio(peer, 1),
            f"{pauses['ours']:.2f} s against {pauses[peer]:.2f} s",
            at_most=target,
        )
    score("the same without the later steps' loss, of the plain handler's", ratio("plain", 2))
    score(
        f"recorded step at {level}, of stock's",
        ratio("plain", 0),
        f"{steps['ours'] * 1e3:.1f} ms against {steps['plain'] * 1e3:.1f} ms",
        at_most=1.05,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        idle_step(scratch)
        for level_name in ("level0", "level1"):
            pause(scratch, training_step(), level_name)
    sys.exit(exit_status())
