"""Opens endless windows, each of which one budget must end while the job goes on."""

import datetime
import resource
import time
from types import SimpleNamespace

import psutil
import torch
import torch.distributed as dist
from common import make, many_operators, show

captures = []


def until_it_ends(one_step, calls_step=True, **top):
    with make(1, 10**6, top=top) as prof:
        prof.step()
        for _ in range(2000):
            one_step()
            if calls_step:
                prof.step()
            if prof.captures[0].state != "recording":
                break
        assert not torch.autograd._profiler_enabled()
    captures.extend(prof.captures)


until_it_ends(many_operators, max_window_mb=150)
kept = []
until_it_ends(lambda: kept.append(torch.ones(5_000_000)), max_window_mb=300)
assert len(kept) < 15
kept.clear()
until_it_ends(lambda: (torch.ones(1), time.sleep(0.01)), max_window_seconds=0.3)
until_it_ends(many_operators, calls_step=False, max_window_mb=150)

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.new_group(timeout=datetime.timedelta(seconds=1.5))
until_it_ends(many_operators)
dist.destroy_process_group()

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (400 << 20), -1))
until_it_ends(many_operators)
show(SimpleNamespace(captures=captures))
