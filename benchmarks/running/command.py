"""The command line of the benchmarks."""

import argparse
import compileall
import importlib
import itertools
import math
import random
import signal
import sys
from pathlib import Path

from benchmarks import NAMES
from benchmarks.running.budget import Run
from benchmarks.running.figures import table_of, worse_figures
from benchmarks.running.trials import (
    PUBLISHED,
    ROOT,
    RUNS,
    current_commit,
    current_machine,
    distinct,
    read_trials,
)

FINE = 0
WORSE = 1
NOT_MEASURED = 2
INTERRUPTED = 130
FEW_TRIALS = 6


def minutes(text):
    value = float(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is no time. Give a number of minutes above 0, such as 2 or 0.5.")
    return value


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("Ask for one trial or more.")
    return int(text)


def parse(arguments):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Runs benchmarks. The exit status is 1 if a figure is worse than the published one, "
        "and 2 if a benchmark could not be measured.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(NAMES)}")
    parser.add_argument("--minutes", type=minutes, help="the budget of each, in place of its own")
    parser.add_argument("--trials", type=count, help="end after this many, if the budget has not ended it")
    parser.add_argument("--kind", action="append", help="only this kind of trial")
    parser.add_argument("--seed", type=int, help="repeat the one trial with this --kind and seed")
    parser.add_argument("--runs", type=Path, default=RUNS, help="the folder for the trials' lines")
    options = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"There is no benchmark named {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    if options.kind and len(options.names) != 1:
        parser.error("Each benchmark has kinds of its own, so name one benchmark with --kind.")
    if options.seed is not None and len(options.kind or []) != 1:
        parser.error("To repeat a trial, give its --kind as well as its --seed.")
    return options


def measure(benchmark, options, published_folder=PUBLISHED):
    """Runs one benchmark, prints its table, and returns the exit status."""
    name = benchmark.__name__.rpartition(".")[2]
    if unknown := [kind for kind in options.kind or [] if kind not in benchmark.KINDS]:
        print(f"{name} has no kind {unknown[0]}. Choose from: {', '.join(benchmark.KINDS)}.", file=sys.stderr)
        return NOT_MEASURED
    budget = options.minutes or benchmark.MINUTES
    commit = current_commit()
    machine = current_machine()
    is_repeat = options.seed is not None
    # A trial is mostly repeated because it went wrong, so counting it again would bend the rates.
    path = options.runs.absolute() / (f"{name}-repeated.jsonl" if is_repeat else f"{name}.jsonl")
    published_path = published_folder / f"{name}.jsonl"
    published = read_trials(published_path)
    known = [] if is_repeat else distinct([*published, *read_trials(path)])
    earlier = [trial for trial in known if (trial.commit, trial.machine) == (commit, machine)]
    new_seeds = iter(lambda: random.SystemRandom().randrange(10**9), None)
    seeds = iter([options.seed]) if is_repeat else itertools.islice(new_seeds, options.trials)

    print(f"\n## {name}, at {commit}, for at most {budget:g} minutes. Its trials go to {path}", flush=True)
    run = Run(benchmark, path, commit, machine, earlier, published)
    try:
        run.run(budget * 60, options.kind or list(benchmark.KINDS), seeds)
    except KeyboardInterrupt:
        print(f"Interrupted. The {len(run.trials)} trials that had ended are kept.", file=sys.stderr)
        return INTERRUPTED
    if all(trial.values["broke"] for trial in run.trials):
        remedy = (
            "The errors are above." if run.trials else "Give it more --minutes, on a machine that is otherwise idle."
        )
        print(f"No trial of {name} came to its end. {remedy}", file=sys.stderr)
        return NOT_MEASURED

    trials = [*earlier, *run.trials]
    print(f"{len(run.trials)} new trials, and {len(earlier)} earlier ones of this code.\n")
    print(table_of(benchmark, trials), flush=True)
    unpublished = [trial for trial in trials if trial not in published]
    # Kinds differ in their figures, so a short run is set against the same kinds alone.
    shared_kinds = {trial.kind for trial in unpublished} & {trial.kind for trial in published}
    before = [trial for trial in published if trial.kind in shared_kinds]
    now = [trial for trial in unpublished if trial.kind in shared_kinds]
    worse = worse_figures(benchmark, before, now)
    if not worse:
        counts = f"{len(now)} trials against {len(before)} published ones of the same kinds"
        caveat = " With so few, even a large change may not show." if min(len(now), len(before)) < FEW_TRIALS else ""
        print(f"\nNo figure is shown to be worse, in {counts}.{caveat}")
    for figure in worse:
        print(f"Worse than published: {figure.label}: {figure.row(now)[1]}, against {figure.row(before)[1]}.")
    return WORSE if worse else FINE


def main(arguments=None):
    options = parse(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    # As pip does on installing. The peers have their bytecode too.
    compileall.compile_dir(ROOT / "profiler", quiet=1)
    statuses = []
    for name in options.names or NAMES:
        statuses.append(measure(importlib.import_module(f"benchmarks.{name}"), options))
        if statuses[-1] == INTERRUPTED:
            return INTERRUPTED
    return WORSE if WORSE in statuses else max(statuses)
