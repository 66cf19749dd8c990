"""Does a fix gain what we say? python -m benchmarks.advice [SEED [JOB...]]

Each job runs under `profiler run`. Its fix is then applied as advised, and `profiler compare` measures the gain.
"""

import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
from statistics import median

from benchmarks import advice_jobs
from benchmarks.scoring import exit_status, new_seed, score
from profiler import analyse

PROFILED_SECONDS, COMPARE_SECONDS = 7, 20
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def python_for(name):
    if name not in advice_jobs.ON_TWO_RANKS:
        return [sys.executable]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    return [sys.executable, *launcher]


def advised(name, size, folder):
    """The finding that has the job's fix, if there is one, and its capture."""
    job = [advice_jobs.__file__, name, size, str(PROFILED_SECONDS)]
    subprocess.run([*python_for(name), "-m", "profiler", "run", *job], check=True, cwd=folder, capture_output=True)
    capture = [one for one in analyse(f"{folder}/profiling").captures if not one.ranks[0].partial][-1]
    return next((one for one in capture.findings if one.fix == advice_jobs.JOBS[name][1]), None), capture


def true_gain(name, size, advice, folder):
    """As a share of the step, with its interval."""
    job = [advice_jobs.__file__, name, size, "inf"]
    commands = [f"--command={shlex.join([*python_for(name), *job, *fix])}" for fix in ([], [advice])]
    compare = [sys.executable, "-m", "profiler", "compare", f"--seconds={COMPARE_SECONDS}", "--json", *commands]
    done = subprocess.run(compare, cwd=folder, capture_output=True, text=True)
    _, result = json.loads(done.stdout)["results"].values() if done.returncode == 0 else sys.exit(done.stderr)
    return 1 - result["ratio"], 1 - result["high"], 1 - result["low"]


def main(seed=None, *names):
    seed, names = new_seed(seed), names or list(advice_jobs.JOBS)
    holds, near, slower, widths = 0, 0, 0, []
    for name in names:
        size = f"{random.Random(f'{seed} {name}').uniform(0.7, 1.4):.2f}"
        with tempfile.TemporaryDirectory() as folder:
            finding, capture = advised(name, size, folder)
            if finding is None:
                print(f"{name} {size}: not advised, but {[one.fix for one in capture.findings]}", flush=True)
                continue
            true, least, most = true_gain(name, size, finding.advice, folder)
        low, told, high = (
            us / capture.told_step_us for us in (finding.gain_low_us, finding.gain_us, finding.gain_high_us)
        )
        holds += low <= true <= high
        near += abs(told - true) <= 0.1
        slower += true < 0
        widths.append(high - low)
        print(
            f"{name} {size}: {finding.fix} told {told:.0%} ({low:.0%} to {high:.0%}), and gained {true:.0%} "
            f"({least:.0%} to {most:.0%})",
            flush=True,
        )
    score("jobs", len(names), f"of {len({advice_jobs.JOBS[name][1] for name in names})} kinds", at_least=24)
    score("their fix is advised, share of jobs", len(widths) / len(names))
    score("the range holds the true gain, share of jobs", holds / len(names), at_least=0.9)
    score("median width of the range, share of the step", median(widths), at_most=0.2)
    score("the gain is right within 10% of the step, share of jobs", near / len(names), at_least=0.9)
    score("fixes that made their job slower", slower, at_most=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.exit(exit_status())
