"""Trains under DDP and then FSDP, with a slow second rank."""

import time

import torch
import torch.distributed as dist
from common import make
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
wrappers = {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp": lambda net: fully_shard(net, mesh=mesh)}
for name, wrap in wrappers.items():
    net = wrap(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with make(save_path=name, top={"monitor": {"enable": True, "ignore_steps": 0}}) as prof:
        prof.attach(net, optimizer)
        for _ in range(8):
            time.sleep(0.2 * dist.get_rank())
            net(torch.ones(4, 64)).sum().backward(), optimizer.step(), prof.step()
dist.barrier()
dist.destroy_process_group()
