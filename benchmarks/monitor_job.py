"""One job of the monitor benchmark: monitor_job.py TOOL STEP_MS FOLDER

It writes three CPU times for one step, in microseconds: of the training thread outside the products that fill the step,
of all other threads, and of the tool's own processes.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import psutil
import torch

SECONDS, WARM_UP_SECONDS = 30, 5
CORES = sorted(os.sched_getaffinity(0))[:2]
tool, step_seconds, folder = sys.argv[1], float(sys.argv[2]) / 1e3, sys.argv[3]
torch.set_num_threads(1)
model, weight = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.ones(256, 256)
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
batches = iter(torch.utils.data.DataLoader(range(10**6), collate_fn=lambda _: torch.ones(2, 8)))
around_step, after_step = contextlib.nullcontext, lambda: None
if tool == "ours":
    from profiler import Profiler

    config = {"profile_type": "dynamic", "static_param": {"save_path": folder}}
    prof = Profiler({**config, "monitor": {"enable": True, "max_captures": 0}}).start()
    prof.attach(model, optimizer)
    after_step = prof.step
elif tool == "traceml":
    import traceml_ai as traceml

    traceml.init(mode="auto")

    def around_step():
        return traceml.trace_step(model)


def train():
    """Returns the CPU time of all but the filling, so that the machine's drift is a drift of little."""
    # The job with no tool runs beside the other, and they keep swapping cores, whose speeds differ.
    os.sched_setaffinity(0, {CORES[(int(time.time()) + (tool == "none")) % len(CORES)]})
    ends, began = time.perf_counter() + step_seconds, time.thread_time()
    batch = next(batches)
    with around_step():
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        filling = time.thread_time()
        while time.perf_counter() < ends:
            weight @ weight
        filling = time.thread_time() - filling
    after_step()
    return time.thread_time() - began - filling


def helpers():
    """Ours are not the job's children. The watcher's parent is the parent of them all."""
    if tool != "ours":
        return psutil.Process().children()
    parent = psutil.Process(prof._session.watcher._process._process.pid).parent()
    return [parent, *parent.children()]


def others_and_children():
    # Linux numbers a process's CPU clock like this.
    children = sum(time.clock_gettime(~helper.pid << 3 | 2) for helper in helpers())
    return time.process_time() - time.thread_time(), children


for seconds in (WARM_UP_SECONDS, SECONDS):
    before, until, own = others_and_children(), time.perf_counter() + seconds, []
    while time.perf_counter() < until:
        own.append(train())
times = [sum(own), *(now - then for now, then in zip(others_and_children(), before, strict=True))]
Path(folder, f"{tool}.json").write_text(json.dumps([seconds / len(own) * 1e6 for seconds in times]))
