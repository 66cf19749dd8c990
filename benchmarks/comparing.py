"""How often `compare --command`, `diff` and hyperfine are right: python -m benchmarks.comparing [TRIALS]

The trials go through all kinds of job in turn, and every second round of them runs beside a busy process.
"""

import contextlib
import itertools
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.scoring import exit_status, score
from profiler.intervals import student_t

TRIALS, CHANGE = 40, 1.1
JOB = Path(__file__).with_name("compared_job.py")
KINDS = list(itertools.product((False, True), ("compute", "loader"), (1, 2)))
# Enough for the steps to be about half of a run.
HYPERFINE_STEPS = 100


def command(bound, ranks, work, *arguments):
    return shlex.join(
        ["env", f"TWO_RANKS={'1' * (ranks - 1)}", sys.executable, *map(str, (JOB, bound, work, *arguments))]
    )


def profiler(*arguments):
    done = subprocess.run([sys.executable, "-m", "profiler", *arguments, "--json"], capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else sys.exit(done.stderr)


def by_compare(bound, ranks, work):
    """Whether it calls them different, its interval, and the seconds that it took."""
    began, commands = time.monotonic(), [f"--command={command(bound, ranks, one)}" for one in (10, work)]
    _, result = profiler("compare", *commands)["results"].values()
    return result["verdict"] in ("faster", "slower"), result["low"], result["high"], time.monotonic() - began


def by_diff(bound, ranks, work):
    for folder, own in (("a", 10), ("b", work)):
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run(command(bound, ranks, own, 30, folder), shell=True, check=True, capture_output=True)
    return profiler("diff", "a", "b")["outcome"] in ("faster", "slower")


def by_hyperfine(bound, ranks, work, seconds):
    """It gives no verdict, so its runs get Welch's test at 99%, as many of them as fit in those seconds."""
    commands = [command(bound, ranks, one, HYPERFINE_STEPS) for one in (10, work)]
    began = time.monotonic()
    subprocess.run(commands[0], shell=True, check=True)
    runs = max(round(seconds / 2 / (time.monotonic() - began)), 2)
    subprocess.run(["hyperfine", f"--runs={runs}", "--export-json=h.json", *commands], check=True, capture_output=True)
    old, new = ([math.log(one) for one in side["times"]] for side in json.loads(Path("h.json").read_text())["results"])
    change, margin = (
        fmean(new) - fmean(old),
        student_t(2 * runs - 2, 0.01) * math.hypot(stdev(old), stdev(new)) / runs**0.5,
    )
    return abs(change) > margin, math.exp(change - margin), math.exp(change + margin)


@contextlib.contextmanager
def busy_process(is_wanted):
    process = is_wanted and subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        if process:
            process.kill(), process.wait()


def main(trials=TRIALS, hyperfine_trials=TRIALS):
    counts = Counter()
    hyperfine_trials = min(hyperfine_trials, trials) * bool(shutil.which("hyperfine"))
    for trial, (is_busy, bound, ranks) in zip(range(trials), itertools.cycle(KINDS), strict=False):
        for name, work in (("same", 10), ("changed", 11)):
            with busy_process(is_busy):
                differs, low, high, seconds = by_compare(bound, ranks, work)
                found = {"compare": differs and (name == "same" or low > 1), "holds": low <= CHANGE <= high}
                found["diff"] = by_diff(bound, ranks, work)
                if trial < hyperfine_trials:
                    found["hyperfine"], *interval = by_hyperfine(bound, ranks, work, seconds)
                    found["hyperfine holds"] = interval[0] <= CHANGE <= interval[1]
            counts.update((name, key) for key, value in found.items() if value)
            print(
                f"{trial} {bound} x{ranks} busy={is_busy} {name}: {low:.3f} to {high:.3f} in {seconds:.0f} s",
                found,
                flush=True,
            )
    score("trials", trials, at_least=TRIALS)
    for tool in ("compare", "diff"):
        score(f"{tool}: a job differs from itself", counts["same", tool], at_most=trials // 20)
    score("compare: finds the 10% change", counts["changed", "compare"], at_least=0.95 * trials)
    score("compare: its interval holds it", counts["changed", "holds"], at_least=0.9 * trials)
    score("diff: finds the 10% change", counts["changed", "diff"])
    score("hyperfine: trials", hyperfine_trials, "" if hyperfine_trials else "It is not installed.")
    score("hyperfine: a job differs from itself", counts["same", "hyperfine"])
    score("hyperfine: finds the change", counts["changed", "hyperfine"])
    score("hyperfine: its interval holds 10%", counts["changed", "hyperfine holds"])


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(*map(int, sys.argv[1:]))
    sys.exit(exit_status())
