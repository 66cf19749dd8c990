"""Two ranks with no profiler of ours. Rank 1 leaves out a collective, and both dump torch's flight recorder."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, dumps = dist.get_rank(), torch._C._distributed_c10d
for _ in range(5):
    dist.all_reduce(torch.ones(4))
work = dist.all_reduce(torch.ones(4), async_op=True) if rank == 0 else None
for folder, dump in (("pickled", dumps._dump_fr_trace), ("json", dumps._dump_fr_trace_json)):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, f"trace_{rank}").write_bytes(dump())
while not Path("json/trace_0").exists():
    time.sleep(0.01)
work.wait() if work else dist.all_reduce(torch.ones(4))
dist.barrier()
dist.destroy_process_group()
