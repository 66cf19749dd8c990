"""Is the account of memory right, does the batch fit, and are leaks found?"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.running.figures import Median, Rate
from benchmarks.timing import output_of
from profiler import analyse
from profiler.analysis.combine import set_memory_limit
from profiler.analysis.loading.job_status import read_job_status
from profiler.records.control import find_jobs

MODEL_JOB, GROWING_JOB = (Path(__file__).with_name(f"memory_{name}_job.py") for name in ("model", "growing"))
MODELS = [
    *((model, optimizer, "plain") for model in ("mlp", "conv", "transformer") for optimizer in ("sgd", "adamw")),
    *((model, "adamw", "checkpointed") for model in ("mlp", "transformer")),
    ("distilbert", "adamw", "plain"),
    ("distilbert", "sgd", "checkpointed"),
    ("mlp", "adamw", "fsdp"),
    ("transformer", "adamw", "fsdp"),
]
LEAKS = {"graphs": "process", "objects": "process", "workers": "workers", "batches": "shared"}
HEALTHY = ("steady", "uneven", "cache", "random_cache", "worker_cache", "evaluation")
HEALTHY_SECONDS = 30

MINUTES = 10
# The growing jobs mostly sleep.
AT_ONCE = 5
KINDS = {
    **{f"model {' '.join(model)}": 2 for model in MODELS},
    **{f"leak {name}": 15 for name in LEAKS},
    **{f"healthy {name}": 10 for name in HEALTHY},
}
FIGURES = [
    Median(
        "error", "The error of weights, gradients and optimizer state, at worst", at_most=2, unit="%", summarise=max
    ),
    Rate("fills", "The batch that we tell takes 85 to 100% of the limit", at_least=0.9),
    Rate("too large", "It takes more than the limit", at_most=0),
    Rate("found", "Leaks found in the right process before half of the room is used", at_least=0.93),
    Rate("alarm", "Healthy jobs with an alarm at any time", at_most=0),
]


def run_model(model, batch, way):
    """With `measure`, stock torch records every allocation from before the model is built."""
    output_of([sys.executable, MODEL_JOB, *model, str(batch), way])
    return json.loads(Path("truth.json").read_text())


def fit(draw, *model):
    truth = run_model(model, draw.randint(6, 12), "capture")
    (capture,) = analyse("out", processes=1).captures
    budget = capture.ranks[0].memory_budget
    error = max(abs(getattr(budget, part) - size) / (size or 1) for part, size in truth.items())
    limit = int(budget.peak_bytes * draw.uniform(1.3, 2.5))
    set_memory_limit(capture, limit)
    told = capture.ranks[0].memory_budget.largest_batch
    share = run_model(model, told, "measure")["peak_bytes"] / limit
    values = {"error": 100 * error, "fills": 0.85 <= share <= 1, "too large": share > 1, "share": share}
    if not values["fills"]:
        values["miss"] = f"From a batch of {budget.batch} we told {told}, which takes {share:.0%} of the limit."
    return values


def watch(kind, megabytes_a_second, seconds, size):
    """The holders that `status` calls growing within that many seconds of the job's first step."""
    command = [sys.executable, GROWING_JOB, kind, str(megabytes_a_second), str(seconds), str(size)]
    # Workers that make large batches often fragment their heap, which would be a second, true leak.
    environment = os.environ | ({"MALLOC_MMAP_THRESHOLD_": "131072"} if kind == "batches" else {})
    with open("log.txt", "w") as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as job:
        found = set()
        while job.poll() is None and not found:
            time.sleep(0.5)
            findings = [finding for own in find_jobs(Path("out")) for finding in read_job_status(own).findings]
            found = {finding.cause for finding in findings if finding.id == "memory_growth"}
        Path("stop").touch()
    if job.returncode:
        raise RuntimeError(f"The job failed: {Path('log.txt').read_text()[-1000:]}")
    return found


def leak(draw, kind):
    """The job has a room of 1 to 2 GB, of which the profiler knows nothing. It ends when it has used half."""
    room = draw.uniform(1000, 2000)
    seconds = draw.uniform(30, 90)
    found = watch(kind, room / seconds, seconds / 2, 0)
    if found == {LEAKS[kind]}:
        return {"found": True}
    return {"found": False, "miss": f"What was said to grow: {sorted(found)}."}


def healthy(draw, kind):
    size = draw.uniform(150, 600)
    if found := watch(kind, size / draw.uniform(2, 8), HEALTHY_SECONDS, size):
        return {"alarm": True, "miss": f"What was said to grow: {sorted(found)}."}
    return {"alarm": False}


def trial(kind, seed, _folder):
    part, *details = kind.split()
    return {"model": fit, "leak": leak, "healthy": healthy}[part](random.Random(seed), *details)
