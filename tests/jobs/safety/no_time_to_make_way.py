"""Starts torch's own profiler on another thread, and gives ours no time to make way."""

import threading

import torch
from common import loop, make, show, work

import profiler.capture.session

profiler.capture.session.MAKE_WAY_SECONDS = 0


def theirs():
    with torch.profiler.profile():
        work()
    print("theirs ran")


with make(2, 5, every=10) as prof:
    thread = threading.Thread(target=theirs)
    loop(prof, 3), thread.start(), thread.join(), loop(prof, 14)
show(prof)
