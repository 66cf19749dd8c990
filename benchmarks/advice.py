"""Does a fix gain what we say?

Each job runs under `profiler run`. Its fix is then applied as advised, and `profiler compare` measures the gain.
"""

import json
import random
import shlex
import sys

from benchmarks import advice_jobs
from benchmarks.running.figures import Median, Rate
from benchmarks.timing import output_of
from profiler import analyse

MINUTES = 20
KINDS = dict.fromkeys(advice_jobs.JOBS, 1)
FIGURES = [
    Rate("advised", "The job's fix is advised", at_least=0.9),
    Rate("holds", "The range holds the true gain", at_least=0.9),
    Median("width", "The width of the range, of the step", at_most=20, unit="%"),
    Rate("near", "`gain_us` is within 10% of the step of the true gain", at_least=0.9),
    Rate("slower", "Fixes that made their job slower", at_most=0),
]
PROFILED_SECONDS = 7
COMPARE_SECONDS = 20


def python_for(name):
    if name not in advice_jobs.ON_TWO_RANKS:
        return [sys.executable]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    return [sys.executable, *launcher]


def true_gain(name, size, advice):
    """As a share of the step."""
    job = [advice_jobs.__file__, name, size, "inf"]
    commands = [f"--command={shlex.join([*python_for(name), *job, *fix])}" for fix in ([], [advice])]
    compare = [sys.executable, "-m", "profiler", "compare", f"--seconds={COMPARE_SECONDS}", "--json", *commands]
    _, result = json.loads(output_of(compare))["results"].values()
    return 1 - result["ratio"]


def trial(name, seed, folder):
    size = f"{random.Random(seed).uniform(0.7, 1.4):.2f}"
    output_of([*python_for(name), "-m", "profiler", "run", advice_jobs.__file__, name, size, str(PROFILED_SECONDS)])
    capture = [capture for capture in analyse(folder / "profiling").captures if not capture.ranks[0].partial][-1]
    advised = [finding for finding in capture.findings if finding.fix == advice_jobs.JOBS[name][1]]
    if not advised:
        miss = f"The fixes were {[finding.fix for finding in capture.findings]}."
        return {"advised": False, "holds": False, "near": False, "miss": miss}
    true = true_gain(name, size, advised[0].advice)
    low = advised[0].gain_low_us / capture.reported_step_us
    told = advised[0].gain_us / capture.reported_step_us
    high = advised[0].gain_high_us / capture.reported_step_us
    values = {"advised": True, "holds": low <= true <= high, "near": abs(told - true) <= 0.1, "slower": true < 0}
    if not values["holds"] or not values["near"]:
        values["miss"] = f"We said {told:.0%} ({low:.0%} to {high:.0%}), and it gained {true:.0%}."
    return values | {"width": 100 * (high - low), "told": told, "true": true}
