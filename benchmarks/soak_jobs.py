"""The jobs of the soak. Each shape returns a function that trains one step and gives its loss."""

import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))


def training(model, next_batch=lambda: torch.randn(4, 16)):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        loss = model(next_batch()).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def loader():
    model, rows = network(), torch.randn(12, 16)

    def epochs():  # Each forks new workers, often inside a window.
        while True:
            yield from torch.utils.data.DataLoader(rows, 4, shuffle=True, num_workers=1, multiprocessing_context="fork")

    return training(model, epochs().__next__)


def threads():
    def keep_busy():
        while True:
            sum(range(2000))
            time.sleep(0.0005)

    threading.Thread(target=keep_busy, daemon=True).start()
    return training(network())


def tensor_parallel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return training(parallelize_module(network(), init_device_mesh("cpu", (2,)), plan))


def pipeline():
    model, rank = network(), dist.get_rank()
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule, optimizer = ScheduleGPipe(stage, 2, nn.functional.mse_loss), torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        schedule.step(target=torch.ones(4, 16)) if rank else schedule.step(torch.randn(4, 16))
        optimizer.step()
        return model[0].weight.sum().item()

    return step


def overlapped():
    """Collectives are awaited one step later, so they are in flight whenever a window ends."""
    train, pending = training(network()), []

    def step():
        total = sum(tensor.sum().item() for tensor in pending) + train()
        time.sleep(0.003 * dist.get_rank())
        pending[:] = [functional.all_reduce(torch.randn(8), "sum", dist.group.WORLD) for _ in range(4)]
        return total

    step.finish = lambda: [tensor.sum().item() for tensor in pending]
    return step


# Each with its number of ranks.
SHAPES = {
    "one rank": (1, lambda: training(network())),
    "DataLoader workers": (1, loader),
    "threads": (1, threads),
    "DDP": (2, lambda: training(nn.parallel.DistributedDataParallel(network()))),
    "FSDP2": (2, lambda: training(fully_shard(network(), mesh=init_device_mesh("cpu", (2,))))),
    "tensor parallel": (2, tensor_parallel),
    "pipeline": (2, pipeline),
    "overlapped collectives": (2, overlapped),
}
