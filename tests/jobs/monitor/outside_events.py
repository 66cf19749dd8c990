"""Monitored jobs to which something happens from outside. Each is a fork, monitored into a folder of its name."""

import ctypes
import glob
import json
import os
import signal
import time
from pathlib import Path

from helpers import helpers_of

from profiler import Profiler
from profiler.records.control import find_jobs
from profiler.records.journal import HAS_RECORD, WATCHER_IS_UP


def watcher_of(prof):
    """Once it is up, and has written a record."""
    while not (prof._clock.slots[WATCHER_IS_UP] and prof._clock.slots[HAS_RECORD]):
        time.sleep(0.01)
    (watcher,) = helpers_of(os.getpid(), "watcher")
    return watcher


def steps(prof, count):
    for _ in range(count):
        time.sleep(0.002), prof.step()


def killed(prof):
    watcher_of(prof), steps(prof, 40), os.kill(os.getpid(), signal.SIGKILL)


def killed_at_once(prof):
    steps(prof, 40), os.kill(os.getpid(), signal.SIGKILL)


def both_killed(prof):
    watcher = watcher_of(prof)
    watcher.suspend(), steps(prof, 40), watcher.kill(), os.kill(os.getpid(), signal.SIGKILL)


def watcher_killed(prof):
    for _ in range(2):
        steps(prof, 20), (watcher := watcher_of(prof)).kill()
        while watcher.is_running() or not helpers_of(os.getpid(), "watcher"):
            time.sleep(0.01)
    watcher_of(prof), prof.stop()
    assert not helpers_of(os.getpid())


def suspended(prof):
    watcher_of(prof), steps(prof, 20), os.kill(os.getpid(), signal.SIGSTOP), steps(prof, 20), prof.stop()


def holds_the_gil(prof):
    watcher_of(prof), steps(prof, 40)
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def causes():
    return [seen.status.cause for job in find_jobs(Path("suspended")) for seen in job.read_statuses().values()]


def has_reached_hang_seconds():
    records = [json.loads(path.read_text()) for path in Path("suspended").rglob("*.monitor.json")]
    return any(hang["step"] for record in records for hang in record["hangs"])


statuses = {}
for scenario in (killed, killed_at_once, both_killed, watcher_killed, suspended, holds_the_gil):
    name = scenario.__name__
    if not (pid := os.fork()):
        monitor = {"enable": True, "hang_seconds": 1 if scenario in (suspended, holds_the_gil) else 300}
        config = {"strict": True, "profile_type": "dynamic", "monitor": monitor | {"ignore_steps": 1}}
        scenario(Profiler({**config, "staging_path": f"{name}-staging", "static_param": {"save_path": name}}).start())
        os._exit(0)
    if scenario is suspended:
        wait_until(lambda: causes() == ["the job is suspended"] and has_reached_hang_seconds())
        os.kill(pid, signal.SIGCONT)
    if scenario is holds_the_gil:
        wait_until(lambda: glob.glob("holds_the_gil/monitor/*/*/hang-step40.txt")), os.kill(pid, signal.SIGTERM)
    # It stays a zombie until its watcher is done, so that every kernel can tell how it ended.
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    wait_until(lambda name=name: name == "both_killed" or not glob.glob(f"{name}-staging/*.journal"))
    statuses[name] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
print(json.dumps(statuses))
