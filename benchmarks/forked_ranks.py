"""Run the ranks of many short jobs as forks of one process, which has imported torch once and never profiles."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import signal
import sys
import time
import traceback

import torch
import torch.distributed as dist

os.environ.update(GLOO_SOCKET_IFNAME="lo", KINETO_LOG_LEVEL="6")
torch.set_num_threads(1)
for module in (
    "_dynamo",
    "_inductor.config",
    "distributed.fsdp",
    "distributed.pipelining",
    "distributed.tensor.parallel",
):
    importlib.import_module(f"torch.{module}")
importlib.import_module("profiler.capture.profiler")
gc.freeze()  # Or each rank would copy all these objects at its first collection.


def run_ranks(folder, world_size, job, seconds=120):
    """Calls `job(rank)` in each, in `folder`. Returns their exit statuses, with None for one that hung."""
    folder.mkdir(parents=True)
    sys.stdout.flush()
    pids = [os.fork() or _be_rank(folder, rank, world_size, job) for rank in range(world_size)]
    statuses, deadline = {}, time.monotonic() + seconds
    while len(statuses) < world_size and time.monotonic() < deadline:
        for pid in set(pids) - set(statuses):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                statuses[pid] = os.waitstatus_to_exitcode(ended[1])
        time.sleep(0.01)
    for pid in set(pids) - set(statuses):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return [statuses.get(pid) for pid in pids]


def _be_rank(folder, rank, world_size, job):
    """Ends as a Python program does, with Python's and C's exit handlers, but skips the slow teardown of modules."""
    status = 0
    try:
        atexit._clear()
        os.chdir(folder)
        log = os.open(f"log{rank}", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2)
        if world_size > 1:
            dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
        job(rank)
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    with contextlib.suppress(BaseException):
        atexit._run_exitfuncs()
        sys.stdout.flush()
    ctypes.PyDLL(None).exit(status)
