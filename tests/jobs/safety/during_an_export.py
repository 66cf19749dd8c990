"""Holds up its background exports, and meanwhile steps, forks, opens the next window and ends as its argument says."""

import os
import signal
import sys
import threading

import psutil
import torch
from common import loop, make, many_operators, show, wait_until_settled

from profiler.capture.private.libtorch import NativeResult

save, may_go_on, threads = NativeResult.save, threading.Event(), []


def held_save(result, path):
    threads.append(threading.current_thread().name)
    may_go_on.wait()
    may_go_on.clear()
    save(result, path)


def go_on_soon():
    (timer := threading.Timer(0.2, may_go_on.set)).daemon = True
    timer.start()


def heavy_window(prof):
    many_operators(), many_operators(), prof.step()


NativeResult.save = held_save
if sys.argv[1] != "go on":
    heavy_window(prof := make(0, 1).start())
    assert not prof.captures[0].paths
    go_on_soon()
    sys.exit(7) if sys.argv[1] == "exit" else signal.raise_signal(signal.SIGTERM)

with make(0, 1, top={"background_export": False}) as prof:
    heavy_window(prof)
    assert prof.captures[0].paths and not threads

with torch.profiler.profile():  # Its first use imports the compiler, and that memory is not ours.
    pass
before = psutil.Process().memory_info().rss
with make(0, 1, every=4, repeat=2) as prof:
    heavy_window(prof), loop(prof, 2)
    assert (prof.captures[0].state, prof.captures[0].paths) == ("exported", [])
    if (child := os.fork()) == 0:
        sys.exit(5)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
    go_on_soon(), loop(prof, 1)  # The next window waits for the export.
    heavy_window(prof), go_on_soon()
    with torch.profiler.profile():  # So does another profiler.
        assert prof.captures[1].paths
    wait_until_settled(prof)
    assert psutil.Process().memory_info().rss - before < 25e6
assert threads == ["profiler-export"] * 2
show(prof)
