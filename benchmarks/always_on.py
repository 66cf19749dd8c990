"""The diagnosis benchmark's faults across ranks, with the monitor alone: python -m benchmarks.always_on [COUNT [SEED]]

Each job runs with the default settings. Its verdict is what `profiler status` says while it is still running.
"""

import itertools
import shutil
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.diagnosis import FAULTY_JOBS, HEALTHY_SHARE, draw_faults
from benchmarks.diagnosis_jobs import SHAPES, agreed, faulty_training
from benchmarks.forked_ranks import run_ranks
from benchmarks.scoring import exit_status, new_seed, score
from profiler import Profiler
from profiler.analysis.loading.job_status import read_job_status
from profiler.analysis.summary import Finding
from profiler.store.control import find_jobs

MOST_SECONDS, LOOK_SECONDS = 30, 3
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
                if rank == 0 and seconds <= MOST_SECONDS:
                    findings = read_job_status(find_jobs(Path("profiling"))[0]).findings
                    findings = [finding for finding in findings if finding.id in wanted]
                    Path("verdict.json").write_bytes(msgspec.json.encode([seconds, findings]))
                if agreed(bool(findings) or seconds > MOST_SECONDS - LOOK_SECONDS):
                    return
            prof.step()


def cases(count, first_seed):
    shapes = list(SHAPES)
    drawn = ((seed, shapes[seed % len(shapes)]) for seed in itertools.count(first_seed))
    across = ((seed, shape, draw_faults(seed, shape)) for seed, shape in drawn if SHAPES[shape] > 1)
    # Slow transfer has no guilty rank.
    yield from itertools.islice((case for case in across if case[2][0].kind != "communication"), count)
    yield from ((seed, shape, []) for seed, shape, _ in itertools.islice(across, round(count * HEALTHY_SHARE)))


def is_right(faults, findings):
    if not faults or not findings:
        return not faults and not findings
    if faults[0].kind == "imbalance":
        return {finding.id for finding in findings} == {"imbalance"}
    named = {rank for finding in findings if finding.id == "straggler" for rank in finding.ranks}
    return findings[0].id == "straggler" and named <= {fault.rank for fault in faults}


def main(count=FAULTY_JOBS, first_seed=None):
    first_seed = new_seed(first_seed)
    root, misses, alarms, times = Path(tempfile.mkdtemp(prefix="always-on-")), Counter(), Counter(), []
    for seed, shape, faults in cases(count, first_seed):
        folder = root / str(seed)
        if any(status != 0 for status in run_ranks(folder, SHAPES[shape], partial(job, shape, faults))):
            sys.exit(f"The job in {folder} failed.")
        seconds, findings = msgspec.json.decode(
            (folder / "verdict.json").read_bytes(), type=tuple[float, list[Finding]]
        )
        if is_right(faults, findings):
            times += [seconds] * bool(faults)
            shutil.rmtree(folder)
        else:
            (misses if faults else alarms)[shape] += 1
            print(f"seed {seed} misses: {shape}, {faults}: {[one.message for one in findings]}", flush=True)
    score("jobs with faults", count, f"and {round(count * HEALTHY_SHARE)} healthy ones", at_least=FAULTY_JOBS)
    detail = f"after {sorted(times)[len(times) // 2]:.0f} s at the median; misses: {dict(misses)}"
    score("right rank within 30 s, share of jobs", 1 - misses.total() / count, detail, at_least=0.95)
    score("healthy jobs with an alarm", alarms.total(), str(dict(alarms)), at_most=0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    sys.exit(exit_status())
