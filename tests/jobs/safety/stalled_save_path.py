"""Its save_path stops answering after start(), for every thread of the job and its watcher."""

import os
import sys
import threading

from common import loop, make, show
from helpers import helpers_of

is_stalled = threading.Event()


def stall(_event, arguments):
    if is_stalled.is_set() and any(isinstance(one, str | os.PathLike) and "/out" in str(one) for one in arguments[:2]):
        assert threading.current_thread() is not threading.main_thread(), arguments
        threading.Event().wait()


sys.addaudithook(stall)
with make(top={"monitor": {"enable": True, "flush_seconds": 0.01}, "stop_timeout": 5}) as prof:
    helpers_of(os.getpid(), "watcher")[0].suspend()
    is_stalled.set()
    loop(prof, 8)
show(prof)
