"""The stand-in's events abort a forked child that destroys one, as CUDA's do. It forks before stop() and after."""

import gc
import json
import os
import sys
import time

import torch
from gpu import stand_in
from gpu.hardware import choose

from profiler import Profiler

gpu, job = choose("stand-in"), os.getpid()
stand_in.Event.__del__ = lambda _, getpid=os.getpid, end=os._exit: getpid() == job or end(134)
gpu.begin()
held = torch.ones(8, device=gpu.device)


def events():
    return sum(isinstance(thing, stand_in.Event) for thing in gc.get_objects())


def status_of_a_fork():
    global prof
    if not (child := os.fork()):
        prof = None
        gc.collect()
        sys.exit()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


gc.disable()
prof = Profiler({"profile_type": "dynamic", "static_param": {"save_path": "out"}, "monitor": {"enable": True}}).start()
while not events():
    gpu.busy(0.01), time.sleep(0.01), prof.step()
statuses = [status_of_a_fork()]
prof.stop()
print(json.dumps([*statuses, status_of_a_fork(), events()]))
