"""Pauses its worker with two captures to publish, then waits to be killed."""

import os
import signal
import threading
import time

from common import loop, make

from profiler.capture import publishing

spawn, spawned = publishing.WorkerProcess, threading.Event()


def spawn_paused(*arguments):
    worker = spawn(*arguments)
    os.kill(worker.pid, signal.SIGSTOP), spawned.set()
    return worker


publishing.WorkerProcess = spawn_paused
prof = make(1, 2, every=3).start()
loop(prof, 3), spawned.wait(), loop(prof, 3)
print("ready", flush=True), time.sleep(999)
