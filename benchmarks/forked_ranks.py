"""Run the ranks of many short jobs as forks of one process, which has imported torch once and never profiles."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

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
    # The ranks' workers and watchers inherit this as their standard error, and it closes when the last has ended.
    reading, writing = os.pipe()
    pids = [os.fork() or _be_rank(folder, rank, world_size, job, writing) for rank in range(world_size)]
    os.close(writing)
    copying = threading.Thread(target=_copy_log, args=(reading, folder / "errors"))
    copying.start()
    statuses, deadline = {}, time.monotonic() + seconds
    while len(statuses) < world_size and time.monotonic() < deadline:
        for pid in set(pids) - set(statuses):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                statuses[pid] = os.waitstatus_to_exitcode(ended[1])
        time.sleep(0.01)
    for pid in set(pids) - set(statuses):
        with open(folder / "hung", "ab") as stacks:
            spy = [Path(sys.executable).with_name("py-spy"), "dump", "--native", f"--pid={pid}"]
            subprocess.run(spy, stdout=stacks, stderr=stacks)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    for pid in pids:  # Such as the DataLoader workers of a rank that was killed.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    copying.join()
    return [statuses.get(pid) for pid in pids]


def _copy_log(reading, path):
    with open(reading, "rb") as pipe:
        path.write_bytes(pipe.read())


def _be_rank(folder, rank, world_size, job, errors):
    """Ends as a Python program does, with Python's and C's exit handlers, but skips the slow teardown of modules."""
    status = 0
    try:
        atexit._clear()
        os.chdir(folder)
        log = os.open(f"log{rank}", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1), os.dup2(errors, 2), os.setpgrp()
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
