"""How often `compare --command`, `diff` and hyperfine are right.

Two trials run at once, so that each is the other's noise.
"""

import json
import math
import shlex
import shutil
import sys
import time
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.running.figures import Median, Rate
from benchmarks.timing import output_of, timed
from profiler.common.statistics import student_t

MINUTES = 20
AT_ONCE = 2
KINDS = {
    f"{bound} {ranks} {pair}": 1 for bound in ("compute", "loader") for ranks in (1, 2) for pair in ("same", "changed")
}
FIGURES = [
    Rate("compare false", "`compare` calls a job different from itself", at_most=0.05),
    Rate("compare found", "It finds the change", at_least=0.95),
    Rate("compare holds", "Its interval holds the change", at_least=0.9),
    Median("compare width", "The width of its interval", unit="%"),
    Median("compare seconds", "The time that it takes", unit=" s"),
    Rate("diff false", "`diff` calls a job different from itself", at_most=0.05),
    Rate("diff found", "It finds the change"),
    Rate("hyperfine false", "hyperfine calls a job different from itself"),
    Rate("hyperfine found", "It finds the change"),
    Median("hyperfine width", "The width of its interval", unit="%"),
]
CHANGE = 1.1
JOB = Path(__file__).with_name("compared_job.py")
# Enough for the steps to be about half of a run.
HYPERFINE_STEPS = 100
# hyperfine gets as much time as `compare` took, so it would halve the number of trials if it were in all of them.
HYPERFINE_EVERY = 3


def command(bound, ranks, work, *arguments):
    return shlex.join(
        [
            "env",
            "OMP_NUM_THREADS=1",
            f"TWO_RANKS={'1' * (ranks - 1)}",
            sys.executable,
            *map(str, (JOB, bound, work, *arguments)),
        ]
    )


def profiler(*arguments):
    return json.loads(output_of([sys.executable, "-m", "profiler", *arguments, "--json"]))


def by_compare(bound, ranks, work):
    commands = [f"--command={command(bound, ranks, pieces)}" for pieces in (10, work)]
    _, result = profiler("compare", *commands)["results"].values()
    return result["verdict"], result["low"], result["high"]


def by_diff(bound, ranks, work):
    for folder, pieces in (("a", 10), ("b", work)):
        output_of(command(bound, ranks, pieces, 30, folder), shell=True)
    return profiler("diff", "a", "b")["outcome"]


def by_hyperfine(bound, ranks, work, seconds):
    """It gives no verdict, so its runs get Welch's test at 99%, as many of them as fit in those seconds."""
    commands = [command(bound, ranks, pieces, HYPERFINE_STEPS) for pieces in (10, work)]
    runs = max(round(seconds / 2 / timed(lambda: output_of(commands[0], shell=True))), 2)
    output_of(["hyperfine", f"--runs={runs}", "--export-json=h.json", *commands])
    old, new = (list(map(math.log, side["times"])) for side in json.loads(Path("h.json").read_text())["results"])
    change = fmean(new) - fmean(old)
    margin = student_t(2 * runs - 2, 0.01) * math.hypot(stdev(old), stdev(new)) / runs**0.5
    verdict = "no difference"
    if abs(change) > margin:
        verdict = "slower" if change > 0 else "faster"
    return verdict, math.exp(change - margin), math.exp(change + margin)


def trial(kind, seed, _folder):
    bound, ranks, pair = kind.split()
    job = (bound, int(ranks), 10 if pair == "same" else 11)
    verdicts = {}
    began = time.monotonic()
    verdicts["compare"], low, high = by_compare(*job)
    seconds = time.monotonic() - began
    values = {"compare seconds": seconds, "compare width": 100 * (high - low), "low": low, "high": high}
    verdicts["diff"] = by_diff(*job)
    if seed % HYPERFINE_EVERY == 0 and shutil.which("hyperfine"):
        verdicts["hyperfine"], their_low, their_high = by_hyperfine(*job, seconds)
        values["hyperfine width"] = 100 * (their_high - their_low)
    if pair == "same":
        values |= {f"{tool} false": verdict in ("faster", "slower") for tool, verdict in verdicts.items()}
        is_right = not values["compare false"] and not values["diff false"]
    else:
        values |= {f"{tool} found": verdict == "slower" for tool, verdict in verdicts.items()}
        values["compare holds"] = low <= CHANGE <= high
        is_right = values["compare found"] and values["compare holds"]
    if not is_right:
        values["miss"] = f"The verdicts were {verdicts}, and our interval {low:.3f} to {high:.3f}."
    return values
