"""Holds up its worker so that exports pile up."""

import threading
import time

from common import loop, make, show

from profiler.capture import publishing

spawn, go = publishing.WorkerProcess, threading.Event()
publishing.WorkerProcess = lambda *arguments: (go.wait(), spawn(*arguments))[1]
with make(1, 2, every=4, repeat=4, top={"max_backlog_mb": 0.001}) as prof:
    loop(prof, 11), go.set()
    while prof._session.publisher.is_busy:
        time.sleep(0.01)
    loop(prof, 4)
show(prof)
