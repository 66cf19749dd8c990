"""A learner waits for a helper that has started before torch was imported: a spawned process, or another program."""

import multiprocessing
import subprocess
import sys
import time


def env_step():
    time.sleep(0.05)


def rollout(pipe):
    while pipe.recv():
        env_step()
        pipe.send(1)


def learn(wait_for_rollout):
    import torch

    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(30):
        wait_for_rollout()
        model(torch.ones(4)).sum().backward()
        optimizer.step()


def with_process():
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=rollout, args=(theirs,)).start()
    learn(lambda: (ours.send(True), ours.recv()))
    ours.send(False)


def with_program():
    command = [sys.executable, __file__, "serve"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as server:
        learn(lambda: (server.stdin.write(b"\n"), server.stdout.readline()))


def serve():
    import numpy as np

    for _ in sys.stdin:
        env_step()
        print(np.zeros(1), flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
