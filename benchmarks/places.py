"""What sampling stacks costs a recorded step, and whether our shares of a Trainer job are py-spy's."""

import gc
import subprocess
import sys
from pathlib import Path
from statistics import median

import torch

from benchmarks.py_spy import read_stacks, spy_command
from benchmarks.running.figures import Median
from benchmarks.timing import output_of, timed
from benchmarks.workload import training_step
from profiler import analyse
from profiler.capture.collectors.stack_samples import StackSampler

EXAMPLE = Path(__file__).parents[1] / "examples" / "slow_trainer.py"
FUNCTIONS = ("tokenise", "similarity_metric", "on_log", "_save_checkpoint")
WINDOWS = 8
PAIRS = 5

MINUTES = 5
KINDS = {"cost": 2, "shares": 1}
FIGURES = [
    Median("cost", "A recorded step with stack samples, of one without", at_most=1.03),
    *(Median(name, f"The share of `{name}`, apart from py-spy's", at_most=5, unit=" points") for name in FUNCTIONS),
]


def sampling_cost():
    """Recorded steps with and without the sampler take turns, since the machine's speed drifts."""
    train, ratios = training_step(), []

    def step(is_sampled):
        sampler = StackSampler() if is_sampled else None
        seconds = timed(train)
        if sampler:
            sampler.end()
        return seconds

    options = torch._C._profiler._ExperimentalConfig(trace_only=True)
    for _ in range(WINDOWS):
        gc.collect()  # Otherwise the last window's events are freed during a step of this one.
        with torch.profiler.profile(experimental_config=options):
            train()
            for _ in range(PAIRS):
                seconds = {is_sampled: step(is_sampled) for is_sampled in (len(ratios) % 2, 1 - len(ratios) % 2)}
                ratios.append(seconds[1] / seconds[0])
    return {"cost": median(ratios)}


def shares(folder):
    output_of([sys.executable, EXAMPLE])
    # py-spy's own status is often 1 when its child has ended well.
    subprocess.run([*spy_command("spy.txt"), "--", sys.executable, EXAMPLE, "--no-profiler"], capture_output=True)
    in_loop = [stack for stack in read_stacks(folder / "spy.txt") if stack.has_function("_inner_training_loop")]
    samples = sum(stack.samples for stack in in_loop)
    findings = analyse(folder / "profiling").captures[0].findings
    values = {}
    for function in FUNCTIONS:
        theirs = sum(stack.samples for stack in in_loop if stack.has_function(function)) / samples
        found = [finding for finding in findings if (finding.where or "").endswith(f" in {function}")]
        values[function] = 100 * abs(sum(finding.share for finding in found) - theirs) if found else 100
    return values


def trial(kind, _seed, folder):
    return sampling_cost() if kind == "cost" else shares(folder)
