"""What sampling stacks costs a recorded step, and whether our shares of a Trainer job are py-spy's."""

import gc
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles

import torch

from benchmarks.scoring import exit_status, score, timed
from benchmarks.workload import training_step
from profiler import analyse
from profiler.capture.recorders.python_samples import PythonSamples

EXAMPLE = Path(__file__).parents[1] / "examples" / "slow_trainer.py"
FUNCTIONS = ("tokenise", "similarity_metric", "on_log", "_save_checkpoint")
WINDOWS, PAIRS = 40, 5


def sampling_cost():
    """Recorded steps with and without the sampler take turns, since the machine's speed drifts."""
    train, ratios = training_step(), []

    def step(is_sampled):
        sampler = PythonSamples() if is_sampled else None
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
    low, _, high = quantiles(ratios)
    score(
        "recorded step with samples, of one without", median(ratios), f"quartiles {low:.3f}, {high:.3f}", at_most=1.03
    )


def shares(folder):
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--idle", "--format=raw", "--output=spy.txt", "--"]
    for command in ([sys.executable, EXAMPLE], [*spy, sys.executable, EXAMPLE, "--no-profiler"]):
        subprocess.run(command, cwd=folder, capture_output=True, check=command[0] == sys.executable)
    stacks = [line.rpartition(" ") for line in Path(folder, "spy.txt").read_text().splitlines()]
    in_loop = [(stack, int(count)) for stack, _, count in stacks if "_inner_training_loop (" in stack]
    findings = analyse(Path(folder, "profiling")).captures[0].findings
    for function in FUNCTIONS:
        theirs = sum(count for stack, count in in_loop if re.search(rf"[;.]{function} \(", stack)) / sum(
            one[1] for one in in_loop
        )
        found = [finding for finding in findings if (finding.where or "").endswith(f" in {function}")]
        ours = sum(finding.share for finding in found)
        detail = f"{ours:.1%} against {theirs:.1%}, at {found[0].where if found else 'no place'}"
        score(f"{function}: points from py-spy's share", abs(ours - theirs) * 100 if found else 100, detail, at_most=5)


if __name__ == "__main__":
    sampling_cost()
    with tempfile.TemporaryDirectory() as scratch:
        shares(scratch)
    sys.exit(exit_status())
