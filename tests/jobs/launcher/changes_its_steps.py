"""Jobs whose steps are not what they first seem. The argument names one."""

import os
import sys

import torch

BATCH = torch.ones(4)


def infer(model, calls):
    with torch.no_grad():
        for _ in range(calls):
            model(BATCH)


def train():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(12):
        model(BATCH).sum().backward()
        optimizer.step()


def teacher_first():
    infer(torch.nn.Linear(4, 4), 40)
    train()


def by_hand():
    model = torch.nn.Linear(4, 1)
    for _ in range(12):
        model(BATCH).sum().backward()


def no_steps():
    BATCH.sum()


def waiting_parent():
    torch.multiprocessing.start_processes(lambda _: train(), start_method="fork")


def serve(_):
    import aiohttp.web  # noqa: F401

    torch.nn.Linear(4, 4).eval()


def idle_server_worker():
    torch.multiprocessing.start_processes(serve, start_method="fork")


def late_group():
    rank = int(os.fork() == 0)
    torch.distributed.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=2)
    train()
    torch.distributed.destroy_process_group()
    if not rank:
        os.wait()


def one_rank_validates():
    torch.distributed.init_process_group("gloo")
    if torch.distributed.get_rank() == 0:
        infer(torch.nn.Linear(4, 4), 40)
    train()
    torch.distributed.destroy_process_group()


globals()[sys.argv[1]]()
