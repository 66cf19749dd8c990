"""Waits in stop() on one core that busy processes share, as a user who cannot raise a priority again."""

import os
import subprocess
import sys

import psutil
from common import make, many_operators, show

from profiler.capture import publishing

set_priority, spawn, priorities = os.setpriority, publishing.WorkerProcess, []
core = {min(os.sched_getaffinity(0))}


def only_lower(which, pid, niceness):
    if niceness < os.getpriority(which, pid):
        raise PermissionError
    set_priority(which, pid, niceness)


def spawn_and_note(*arguments):
    worker = spawn(*arguments)
    os.sched_setaffinity(worker.pid, core)
    priorities.append(psutil.Process(worker.pid).nice() - psutil.Process().nice())
    return worker


os.setpriority, publishing.WorkerProcess = only_lower, spawn_and_note
with make(0, 1, analyse_flag=True, top={"background_export": False}) as prof:
    many_operators()
    busy = subprocess.Popen([sys.executable, "-c", "import os\np = os.getppid()\nwhile os.getppid() == p: pass"])
    os.sched_setaffinity(busy.pid, core)
    prof.step()
    prof._session.publisher._has_worker.wait()
busy.kill(), busy.wait()
assert "torch._inductor" not in sys.modules
assert priorities == [10, 0], priorities
show(prof)
