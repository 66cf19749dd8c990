"""A job of the comparing benchmark: compared_job.py BOUND WORK [STEPS [FOLDER]]

BOUND says what sets its pace: `compute` or `loader`. A step is WORK equal pieces of that, so 11 against 10 is a true
change of a tenth, less the little that is not in the pieces. With TWO_RANKS in its environment, it has two.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

from profiler import Profiler

bound, work = sys.argv[1], int(sys.argv[2])
steps, folder = int([*sys.argv, 10**6][3]), "".join(sys.argv[4:])
torch.set_num_threads(1)
torch.manual_seed(0)
weight, filler = torch.randn(16, 16, requires_grad=True), torch.randn(360, 360)


def read(_):
    for _ in range(work):
        time.sleep(0.002)
    return torch.ones(16)


def multiply():
    for _ in range(work if bound == "compute" else 5):
        filler @ filler


def train(rank):
    if rank is not None:
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    has_worker = bound == "loader"
    batches = torch.utils.data.DataLoader(
        range(steps), None, num_workers=int(has_worker), collate_fn=read if has_worker else lambda _: torch.ones(16)
    )
    window = {"save_path": folder or ".", "start_step": steps - 20, "end_step": steps, "analyse_flag": False}
    with Profiler({"enable": bool(folder), "static_param": window}) as prof:
        for batch in batches:
            (weight @ batch).square().mean().backward()
            multiply()
            if rank is not None:
                dist.all_reduce(weight.grad)
            prof.step()


if os.environ.get("TWO_RANKS"):
    # A fork spares each launch a second import of torch, and torchrun's own.
    store = f"{os.getcwd()}/store{os.getpid()}"
    child = os.fork()
    train(0 if child else 1)
    os.waitpid(child, 0) if child else os._exit(0)
else:
    train(None)
