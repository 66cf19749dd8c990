"""Trains on slow data under the monitor alone, and hangs in step 30."""

import copy
import gc
import glob
import os
import pickle
import time

import torch
from common import make, model


def batches():
    for step in range(40):
        time.sleep(0.5 if step == 0 else 0.02)
        yield torch.ones(4, 8)


def stuck_on_storage():
    while not glob.glob("out/monitor/*/*/hang-step30.txt"):
        time.sleep(0.01)


optimizer = torch.optim.SGD(model.parameters(), 0.1)
monitor = {"enable": True, "hang_seconds": 1, "samples_per_step": 4, "max_captures": 0}
os.environ.update(RANK="1", WORLD_SIZE="2")
with make(500, 501, top={"ranks": [0], "monitor": monitor}) as prof:
    prof.attach(model, optimizer)
    pickle.loads(pickle.dumps(copy.deepcopy(model)))(torch.ones(8))
    for step, batch in enumerate(prof.timed(batches())):
        with prof.span("训练"):
            model(batch).sum().backward(), optimizer.step()
        gc.collect(0), step == 30 and stuck_on_storage()
        prof.step()
assert not model._forward_hooks
