"""Does the monitor name the right rank in simulated jobs on GPUs? python -m benchmarks.simulated_gpus [SEED [JOBS]]

Half of the faulty jobs have a slow GPU, and half a rank that hangs. Real watchers read their journals.
"""

import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.gpu_simulator import LAYOUTS, Plan, simulate
from benchmarks.gpu_simulator_files import write_records
from benchmarks.scoring import exit_status, new_seed, score
from profiler import analyse

SIZES = {8: 40, 16: 25, 32: 15, 64: 10, 128: 6, 256: 2, 512: 2}
ALARMS = ("straggler", "imbalance", "hang", "stall", "slowdown")


def draw_plan(draw, number, fault):
    ranks = draw.choices(list(SIZES), SIZES.values())[0]
    return Plan(
        layout=LAYOUTS[number // 2 % len(LAYOUTS)],
        ranks=ranks,
        seed=draw.randrange(10**6),
        layers=draw.randint(4, 8),
        layer_seconds=draw.uniform(0.01, 0.03),
        launches=draw.randint(20, 200),
        optimizer_seconds=draw.uniform(0.001, 0.02),
        transfer_seconds=draw.uniform(0.0003, 0.003),
        syncs=draw.choice(["never", "rank 0", "all"]),
        is_attached=draw.random() < 0.7,
        buffer=draw.choice([2000, 2000, 2000, 12]) if fault != "hang" else 2000,
        fault=draw.choice(["loader", "forward", "backward"]) if fault == "hang" else fault,
        rank=draw.randrange(ranks),
        size=draw.choice([0.1, draw.uniform(0.1, 0.5)]),
    )


def trial(seed, case):
    number, fault = case
    plan = draw_plan(random.Random(f"{seed} {case}"), number, fault)
    with tempfile.TemporaryDirectory(prefix="simulated-gpus-") as folder:
        run = analyse(write_records(f"{folder}/out", plan, simulate(plan)), processes=1).runs[0]
    findings, wanted = [one for one in run.findings if one.id in ALARMS], "hang" if fault == "hang" else "straggler"
    is_right = any((one.id, one.ranks) == (wanted, [plan.rank]) for one in findings) if fault else not findings
    has_innocent = bool({rank for one in findings for rank in one.ranks} - {plan.rank if fault else None})
    if has_innocent or not is_right:
        print(f"{plan}: {[one.message for one in findings]} {run.warnings}", flush=True)
    return fault, is_right, has_innocent


def names_an_innocent_rank(seed, number):
    """A GPU is stuck in a kernel, which without NCCL's timing cannot be told from a network that is stuck."""
    plan = draw_plan(random.Random(f"{seed} stuck {number}"), 2 * number, "kernel")
    plan.buffer, plan.has_timing = 2000, number % 3 == 0
    with tempfile.TemporaryDirectory(prefix="simulated-gpus-") as folder:
        run = analyse(write_records(f"{folder}/out", plan, simulate(plan)), processes=1).runs[0]
    return any(set(one.ranks) - {plan.rank} for one in run.findings if one.id in ALARMS)


def main(seed=None, jobs=200):
    seed, jobs = new_seed(seed), int(jobs)
    cases = [(number, ("slow_gpu", "hang")[number % 2]) for number in range(jobs)]
    with ProcessPoolExecutor(2) as processes:
        results = list(processes.map(partial(trial, seed), cases + [(2 * number, None) for number in range(jobs // 4)]))
        stuck = list(processes.map(partial(names_an_innocent_rank, seed), range(jobs // 8)))
    for fault, label, least in (("slow_gpu", "a GPU that is 10% slow or more", 0.95), ("hang", "the hung rank", 0.99)):
        own = [is_right for kind, is_right, _ in results if kind == fault]
        score(f"{label} is named, share of jobs", sum(own) / len(own), f"of {len(own)}", at_least=least)
    score("jobs in which an innocent rank is named", sum(innocent for *_, innocent in results), at_most=0)
    score("the same, in further jobs whose GPU is stuck in a kernel", sum(stuck), f"of {len(stuck)}", at_most=0)
    alarms = sum(not is_right for kind, is_right, _ in results if kind is None)
    score("healthy jobs with an alarm", alarms, f"of {jobs // 4}", at_most=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.exit(exit_status())
