"""Raises the trigger signal in a forked child and on an idle rank."""

import os
import signal

from common import make

top = {"profile_type": "dynamic", "dynamic_param": {"signal": "SIGUSR1"}}
with make(top=top):
    if (child := os.fork()) == 0:
        signal.raise_signal(signal.SIGUSR1), os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
os.environ.update(RANK="1", WORLD_SIZE="2")
with make(top={**top, "ranks": 0}):
    signal.raise_signal(signal.SIGUSR1)
assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
