"""Trains beside modules of its own that have the names of ours, in this process or in another that it starts."""

import importlib
import multiprocessing
import subprocess
import sys

NAMES = ("resource", "statistics", "yaml", "profiler", "profiler.config")


def show_modules():
    print([getattr(importlib.import_module(name), "MINE", False) for name in NAMES], flush=True)


def train():
    show_modules()
    import torch

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"} if sys.argv[1] == "itself" else {}
    for batch in torch.utils.data.DataLoader(torch.ones(6, 2), **workers):
        model(batch).sum().backward()
        optimizer.step()
    show_modules()


if __name__ == "__main__":
    if sys.argv[1] == "subprocess":
        subprocess.run([sys.executable, __file__, "child"], check=True)
    elif sys.argv[1] == "spawn":
        (process := multiprocessing.get_context("spawn").Process(target=train)).start()
        process.join()
    else:
        train()
