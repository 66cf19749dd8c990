"""Real jobs of five shapes, and the faults that the diagnosis benchmark plants in them."""

import gc
import time
from dataclasses import dataclass
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from profiler import Profiler

SHAPES = {"one rank": 1, "DDP": 2, "FSDP2": 2, "tensor x data": 4, "pipeline": 2}
ROWS, WIDTH, HIDDEN, MICROBATCHES = 2040, 128, 512, 12
# Each microbatch costs milliseconds of Python, so a stage needs this much work to be healthy.
STAGE_HIDDEN = 8192
TIMED_STEPS, CAPTURED_STEPS = 3, 4
FUNCTIONS = {
    "python": "add_up",
    "gc_pause": "collect",
    "small_ops": "negate",
    "copies": "transpose",
    "compute": "multiply",
    "imbalance": "multiply",
    "communication": "exchange",
    "data_loading": "__getitem__",
}


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int | None
    """None for a fault of all ranks."""
    share: float
    """Of the faulty step."""


def turns_for(seconds):
    until = time.perf_counter() + seconds
    return iter(lambda: time.perf_counter() < until, False)


def fault_actions():
    """For each kind, what spends the given seconds in it."""
    tiny, square, wide, garbage = torch.ones(4), torch.ones(256, 256), torch.ones(700, 700), [[] for _ in range(30_000)]

    def add_up(seconds):
        for _ in turns_for(seconds):
            sum(range(1000))

    def collect(seconds):
        for _ in turns_for(seconds):
            gc.collect(), garbage

    def negate(seconds):
        for _ in turns_for(seconds):
            tiny.neg()

    def transpose(seconds):
        for _ in turns_for(seconds):
            wide.t().contiguous()

    def multiply(seconds):
        for _ in turns_for(seconds):
            square @ square

    return {"python": add_up, "gc_pause": collect, "small_ops": negate, "copies": transpose, "compute": multiply}


def exchange(payload, times):
    for _ in range(times):
        dist.all_reduce(payload)


class Batches(torch.utils.data.Dataset):
    def __init__(self):
        self.delay, self._batch = 0.0, torch.randn(ROWS, WIDTH)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(self.delay)
        return self._batch


def build(shape, rank):
    """Returns what trains one step on a batch."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH)) for _ in range(2)]
    model = nn.Sequential(*blocks)
    if shape == "pipeline":
        model = nn.Sequential(nn.Linear(WIDTH, STAGE_HIDDEN), nn.ReLU(), nn.Linear(STAGE_HIDDEN, WIDTH))
    if shape == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    elif shape in ("FSDP2", "tensor x data"):
        mesh = init_device_mesh("cpu", (2, SHAPES[shape] // 2), mesh_dim_names=("data", "tensor"))
        for block in blocks:
            if shape != "FSDP2":
                parallelize_module(block, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            fully_shard(block, mesh=mesh["data"])
        fully_shard(model, mesh=mesh["data"])
    optimizer, schedule = torch.optim.SGD(model.parameters(), 1e-4), None
    if shape == "pipeline":
        schedule = ScheduleGPipe(
            PipelineStage(model, rank, 2, torch.device("cpu")), MICROBATCHES, nn.functional.mse_loss
        )

    def train(batch):
        if schedule:
            schedule.step(target=batch) if rank else schedule.step(batch)
        else:
            model(batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return train


def agreed(value):
    if dist.is_initialized():
        dist.broadcast(value := torch.tensor(value, dtype=torch.float64), 0)
    return float(value)


def faulty_training(shape, faults, rank):
    """Returns what trains a numbered step, with all faults or without the first."""
    train, data, actions, lengths = build(shape, rank), Batches(), fault_actions(), []
    batches, size = iter(torch.utils.data.DataLoader(data, batch_size=None)), SHAPES[shape]
    payload = torch.ones(2_000_000)
    for _ in range(TIMED_STEPS):
        began = time.perf_counter()
        train(next(batches))
        lengths.append(time.perf_counter() - began)
    faulty_seconds = agreed(median(lengths[1:])) / (1 - sum(fault.share for fault in faults))
    if any(fault.kind == "communication" for fault in faults):
        began = time.perf_counter()
        for _ in range(4):
            dist.all_reduce(payload)
        transfer_seconds = agreed((time.perf_counter() - began) / 4)

    def plant(fault, step, is_mended):
        seconds = fault.share * faulty_seconds
        if fault.kind == "imbalance":
            # The same work in all, on one rank in turn or shared evenly.
            actions["compute"](seconds / (size - 1) * (1 if is_mended else size * (step % size == rank)))
        elif is_mended or fault.rank not in (None, rank):
            return
        elif fault.kind == "communication":
            exchange(payload, max(round(seconds / transfer_seconds), 1))
        elif fault.kind == "data_loading":
            data.delay = seconds
        else:
            actions[fault.kind](seconds)

    def faulty_step(step, is_mended=False):
        data.delay = 0.0
        for fault in faults:
            plant(fault, step, is_mended and fault is faults[0])
        train(next(batches))

    return faulty_step, faulty_seconds


def job(shape, faults, rank):
    """Captures with all faults into `faulty`, and then without the first into `mended` and once more into `again`."""
    train, _ = faulty_training(shape, faults, rank)
    for folder in ("faulty", "mended", "again") if faults else ["faulty"]:
        window = {"save_path": folder, "start_step": 1, "end_step": 1 + CAPTURED_STEPS, "analyse_flag": False}
        with Profiler({"static_param": window, "staging_path": "staging"}) as prof:
            for step in range(1 + CAPTURED_STEPS):
                train(step, is_mended=folder != "faulty")
                prof.step()
