"""A script that never steps, with helpers of each kind that it ends in each way. Its argument adds a fault."""

import functools
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor

import torch


def steps():
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(12):
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@decorated
def trial(_number):
    steps()


def score(_number):
    steps()


def rollout(has_stepped):
    steps()
    has_stepped.set()
    signal.pause()


class Actor(multiprocessing.Process):
    def run(self):
        steps()
        if sys.argv[1] == "crash":
            raise KeyError


def start_rollout():
    has_stepped = multiprocessing.Event()
    process = multiprocessing.Process(target=rollout, args=(has_stepped,), daemon=True)
    process.start()
    has_stepped.wait()
    return process


if __name__ == "__main__":
    actor = Actor()
    actor.start()
    actor.join()
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if sys.argv[1] == "none":
        with multiprocessing.Pool(1) as pool:
            pool.map(trial, range(2))
        with ProcessPoolExecutor(1) as executor:
            list(executor.map(score, range(2)))
        start_rollout().kill()
        start_rollout()
