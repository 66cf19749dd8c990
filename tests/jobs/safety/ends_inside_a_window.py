"""Ends inside a window, in the way that its argument names."""

import os
import signal
import sys
import time

from common import loop, make, work


def raise_exception():
    raise KeyError("mine")


def press_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(signal.SIGINT)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


ENDINGS = {
    "stop": lambda: prof.stop(),
    "exit": lambda: sys.exit(7),
    "exception": raise_exception,
    "ctrl-c": press_ctrl_c,
    "sigterm": terminate,
}

prof = make(2, 9).start()
loop(prof, 4)
work()
ENDINGS[sys.argv[1]]()
