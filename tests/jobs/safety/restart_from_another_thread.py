"""Restarts the profiler from another thread while a capture is open."""

import threading

import torch
from common import loop, make, show


def restart():
    thread = threading.Thread(target=lambda: (prof.stop(), prof.start()))
    thread.start(), thread.join()


prof = make().start()
loop(prof, 3), restart(), loop(prof, 1)  # the next step ends it, and the new window works
assert not torch.autograd._profiler_enabled()
loop(prof, 5), prof.stop(), prof.start()
loop(prof, 3), restart(), restart(), prof.stop()  # so does stop(), however many restarts later
assert not torch.autograd._profiler_enabled()
show(prof)
