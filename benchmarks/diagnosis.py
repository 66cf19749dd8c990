"""Is the answer right? Seeded real jobs with planted faults: python -m benchmarks.diagnosis [COUNT [FIRST_SEED]]"""

import random
import shutil
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.diagnosis_jobs import FUNCTIONS, SHAPES, Fault, job
from benchmarks.forked_ranks import run_ranks
from benchmarks.scoring import exit_status, new_seed, score
from profiler import analyse

FAULTY_JOBS, HEALTHY_SHARE = 100, 0.3
OF_ONE_RANK = ["data_loading", "python", "gc_pause", "small_ops", "copies"]
COMPUTE_CAUSES = ("forward", "backward", "optimizer")


def draw_faults(seed, shape):
    draw, size = random.Random(seed), SHAPES[shape]
    if draw.random() < 0.15:
        return [Fault(kind, draw.randrange(size), draw.uniform(0.15, 0.3)) for kind in draw.sample(OF_ONE_RANK, 2)]
    kind = draw.choice(OF_ONE_RANK + ["compute", "imbalance", "communication"] * (size > 1))
    return [
        Fault(kind, None if kind in ("imbalance", "communication") else draw.randrange(size), draw.uniform(0.15, 0.6))
    ]


def finding_for(fault, findings):
    def is_it(finding):
        if fault.kind == "compute":
            return finding.id == "straggler" and finding.cause in COMPUTE_CAUSES and fault.rank in finding.ranks
        return finding.id == fault.kind and (fault.rank is None or fault.rank in finding.ranks)

    return next(filter(is_it, findings), None)


def judge(faults, folder):
    """Which of the targets this job meets, and what was said of it."""
    capture = analyse(folder / "out", processes=1).captures[0]
    findings, step = capture.findings, capture.told_step_us
    said = [(one.id, one.ranks, round(one.share, 2), round(one.gain_us / step, 2), one.where) for one in findings]
    guilty = {fault.rank for fault in faults}
    of_ranks = {"straggler", *(fault.kind for fault in faults if fault.rank is not None)}
    met = {"innocent": all(set(one.ranks) <= guilty for one in findings if one.id in of_ranks)}
    if not faults:
        return met | {"healthy": not findings}, said
    found = [finding_for(fault, findings) for fault in faults]
    # The answer must lead with a planted fault, or with the straggler that it makes.
    met["right"] = all(found) and (findings[0] in found or (findings[0].id == "straggler" and met["innocent"]))
    met["place"] = all(
        finding and (finding.where or "").endswith(f" in {FUNCTIONS[fault.kind]}")
        for fault, finding in zip(faults, found, strict=True)
    )
    return met, said


def main(count=FAULTY_JOBS, first_seed=None):
    first_seed = new_seed(first_seed)
    root, totals, by_shape = (
        Path(tempfile.mkdtemp(prefix="diagnosis-")),
        Counter(),
        {shape: Counter() for shape in SHAPES},
    )
    healthy = round(count * HEALTHY_SHARE)
    for number in range(count + healthy):
        seed = first_seed + number
        shape, folder = list(SHAPES)[seed % len(SHAPES)], root / str(seed)
        faults = draw_faults(seed, shape) if number < count else []
        if any(status != 0 for status in run_ranks(folder, SHAPES[shape], partial(job, shape, faults))):
            sys.exit(f"The job in {folder} failed.")
        met, said = judge(faults, folder)
        missed = [name for name, is_met in met.items() if not is_met]
        totals.update(missed), by_shape[shape].update(missed)
        if missed:
            print(f"seed {seed} misses {missed}: {shape}, {faults}: {said}", flush=True)
        else:
            shutil.rmtree(folder)

    def detail(name):
        return "misses: " + (
            ", ".join(f"{shape} {own[name]}" for shape, own in by_shape.items() if own[name]) or "none"
        )

    score("jobs with faults", count, f"and {healthy} healthy ones", at_least=FAULTY_JOBS)
    score("right cause and rank, share of jobs", 1 - totals["right"] / count, detail("right"), at_least=0.97)
    score("right function, share of jobs", 1 - totals["place"] / count, detail("place"), at_least=0.9)
    score("jobs in which an innocent rank is named", totals["innocent"], detail("innocent"), at_most=0)
    score("healthy jobs with a finding", totals["healthy"], detail("healthy"), at_most=healthy // 30)
    print(f"The traces of the misses are in {root}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    sys.exit(exit_status())
