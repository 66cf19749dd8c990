"""Gets SIGTERM while its main thread waits forever on a native lock."""

import ctypes
import os
import signal
import threading
import time

from common import make

from profiler.capture.private import sigterm

sigterm.TIMER_SECONDS = 0.2
prof = make(0, 5).start()
mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
libc.pthread_mutex_lock(mutex)


def terminate_once_stuck():
    while mutex.raw[0] != 2:  # Locked, with a waiter.
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGTERM)


threading.Thread(target=terminate_once_stuck).start()
libc.pthread_mutex_lock(mutex)
