"""What the monitor costs beside TraceML, its memory over a million steps, and `status` on 4,096 ranks."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import workload  # noqa: F401 (one thread, and quiet)
from benchmarks.scoring import exit_status, score, whole_process
from benchmarks.simulated_records import write_job
from profiler import Profiler
from profiler.analysis.loading.job_status import read_job_status
from profiler.store.control import find_jobs

JOB = Path(__file__).with_name("monitor_job.py")
TRACEML = [Path(sys.executable).with_name("traceml"), "run", "--mode=summary", "--master-addr=127.0.0.1"]
TRACEML += ["--aggregator-host=127.0.0.1", "--aggregator-bind-host=127.0.0.1", JOB, "--args"]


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
    others, own = (one - other for one, other in zip(with_tool, without, strict=True))
    return others + own, f"{others:.0f} us on its threads and {own:.0f} us on the job's"


def overhead(folder):
    (ours, detail), (theirs, their_detail) = (cpu_time(folder, tool, 10) for tool in ("ours", "traceml"))
    score("CPU time at 10 ms steps, of TraceML's", ours / theirs, f"{detail}, against {their_detail}", at_most=1 / 3)
    ours, detail = cpu_time(folder, "ours", 100)
    score("CPU time at 100 ms steps, percent", ours / 1e3, detail, at_most=0.5)


def large_status(folder):
    write_job(folder, 4096, slow=2870, hung=3000)
    found = [(finding.id, finding.ranks) for finding in read_job_status(find_jobs(folder)[0]).findings]
    score(
        "4,096 ranks: the planted faults alone are named",
        found == [("hang", [3000]), ("straggler", [2870])],
        at_least=1,
    )
    seconds, peak = min(whole_process("-m", "profiler", "status", folder) for _ in range(2))
    score("status on 4,096 ranks, seconds", seconds, f"in {peak / 1e6:.0f} MB", at_most=5)


def memory(folder):
    sizes = []
    with Profiler(config(folder)) as prof:
        for _ in range(12):
            for _ in range(100):
                for _ in prof.timed(range(1000)):
                    with prof.span("work"):
                        prof.step()
                time.sleep(0.01)
            sizes.append(psutil.Process().memory_info().rss)
    score(
        "memory after a million more steps, of before",
        sizes[-1] / sizes[1],
        f"{(sizes[-1] - sizes[1]) / 1e6:+.1f} MB",
        at_most=1.01,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        overhead(scratch)
        memory(scratch)
        large_status(Path(scratch, "large"))
    sys.exit(exit_status())
