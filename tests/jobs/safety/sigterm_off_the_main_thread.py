"""Gets SIGTERM while another thread records. That thread keeps stepping, or is stuck; the job may have a handler."""

import os
import signal
import sys
import threading
import time

from common import loop, make

from profiler.capture import session

signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a job that a shell put in the background.
if sys.argv[1] == "handled":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(42))
if sys.argv[1] == "stuck":
    session.MAKE_WAY_SECONDS = 0.1
was_signalled = threading.Event()


def train():
    prof = make(2, 10**6).start()
    loop(prof, 4)
    os.kill(os.getpid(), signal.SIGTERM)
    was_signalled.set()
    while True:
        time.sleep(0.01)
        loop(prof, sys.argv[1] != "stuck")


threading.Thread(target=train, daemon=True).start()
# The main thread may come to its end while the signal is held back.
was_signalled.wait()
time.sleep(0.05 if sys.argv[1] == "stepping" else 300)
