"""Wrote the folders named after a release, under that release: python write_runs.py finished|failed|killed

Each run stalls in `save` and in `collect`. The one that finishes has a capture, and pickles what our functions return.
"""

import gc
import os
import pickle
import signal
import sys
import time

import torch

import profiler
from profiler import bench

ending = sys.argv[1]
config = {
    "monitor": {"enable": True},
    "static_param": {"save_path": ending, "start_step": 2, "end_step": 4, "level": "level2", "with_stack": False},
}
if ending != "finished":
    config["profile_type"] = "dynamic"
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def save():
    time.sleep(0.6)


def collect():
    for _ in range(8):
        gc.collect()


time.sleep(4)
with profiler.Profiler(config) as prof:
    prof.attach(model, optimizer)
    for step in range(150):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        time.sleep(0.02)
        if step in (50, 90, 130):
            save()
        if step in (70, 110):
            collect()
        prof.step()
    if ending == "failed":
        raise ValueError("The loss is not finite.")
    if ending == "killed":
        time.sleep(11)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(30)

objects = {
    "captures": prof.captures,
    "summary": profiler.analyse(ending),
    "measurement": bench.measure(lambda: None),
    "comparison": bench.compare({"one": lambda: 1, "other": lambda: 1}),
    "latency": bench.latency_stats([1.0, 2.0]),
    "errors": [profiler.ProfilerError("text"), profiler.ConfigError("text")],
}
with profiler.profile_model_time(model) as model_time:
    model(torch.ones(2))
objects["model_time"] = model_time
if hasattr(profiler, "record"):
    with profiler.record() as recording:
        model(torch.ones(2))
    objects["recording"] = recording

pickled = {}
for name, value in objects.items():
    try:
        pickled[name] = pickle.dumps(value)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        print(f"{name} cannot be pickled: {error}")
with open("objects.pickle", "wb") as file:
    pickle.dump(pickled, file)
