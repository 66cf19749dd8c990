"""Works on a thread and never steps, until there is a file named stop."""

import os
import threading
import time

from profiler import Profiler


def crunch():
    while not os.path.exists("stop"):
        sum(number * number for number in range(20_000))
        time.sleep(0.001)


with Profiler({"profile_type": "dynamic", "static_param": {"save_path": "out", "analyse_flag": False}}) as prof:
    worker = threading.Thread(target=crunch)
    worker.start()
    worker.join()
