"""Forks, and starts a loader worker, inside a window."""

import os
import sys

import psutil
import torch
from common import loop, make, show


class Busy(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        before = psutil.Process().memory_info().rss
        for _ in range(200_000):
            torch.ones(3)
        return psutil.Process().memory_info().rss - before


def fork_and_exit():
    if (child := os.fork()) == 0:
        loop(prof, 9), prof.stop()
        sys.exit(5)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5


with make(level="level2") as prof:
    loop(prof, 3), fork_and_exit()
    (growth,) = torch.utils.data.DataLoader(Busy(), num_workers=1, multiprocessing_context="fork")
    loop(prof, 3)
fork_and_exit()
assert growth < 12e6, growth
show(prof)
