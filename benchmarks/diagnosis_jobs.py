"""Real jobs of five shapes, and the faults that the diagnosis benchmark plants in them.

Several ranks on two cores slow each other by as much as a planted fault does. So their layers are small, and their work
is an operator that waits for a set time, as a rank with a core or a device of its own would.
"""

import gc
import time
import timeit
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
# The rows of a batch on several ranks, and the seconds of a step's timed work.
FEW_ROWS, WORK_SECONDS = 24, {"DDP": 0.1, "FSDP2": 0.15, "tensor x data": 0.3, "pipeline": 0.3}
TIMED_STEPS, STEPS_BEFORE, CAPTURED_STEPS = 3, 4, 4
LIBRARY = torch.library.Library("diagnosis", "DEF")
LIBRARY.define("work(float seconds) -> ()")
LIBRARY.impl("work", time.sleep, "CompositeExplicitAutograd")
FUNCTIONS = {
    "python": "add_up",
    "gc_pause": "collect",
    "small_ops": "negate",
    "copies": "transpose",
    "compute": "work_longer",
    "imbalance": "work_longer",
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


class TimedWork(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, seconds):
        context.seconds = seconds
        torch.ops.diagnosis.work(seconds / 3)
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        torch.ops.diagnosis.work(2 * context.seconds / 3)
        return gradient, None


def turns_for(seconds):
    until = time.perf_counter() + seconds
    return iter(lambda: time.perf_counter() < until, False)


def fault_actions():
    """For each kind, what spends the given seconds in it."""
    tiny, wide, garbage = torch.ones(4), torch.ones(700, 700), [[] for _ in range(30_000)]

    each_negation = min(timeit.repeat(tiny.neg, number=2000, repeat=3)) / 2000

    def add_up(seconds):
        for _ in turns_for(seconds):
            sum(range(1000))

    def collect(seconds):
        for _ in turns_for(seconds):
            gc.collect(), garbage

    def negate(seconds):
        # A fixed count, as in a real loop, which recording then makes slower.
        for _ in range(round(seconds / each_negation)):
            tiny.neg()

    def transpose(seconds):
        for _ in turns_for(seconds):
            wide.t().contiguous()

    def work_longer(seconds):
        torch.ops.diagnosis.work(seconds)

    return {"python": add_up, "gc_pause": collect, "small_ops": negate, "copies": transpose, "compute": work_longer}


def exchange(payload, times):
    for _ in range(times):
        dist.all_reduce(payload)


class Batches(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.delay, self._batch = 0.0, torch.randn(rows, WIDTH)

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
    if shape in WORK_SECONDS:
        seconds = WORK_SECONDS[shape] / len(blocks) / (MICROBATCHES if shape == "pipeline" else 1)
        for block in blocks:
            block[1].register_forward_hook(lambda _, __, outputs: TimedWork.apply(outputs, seconds))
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
    """Returns what trains a numbered step with the faults, and how long that takes."""
    train, data, actions, lengths = (
        build(shape, rank),
        Batches(FEW_ROWS if shape in WORK_SECONDS else ROWS),
        fault_actions(),
        [],
    )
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

    def plant(fault, step):
        seconds = fault.share * faulty_seconds
        if fault.kind == "imbalance":
            # On one rank in turn. Shared evenly, it would cost the fault's share less.
            actions["compute"](seconds / (size - 1) * size * (step % size == rank))
        elif fault.rank not in (None, rank):
            return
        elif fault.kind == "communication":
            exchange(payload, max(round(seconds / transfer_seconds), 1))
        elif fault.kind == "data_loading":
            data.delay = seconds
        else:
            actions[fault.kind](seconds)

    def faulty_step(step):
        data.delay = 0.0
        for fault in faults:
            plant(fault, step)
        train(next(batches))

    return faulty_step, faulty_seconds


def job(shape, faults, rank):
    train, _ = faulty_training(shape, faults, rank)
    window = {"save_path": "out", "start_step": STEPS_BEFORE, "end_step": STEPS_BEFORE + CAPTURED_STEPS}
    with Profiler({"static_param": window | {"analyse_flag": False}, "staging_path": "staging"}) as prof:
        for step in range(window["end_step"]):
            train(step)
            prof.step()
