"""Is every second accounted for, and is the job's state right?

Each job notes what it really does. One that fails is started again, as Slurm would.
"""

import json
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.running.figures import Median, Rate
from profiler import analyse
from profiler.analysis.loading.job_status import read_job_status
from profiler.records.control import find_jobs

MINUTES = 15
AT_ONCE = 3
KINDS = {"plain": 1, "lightning": 1, "transformers": 1}
FIGURES = [
    Rate("accounted", "Every activity is within 3% of the wall clock", at_least=0.95),
    Median("error", "A job's worst activity is off by", unit="%"),
    Rate("states", "Every attempt's state is right", at_least=1),
    Rate("hang found", "Planted hangs that are found", at_least=1),
    Rate("false hang", "Jobs with a hang that was not planted", at_most=0),
]
JOB = Path(__file__).with_name("wall_clock_job.py")
HANG_SECONDS = 4
FINAL_STATE = {None: "finished", "crash": "failed", "kill": "killed", "hang": "killed"}


def draw_plan(draw, framework):
    fault, epoch_steps = draw.choice([None, None, "crash", "kill", "hang"]), draw.randint(25, 45)
    return {
        "framework": framework,
        "ranks": draw.choice([1, 1, 2]),
        "startup_seconds": draw.uniform(0, 4),
        "epochs": 3,
        "epoch_steps": epoch_steps,
        "first_batch_seconds": draw.choice([0, draw.uniform(0.4, 1.2)]),
        # Some evaluations are longer than a hang is.
        "evaluation_seconds": draw.choice([draw.uniform(0.4, 1.5)] * 4 + [1.3 * HANG_SECONDS]),
        "checkpoint_seconds": draw.uniform(0.2, 1.2),
        "hang_seconds": HANG_SECONDS,
        "fault": fault,
        "fault_in": draw.choice(["step", "evaluation", "checkpoint"]) if fault == "hang" else "step",
        "fault_step": epoch_steps + draw.randint(5, epoch_steps - 2),
    }


def attempt(plan, folder):
    """Returns when it began, and whether `status` called it hung."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    settings = ["profile_type=dynamic", "static_param.save_path=out", "monitor.enable=true", "monitor.max_captures=0"]
    under_run = [
        "-m",
        "profiler",
        "run",
        *(f"--set={one}" for one in [*settings, f"monitor.hang_seconds={HANG_SECONDS}"]),
    ]
    command = [sys.executable, *under_run * (plan["framework"] == "plain"), JOB, json.dumps(plan)]
    began, processes, earlier = time.time(), [], {job.run for job in find_jobs(folder / "out")}
    for rank in map(str, range(plan["ranks"])):
        group = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        group = group | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port} if plan["ranks"] > 1 else {}
        with open(folder / "log.txt", "a") as log:
            environment = os.environ | group | {"SLURM_JOB_ID": "7"}
            processes.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))
    is_hung, ended = False, None
    while any(process.poll() is None for process in processes):
        time.sleep(0.5)
        is_hung |= any(
            read_job_status(job).state == "hung" for job in find_jobs(folder / "out") if job.run not in earlier
        )
        planted = [start for activity, start, _ in read_truth(folder) if activity == "hang" and start > began]
        if planted and (is_hung or time.time() - planted[0] > 4 * HANG_SECONDS):
            ended = ended or time.time()
            for process in processes:
                process.kill()
    return began, is_hung, ended


def read_truth(folder):
    lines = (folder / "truth.txt").read_text().splitlines() if (folder / "truth.txt").exists() else []
    return [(activity, float(start), float(end)) for activity, start, end in map(str.split, lines)]


def true_seconds(plan, truth, began, killed_at, is_last):
    """Of one attempt, and when it ended. What lies between two planted activities goes to the one that it leads to."""
    own = sorted((line for line in truth if line[1] >= began), key=lambda line: line[1])
    seconds, reached, before, unsaved = Counter(), began, "startup", 0
    for activity, start, end in own:
        if activity == "training" and before != "training":
            first_batch = min(plan["first_batch_seconds"], start - reached)
            seconds["first_batch"] += first_batch
            if before == "startup":
                seconds["startup"], reached = start - reached - first_batch, start
            else:
                reached += first_batch
        if activity not in ("training", "evaluation", "checkpoint"):
            seconds[before] += start - reached
            reached = killed_at or start
            seconds["stall"] += reached - start
            break
        seconds[activity] += end - reached
        unsaved = 0 if activity == "checkpoint" else unsaved + (end - reached) * (activity == "training")
        reached, before = end, activity
    if not is_last:
        seconds["training"], seconds["lost"] = seconds["training"] - unsaved, unsaved
    return seconds, reached


def trial(framework, seed, folder):
    plan = draw_plan(random.Random(seed), framework)
    plans = [plan, plan | {"fault": None, "epochs": 1}] if plan["fault"] else [plan]
    truth = Counter()
    hangs = []
    reached = None
    for own in plans:
        began, is_hung, killed_at = attempt(own, folder)
        truth["down"] += began - (reached or began)
        seconds, reached = true_seconds(own, read_truth(folder), began, killed_at, own is plans[-1])
        truth.update(seconds)
        hangs.append(is_hung)
    summary = analyse(folder / "out")
    clock = summary.wall_clock
    errors = {name: clock.seconds_in(name) - truth[name] for name in {*truth, *(part.activity for part in clock.parts)}}
    worst = max(errors, key=lambda name: abs(errors[name]))
    error = abs(errors[worst]) / truth.total()
    states = [own.state for own in clock.attempts]
    planted_hangs = int(plan["fault"] == "hang")
    told_hangs = sum(
        any(finding.id == "hang" and finding.fix != "find_cause_of_death" for finding in run.findings)
        for run in summary.runs
    )
    values = {
        "accounted": error <= 0.03,
        "error": 100 * error,
        "states": states == [FINAL_STATE[own["fault"]] for own in plans],
        "false hang": any(hangs[planted_hangs:]) or told_hangs > planted_hangs,
    }
    if planted_hangs:
        values["hang found"] = hangs[0]
    if values["false hang"] or not (values["accounted"] and values["states"] and values.get("hang found", True)):
        job = f"{plan['ranks']} ranks, {plan['fault']} in {plan['fault_in']}, {truth.total():.0f} s"
        values["miss"] = f"{job}: {states}, hung {hangs}, and {worst} is off by {errors[worst]:+.2f} s."
    return values
