"""Four ranks in subgroups and in a pipeline, at the level that records no arguments. One sleeps in each."""

import time

import torch
import torch.distributed as dist
from common import make
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo")
rank, batch = dist.get_rank(), torch.ones(8, 16)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def capture(name, train):
    with make(1, 5, save_path=name, level="level0") as prof:
        for step in range(5):
            train(step), prof.step()
    dist.barrier()


def network():
    return torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))


sharded = parallelize_module(network(), mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
fully_shard(sharded, mesh=mesh["data"])
capture("tensor x data", lambda _: (time.sleep(0.15 * (rank == 2)), sharded(batch).sum().backward()))
pair = mesh["tensor"].get_group()
capture("separate groups", lambda _: (time.sleep(0.15 * (rank == 3)), dist.all_reduce(batch * 0, group=pair)))
capture("in turn", lambda step: (time.sleep(0.15 * (rank == step % 4)), dist.all_reduce(batch * 0)))

part = network()
part.register_forward_pre_hook(lambda *_: time.sleep(0.05 * (rank == 1)))
schedule = ScheduleGPipe(PipelineStage(part, rank, 4, torch.device("cpu")), 4, torch.nn.functional.mse_loss)
capture("pipeline", lambda _: schedule.step(batch) if rank == 0 else schedule.step(target=batch if rank == 3 else None))
dist.destroy_process_group()
