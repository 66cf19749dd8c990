"""What the monitor costs beside TraceML, its memory over a million steps, and `status` on 4,096 ranks."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import workload  # noqa: F401 (one thread, and quiet)
from benchmarks.running.figures import Median, Rate
from benchmarks.simulated_records import write_job
from benchmarks.timing import whole_process
from profiler import Profiler
from profiler.analysis.loading.job_status import read_job_status
from profiler.records.control import find_jobs

MINUTES = 10
KINDS = {"10 ms steps": 5, "100 ms steps": 1, "a million steps": 1, "4,096 ranks": 1}
FIGURES = [
    Median("in job us", "CPU time at 10 ms steps, inside the job", unit=" µs"),
    Median("in job", "Of TraceML 0.5.0's", at_most=0.2),
    Median("with watcher", "The same with the watcher", at_most=0.333),
    Median("slow steps", "At 100 ms steps, with the watcher, of the step", at_most=0.5, unit="%"),
    Median("job growth", "The job's memory after a million more steps, of before", at_most=1.01),
    Median("watcher growth", "The same for the watcher", at_most=1.01),
    Median("watcher memory", "The watcher's largest memory", at_most=60, unit=" MB"),
    Rate("named", "`profiler status` on 4,096 simulated ranks names the planted faults alone", at_least=1),
    Median("status seconds", "Its time", at_most=5, unit=" s"),
    Median("status memory", "Its peak memory", at_most=500, unit=" MB"),
]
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
        raise RuntimeError(f"The job with {tool} failed.")
    with_tool, without = (json.loads(Path(folder, f"{name}.json").read_text()) for name in (tool, "none"))
    own, others, children = (one - other for one, other in zip(with_tool, without, strict=True))
    return Cost(own, others, children)


def short_steps(folder, _seed):
    ours = cpu_time(folder, "ours", 10)
    # TraceML's own second process is never counted.
    theirs = cpu_time(folder, "traceml", 10).in_job()
    return {"in job us": ours.in_job(), "in job": ours.in_job() / theirs, "with watcher": sum(ours) / theirs}


def long_steps(folder, _seed):
    return {"slow steps": 100 * sum(cpu_time(folder, "ours", 100)) / 100_000}


def large_status(folder, seed):
    slow, hung = random.Random(seed).sample(range(4096), 2)
    write_job(Path(folder), 4096, slow=slow, hung=hung)
    found = [(finding.id, finding.ranks) for finding in read_job_status(find_jobs(Path(folder))[0]).findings]
    seconds, peak = min(whole_process("-m", "profiler", "status", folder) for _ in range(2))
    is_right = found == [("hang", [hung]), ("straggler", [slow])]
    return {"named": is_right, "status seconds": seconds, "status memory": peak / 1e6}


def memory(folder, _seed):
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
    job_sizes, watcher_sizes = zip(*sizes, strict=True)
    return {
        "job growth": job_sizes[-1] / job_sizes[1],
        "watcher growth": watcher_sizes[-1] / watcher_sizes[1],
        "watcher memory": max(watcher_sizes),
    }


def trial(kind, seed, folder):
    parts = {
        "10 ms steps": short_steps,
        "100 ms steps": long_steps,
        "a million steps": memory,
        "4,096 ranks": large_status,
    }
    return parts[kind](str(folder), seed)
