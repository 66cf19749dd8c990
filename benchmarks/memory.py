"""Is the account of memory right, does the batch fit, and are leaks found? python -m benchmarks.memory [SEED [PART]]

PART is `fits` or `leaks`.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.scoring import exit_status, new_seed, score
from profiler import analyse
from profiler.analysis.combine import set_memory_limit
from profiler.analysis.loading.job_status import read_job_status
from profiler.store.control import find_jobs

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
JOBS, AT_ONCE, HEALTHY_SECONDS = 30, 6, 30


def run_model(folder, model, batch, way):
    """With `measure`, stock torch records every allocation from before the model is built."""
    command = [sys.executable, MODEL_JOB, *model, str(batch), way]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    return json.loads(Path(folder, "truth.json").read_text())


def fit(seed, model):
    draw = random.Random(f"{seed} {model}")
    with tempfile.TemporaryDirectory(prefix="memory-") as folder:
        truth = run_model(folder, model, draw.randint(6, 12), "capture")
        (capture,) = analyse(f"{folder}/out", processes=1).captures
        budget = capture.ranks[0].memory_budget
        error = max(abs(getattr(budget, part) - size) / (size or 1) for part, size in truth.items())
        limit = int(budget.peak_bytes * draw.uniform(1.3, 2.5))
        set_memory_limit(capture, limit)
        told = capture.ranks[0].memory_budget.largest_batch
        share = run_model(folder, model, told, "measure")["peak_bytes"] / limit
    print(f"{' '.join(model)}: parts within {error:.1%}; batch {budget.batch} to {told} takes {share:.0%}", flush=True)
    return error, share


def watch(kind, megabytes_a_second, seconds, size):
    """The holders that `status` calls growing within that many seconds of the job's first step."""
    with tempfile.TemporaryDirectory(prefix="memory-") as folder:
        command = [sys.executable, GROWING_JOB, kind, str(megabytes_a_second), str(seconds), str(size)]
        # Workers that make large batches often fragment their heap, which would be a second, true leak.
        environment = os.environ | ({"MALLOC_MMAP_THRESHOLD_": "131072"} if kind == "batches" else {})
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as job:
            found = set()
            while job.poll() is None and not found:
                time.sleep(0.5)
                findings = [one for own in find_jobs(Path(folder, "out")) for one in read_job_status(own).findings]
                found = {one.cause for one in findings if one.id == "memory_growth"}
            Path(folder, "stop").touch()
        if job.returncode:
            sys.exit(f"The job {kind} failed.")
    print(f"{kind}: {found or 'nothing grows'}", flush=True)
    return found


def leak(seed, number):
    """The job has a room of 1 to 2 GB, of which the profiler knows nothing. It ends when it has used half."""
    draw, kind = random.Random(f"{seed} leak {number}"), list(LEAKS)[number % len(LEAKS)]
    room, seconds = draw.uniform(1000, 2000), draw.uniform(30, 90)
    return watch(kind, room / seconds, seconds / 2, 0) == {LEAKS[kind]}


def healthy(seed, number):
    draw = random.Random(f"{seed} healthy {number}")
    size = draw.uniform(150, 600)
    return bool(watch(HEALTHY[number % len(HEALTHY)], size / draw.uniform(2, 8), HEALTHY_SECONDS, size))


def main(seed=None, part=None):
    seed = new_seed(seed)
    if part != "leaks":
        with ThreadPoolExecutor(2) as threads:
            errors, shares = zip(*threads.map(lambda model: fit(seed, model), MODELS), strict=True)
        score("the worst error of weights, gradients and optimizer state", max(errors), at_most=0.02)
        detail = f"of {len(shares)}, from {min(shares):.0%} to {max(shares):.0%}"
        score("batches that take 85 to 100% of the limit", sum(0.85 <= one <= 1 for one in shares), detail, at_least=11)
        score("batches that take more than the limit", sum(one > 1 for one in shares), at_most=0)
    if part != "fits":
        with ThreadPoolExecutor(AT_ONCE) as threads:
            found = sum(threads.map(lambda number: leak(seed, number), range(JOBS)))
            alarms = sum(threads.map(lambda number: healthy(seed, number), range(JOBS)))
        score("leaks found in the right process within half of the room", found, f"of {JOBS}", at_least=28)
        score("healthy jobs with an alarm at any time", alarms, f"of {JOBS}", at_most=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.exit(exit_status())
