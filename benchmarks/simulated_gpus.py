"""Does the monitor name the right rank in simulated jobs on GPUs? Real watchers read their journals."""

import random

from benchmarks.gpu_simulator import LAYOUTS, Plan, simulate
from benchmarks.gpu_simulator_files import write_records
from benchmarks.running.figures import Rate
from profiler import analyse

MINUTES = 15
AT_ONCE = 2
FAULTS = {"slow GPU": 4, "hang": 4, "healthy": 2, "stuck kernel": 1}
KINDS = {f"{layout}, {fault}": share for layout in LAYOUTS for fault, share in FAULTS.items()}
FIGURES = [
    Rate("slow GPU", "A GPU that is 10% slow or more is named", at_least=0.95),
    Rate("hang", "The hung rank is named", at_least=0.99),
    Rate("innocent", "Jobs in which an innocent rank is named", at_most=0),
    Rate("alarm", "Healthy jobs with an alarm", at_most=0),
]
SIZES = {8: 40, 16: 25, 32: 15, 64: 10, 128: 6, 256: 2, 512: 2}
ALARMS = ("straggler", "imbalance", "hang", "stall", "slowdown")


def draw_plan(kind, seed):
    draw = random.Random(seed)
    layout, _, fault = kind.partition(", ")
    ranks = draw.choices(list(SIZES), SIZES.values())[0]
    plan = Plan(
        layout=layout,
        ranks=ranks,
        seed=seed,
        layers=draw.randint(4, 8),
        layer_seconds=draw.uniform(0.01, 0.03),
        launches=draw.randint(20, 200),
        optimizer_seconds=draw.uniform(0.001, 0.02),
        transfer_seconds=draw.uniform(0.0003, 0.003),
        syncs=draw.choice(["never", "rank 0", "all"]),
        is_attached=draw.random() < 0.7,
        rank=draw.randrange(ranks),
        size=draw.choice([0.1, draw.uniform(0.1, 0.5)]),
    )
    if fault == "hang":
        plan.fault = draw.choice(["loader", "forward", "backward"])
    elif fault == "stuck kernel":
        plan.fault = "kernel"
        plan.has_timing = draw.random() < 1 / 3
    else:
        plan.fault = "slow_gpu" if fault == "slow GPU" else None
        plan.buffer = draw.choice([2000, 2000, 2000, 12])
    return plan


def trial(kind, seed, folder):
    plan = draw_plan(kind, seed)
    run = analyse(write_records(folder / "out", plan, simulate(plan)), processes=1).runs[0]
    findings = [finding for finding in run.findings if finding.id in ALARMS]
    named = {rank for finding in findings for rank in finding.ranks}
    values = {"innocent": bool(named - {plan.rank if plan.fault else None}), "ranks": plan.ranks}
    fault = kind.partition(", ")[2]
    if fault == "healthy":
        values["alarm"] = bool(findings)
    elif fault != "stuck kernel":
        # Without NCCL's timing a stuck kernel cannot be told from a stuck network, so no rank need be named for it.
        wanted = "hang" if fault == "hang" else "straggler"
        values[fault] = any((finding.id, finding.ranks) == (wanted, [plan.rank]) for finding in findings)
    if values["innocent"] or values.get("alarm") or not values.get(fault, True):
        values["miss"] = f"{plan}: {[finding.message for finding in findings]} {run.warnings}"
    return values
