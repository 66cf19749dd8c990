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

    step.model, step.optimizer = model, optimizer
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


def compiled():
    """The optimizer's step is inside the compiled function. A recompile changes the count of graphs in the result."""
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    @torch.compile(backend="eager")
    def train(batch):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def step():
        return train(torch.randn(4, 16)).item(), torch._dynamo.utils.counters["stats"]["unique_graphs"]

    step.model, step.optimizer = model, optimizer
    return step


class HeadOnly(nn.Sequential):
    """It gives `parameters` a meaning of its own."""

    def parameters(self):
        return list(self[2].parameters())


class Recurrent(nn.Sequential):
    """A step has too many operators for a default capture."""

    def forward(self, batch):
        for _ in range(900):
            batch = super().forward(batch)
        return batch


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
    "compiled step": (1, compiled),
    "own parameters": (1, lambda: training(HeadOnly(*network()))),
    "many operators in a step": (1, lambda: training(Recurrent(*network()))),
    "DDP": (2, lambda: training(nn.parallel.DistributedDataParallel(network()))),
    "FSDP2": (2, lambda: training(fully_shard(network(), mesh=init_device_mesh("cpu", (2,))))),
    "tensor parallel": (2, tensor_parallel),
    "pipeline": (2, pipeline),
    "overlapped collectives": (2, overlapped),
}
