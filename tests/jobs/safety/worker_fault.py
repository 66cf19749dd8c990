"""Kills or pauses its workers as they start, in the way that its argument names."""

import os
import signal
import sys

from common import loop, make, show
from helpers import helpers_of

from profiler.capture import publishing

FAULTS = {
    "killed-once": ([signal.SIGKILL], {}),
    "always-killed": ([signal.SIGKILL] * 9, {}),
    "paused": ([signal.SIGSTOP], {"stop_timeout": 0.5}),
}
faults, top = FAULTS[sys.argv[1]]
spawn = publishing.WorkerProcess


def spawn_and_signal(*arguments):
    worker = spawn(*arguments)
    if faults:
        os.kill(worker.pid, faults.pop())
    return worker


publishing.WorkerProcess = spawn_and_signal
with make(top=top) as prof:
    loop(prof, 6)
show(prof)
assert not helpers_of(os.getpid())
