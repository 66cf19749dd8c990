"""Three ranks with the monitor alone. Each fault is monitored into a folder of its name."""

import ctypes
import os
import queue
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from profiler import Profiler

dist.init_process_group("gloo")
rank = dist.get_rank()
tp = dist.new_group(group_desc="tp")
first_pair, second_pair = dist.new_group([0, 1]), dist.new_group([1, 2])
outer_pair = dist.new_group([0, 2])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))


def monitor(folder, step, steps=30):
    options = {"enable": True, "hang_seconds": 2, "max_captures": 0, "ignore_steps": 2}
    with Profiler({"profile_type": "dynamic", "monitor": options, "static_param": {"save_path": folder}}) as prof:
        for number in range(steps):
            step(number)
            prof.step()
    dist.barrier()


def augment(is_late):
    """It is nearly all of the step, so that no busy machine can hide it."""
    time.sleep(0.08 * is_late)


def until_all_have_noticed(folder):
    """A shell command. Each rank's watcher writes its record when it has noticed that its rank stands still."""
    records_with_a_hang = f"grep -rlF --include='*.monitor.json' '\"hangs\":[{{' '{folder}'"
    return f"until [ $({records_with_a_hang} | wc -l) = 3 ]; do sleep 0.05; done"


def read_shard(folder, is_stuck):
    if is_stuck:
        os.system(until_all_have_noticed(folder))


def 解析(folder, is_stuck):
    """It holds the GIL meanwhile."""
    if is_stuck:
        ctypes.PyDLL(None).system(until_all_have_noticed(folder).encode())


def train(_=None):
    model(torch.ones(2, 8)).sum().backward()


def reduce(group=tp):
    dist.all_reduce(torch.ones(4), group=group)


def chain(_):
    augment(rank == 2)
    for group, members in ((second_pair, (1, 2)), (first_pair, (0, 1))):
        if rank in members:
            reduce(group)


def waits_later(_):
    """Rank 0 begins a collective with rank 1, makes another, and only then needs the first, outside Python."""
    augment(rank == 1)
    result = functional.all_reduce(torch.ones(4), "sum", first_pair) if rank < 2 else None
    if rank != 1:
        reduce(outer_pair)
    if result is not None:
        result.wait()


def pipeline(_):
    if rank:
        dist.recv(torch.ones(4), rank - 1)
    augment(rank == 1)
    if rank < 2:
        dist.send(torch.ones(4), rank + 1)


def stuck_stage(number):
    read_shard("stuck stage", (rank, number) == (0, 15))
    pipeline(number)


def take_request(folder, is_idle):
    if is_idle:
        requests = queue.Queue()
        threading.Thread(target=lambda: requests.put(os.system(until_all_have_noticed(folder)))).start()
        requests.get()


def idle_server(number):
    take_request("idle server", (rank, number) == (0, 15))
    dist.broadcast(torch.ones(4), 0)


def stuck_queue(number):
    take_request("stuck queue", (rank, number) == (0, 15))
    reduce(None)


def straggler(_):
    augment(rank == 1)
    train()


def hang(number):
    read_shard("hang", (rank, number) == (1, 15))
    reduce()


def native(number):
    解析("native", (rank, number) == (2, 15))
    train()


for scenario in (straggler, chain, waits_later, pipeline):
    monitor(scenario.__name__.replace("_", " "), scenario)
for scenario in (idle_server, stuck_queue, hang, native, stuck_stage):
    monitor(scenario.__name__.replace("_", " "), scenario, steps=20)
dist.destroy_process_group()
