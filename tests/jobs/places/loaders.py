"""Four reasons to wait for a DataLoader's workers. Each is captured into a folder of its name."""

import contextlib
import os
import signal
import time

import torch
from torch.utils.data import DataLoader, Dataset

from profiler import Profiler


def decode(seconds):
    time.sleep(seconds)  # marks: decode


class Samples(Dataset):
    def __init__(self, delays):
        self.delays = delays

    def __len__(self):
        return len(self.delays)

    def __getitem__(self, index):
        if self.delays[index] < 0:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        decode(self.delays[index])
        return torch.ones(8)


def open_files(_):
    time.sleep(0.3)


def capture(folder, loader, epochs=1, start=4, work=0.005):
    window = {"save_path": folder, "start_step": start, "end_step": start + 8, "analyse_flag": False}
    with Profiler({"strict": True, "static_param": window}) as prof:
        for _ in range(epochs):
            for batch in loader:
                batch.sum()
                time.sleep(work)
                prof.step()


if __name__ == "__main__":
    capture("few_workers", DataLoader(Samples([0.08] * 24), num_workers=2))
    capture("spawned", DataLoader(Samples([0.08] * 24), num_workers=1, multiprocessing_context="spawn"), work=0.03)
    capture("slow_sample", DataLoader(Samples([0] * 8 + [0.6] + [0] * 20), num_workers=2))
    capture("one_long_wait", DataLoader(Samples([0] * 8 + [0.6] + [0] * 6), num_workers=1))
    capture("one_short_wait", DataLoader(Samples([0] * 8 + [0.26] + [0] * 6), num_workers=1), work=0.1)
    capture("epoch_start", DataLoader(Samples([0] * 6), num_workers=2, worker_init_fn=open_files), epochs=3)
    capture("not_followed", iter(DataLoader(Samples([0.08] * 24), num_workers=2)))
    with contextlib.suppress(RuntimeError):
        capture("dies", DataLoader(Samples([0.02] * 10 + [-1] * 4), num_workers=1))
