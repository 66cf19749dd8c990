"""One thread's stack is read without a pause, while collections on the reading thread let the other go on."""

import gc
import sys
import threading
import time

from profiler.capture.private.threads import stack_of_thread

sys.setswitchinterval(1e-5)
gc.set_threshold(5)
gc.callbacks.append(lambda *_: time.sleep(0))
is_over = False


def wide(depth, a=0, b=0, c=0, d=0, e=0, f=0, g=0):
    return wide(depth - 1) if depth else time.sleep(0)


def narrow(depth):
    return narrow(depth - 1) if depth else time.sleep(0)


def work():
    while not is_over:
        wide(150), narrow(40)


(thread := threading.Thread(target=work)).start()
names = {frame.function for _ in range(1500) for frame in stack_of_thread(thread.ident)}
is_over = True
thread.join()
assert {"wide", "narrow"} <= names and gc.isenabled()
