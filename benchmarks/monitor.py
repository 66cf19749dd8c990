"""What the monitor costs beside TraceML, its memory over a million steps, and `status` on 4,096 ranks."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks import workload  # noqa: F401 (one thread, and quiet)
from benchmarks.scoring import exit_status, score, whole_process
from benchmarks.simulated_records import write_job
from profiler import Profiler
from profiler.analysis.loading.job_status import read_job_status
from profiler.store.control import find_jobs

RUNS = 5
JOB = Path(__file__).with_name("monitor_job.py")
TRACEML = [Path(sys.executable).with_name("traceml"), "run", "--mode=summary", "--master-addr=127.0.0.1"]
TRACEML += ["--aggregator-host=127.0.0.1", "--aggregator-bind-host=127.0.0.1", JOB, "--args"]


class Cost(NamedTuple):
    training_thread: float
    other_threads: float
    watcher: float

    def in_job(self):
        return self.training_thread + self.other_threads


def config(folder):
    monitor = {"enable": True, "max_captures": 0}
    return {"profile_type": "dynamic", "static_param": {"save_path": folder}, "monitor": monitor}


def cpu_time(folder, tool, step_ms):
    """For one step, in microseconds, beyond that of the same job with no tool, which runs beside it."""
    jobs = [
        subprocess.Popen(
            [*(TRACEML if name == "traceml" else [sys.executable, JOB]), name, str(step_ms), folder],
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for name in (tool, "none")
    ]
    if any(job.wait() for job in jobs):
        sys.exit(f"The job with {tool} failed.")
    with_tool, without = (json.loads(Path(folder, f"{name}.json").read_text()) for name in (tool, "none"))
    own, others, children = (one - other for one, other in zip(with_tool, without, strict=True))
    return Cost(own, others, children)


def overhead(folder):
    runs = [(cpu_time(folder, "ours", 10), cpu_time(folder, "traceml", 10)) for _ in range(RUNS)]
    ours, theirs = (Cost(*map(median, zip(*costs, strict=True))) for costs in zip(*runs, strict=True))
    # TraceML's own second process is never counted.
    for name, part, target in (("in the job", Cost.in_job, 1 / 5), ("with the watcher", sum, 1 / 3)):
        ratios = sorted(part(one) / other.in_job() for one, other in runs)
        detail = f"{part(ours):.0f} us against {theirs.in_job():.0f} us; runs: {', '.join(f'{r:.2f}' for r in ratios)}"
        score(f"CPU time at 10 ms steps {name}, of TraceML's", median(ratios), detail, at_most=target)
    slow = cpu_time(folder, "ours", 100)
    score("CPU time at 100 ms steps with the watcher, percent", sum(slow) / 1e3, f"{slow}", at_most=0.5)


def large_status(folder):
    write_job(folder, 4096, slow=2870, hung=3000)
    found = [(finding.id, finding.ranks) for finding in read_job_status(find_jobs(folder)[0]).findings]
    score(
        "4,096 ranks: the planted faults alone are named",
        found == [("hang", [3000]), ("straggler", [2870])],
        at_least=1,
    )
    seconds, peak = min(whole_process("-m", "profiler", "status", folder) for _ in range(2))
    score("status on 4,096 ranks, seconds", seconds, at_most=5)
    score("status on 4,096 ranks, MB", peak / 1e6, at_most=500)


def memory(folder):
    sizes = []
    with Profiler(config(folder)) as prof:
        for _ in range(12):
            for _ in range(100):
                for _ in prof.timed(range(1000)):
                    with prof.span("work"):
                        prof.step()
                time.sleep(0.01)
            watcher = psutil.Process(prof._session.watcher._process._process.pid)
            sizes.append([one.memory_info().rss / 1e6 for one in (psutil.Process(), watcher)])
    for name, own in zip(("job", "watcher"), zip(*sizes, strict=True), strict=True):
        score(
            f"{name}: memory after a million more steps, of before",
            own[-1] / own[1],
            f"{own[-1] - own[1]:+.1f} MB",
            at_most=1.01,
        )
    score("watcher: largest memory, MB", max(watcher for _, watcher in sizes), at_most=60)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        overhead(scratch)
        memory(scratch)
        large_status(Path(scratch, "large"))
    sys.exit(exit_status())
