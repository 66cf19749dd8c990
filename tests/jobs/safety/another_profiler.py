"""Runs torch's own profiler inside and around our windows."""

import threading
import time
from pathlib import Path

import torch
from common import loop, make, show, work


def theirs():
    with torch.profiler.profile() as other:
        work()
    other.export_chrome_trace("theirs.json")
    assert "aten::linear" in Path("theirs.json").read_text()


def on_thread():
    thread = threading.Thread(target=theirs)
    thread.start()
    while not prof._session.driver._recording.reason_to_end:
        time.sleep(0.01)
    loop(prof, 1), thread.join()


with make(2, 5, every=10, repeat=6) as prof:
    loop(prof, 3), theirs(), loop(prof, 7)  # inside our window
    loop(prof, 1), theirs(), loop(prof, 9)  # inside our warm-up
    with torch.profiler.profile() as other:  # around our window
        loop(prof, 10)
    other.export_chrome_trace("around.json")
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1)) as other:
        loop(prof, 10), other.step(), work()  # warming up around our window
    other.export_chrome_trace("warming.json")
    loop(prof, 3), on_thread(), loop(prof, 6)  # on another thread, inside our window
    loop(prof, 10)
show(prof)
