"""The diagnosis benchmark's faults across ranks, with the monitor alone.

Each job runs with the default settings. Its verdict is what `profiler status` says while it is still running.
"""

import itertools
import time
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.diagnosis import draw_faults, kinds_of, run_job
from benchmarks.diagnosis_jobs import SHAPES, agreed, faulty_training
from benchmarks.running.figures import Median, Rate
from profiler import Profiler
from profiler.analysis.loading.job_status import read_job_status
from profiler.analysis.summary import Finding
from profiler.records.control import find_jobs

MINUTES = 15
KINDS = kinds_of(shape for shape, ranks in SHAPES.items() if ranks > 1)
FIGURES = [
    Rate("right", "The right rank within 30 s", at_least=0.95),
    Median("seconds", "The time until it is named", unit=" s"),
    Rate("alarm", "Healthy jobs with an alarm", at_most=0),
]
MAX_SECONDS, LOOK_SECONDS = 30, 3
ALARMS = ("straggler", "imbalance", "hang", "stall", "slowdown")


def job(shape, faults, rank):
    """A faulty job ends at the first verdict on its ranks, right or wrong. A healthy one must raise none all along."""
    train, step_seconds = faulty_training(shape, faults, rank)
    config = {"profile_type": "dynamic", "monitor": {"enable": True, "max_captures": 0}, "staging_path": "staging"}
    began, findings, wanted = time.monotonic(), [], ("straggler", "imbalance") if faults else ALARMS
    with Profiler(config) as prof:
        for step in itertools.count():
            train(step)
            if (step + 1) % max(round(LOOK_SECONDS / step_seconds), 2) == 0:
                seconds = time.monotonic() - began
                if rank == 0 and seconds <= MAX_SECONDS:
                    findings = read_job_status(find_jobs(Path("profiling"))[0]).findings
                    findings = [finding for finding in findings if finding.id in wanted]
                    Path("verdict.json").write_bytes(msgspec.json.encode([seconds, findings]))
                if agreed(bool(findings) or seconds > MAX_SECONDS - LOOK_SECONDS):
                    return
            prof.step()


def faults_of_ranks(seed, shape):
    """Slow transfer has no guilty rank, so it is drawn again."""
    drawn = (draw_faults(own_seed, shape) for own_seed in itertools.count(seed))
    return next(faults for faults in drawn if faults[0].kind != "communication")


def is_right(faults, findings):
    if not faults or not findings:
        return not faults and not findings
    if faults[0].kind == "imbalance":
        return {finding.id for finding in findings} == {"imbalance"}
    named = {rank for finding in findings if finding.id == "straggler" for rank in finding.ranks}
    return findings[0].id == "straggler" and named <= {fault.rank for fault in faults}


def trial(kind, seed, folder):
    shape, _, health = kind.partition(", ")
    faults = faults_of_ranks(seed, shape) if health == "faulty" else []
    run_job(folder / "job", shape, partial(job, shape, faults))
    verdict = (folder / "job" / "verdict.json").read_bytes()
    seconds, findings = msgspec.json.decode(verdict, type=tuple[float, list[Finding]])
    if is_right(faults, findings):
        return {"right": True, "seconds": seconds} if faults else {"alarm": False}
    miss = f"{faults}: {[finding.message for finding in findings]}"
    return {"right": False, "miss": miss} if faults else {"alarm": True, "miss": miss}
