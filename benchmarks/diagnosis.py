"""Is the answer right? Real jobs with planted faults, and healthy ones."""

import random
from functools import partial

from benchmarks.diagnosis_jobs import FUNCTIONS, SHAPES, Fault, job
from benchmarks.forked_ranks import run_ranks
from benchmarks.running.figures import Rate
from profiler import analyse


def kinds_of(shapes):
    return {f"{shape}, {health}": share for shape in shapes for health, share in (("faulty", 10), ("healthy", 3))}


MINUTES = 10
KINDS = kinds_of(SHAPES)
FIGURES = [
    Rate("right", "The right cause and rank", at_least=0.97),
    Rate("place", "The right function in `where`", at_least=0.9),
    Rate("innocent", "Jobs in which an innocent rank is named", at_most=0),
    Rate("alarm", "Healthy jobs with a finding", at_most=1 / 30),
]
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


def run_job(folder, shape, train):
    statuses = run_ranks(folder, SHAPES[shape], train)
    if any(status != 0 for status in statuses):
        raise RuntimeError(f"The ranks ended with {statuses}: {(folder / 'errors').read_text()[-1000:]}")


def judge(faults, findings):
    guilty = {fault.rank for fault in faults}
    of_ranks = {"straggler", *(fault.kind for fault in faults if fault.rank is not None)}
    names_innocent = any(set(finding.ranks) - guilty for finding in findings if finding.id in of_ranks)
    if not faults:
        return {"innocent": names_innocent, "alarm": bool(findings)}
    found = [finding_for(fault, findings) for fault in faults]
    # The answer must lead with a planted fault, or with the straggler that it makes.
    is_right = all(found) and (findings[0] in found or (findings[0].id == "straggler" and not names_innocent))
    has_place = all(
        finding and (finding.where or "").endswith(f" in {FUNCTIONS[fault.kind]}")
        for fault, finding in zip(faults, found, strict=True)
    )
    return {"innocent": names_innocent, "right": is_right, "place": has_place}


def trial(kind, seed, folder):
    shape, _, health = kind.partition(", ")
    faults = draw_faults(seed, shape) if health == "faulty" else []
    run_job(folder / "job", shape, partial(job, shape, faults))
    findings = analyse(folder / "job" / "out", processes=1).captures[0].findings
    values = judge(faults, findings)
    if values["innocent"] or values.get("alarm") or not values.get("right", True) or not values.get("place", True):
        said = [(finding.id, finding.ranks, round(finding.share, 2), finding.where) for finding in findings]
        values["miss"] = f"{faults}: {said}"
    return values
