"""Launching a workload of the `field` benchmark: to measure it whole, or in turns with an edited copy."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.field_workloads import WORKLOADS

JOBS = Path(__file__).with_name("field_jobs")
MAX_SECONDS = 150
_LOOK_SECONDS = 0.1
_TURN_SECONDS = 0.05
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "offline"}


class Launch:
    """A workload in a new folder. Its processes are known by a variable, since our helpers are not its children."""

    def __init__(self, name, seed, folder, source=None):
        shutil.copytree(JOBS, folder, ignore=shutil.ignore_patterns("__pycache__"))
        self.folder = folder
        self.script = folder / f"{name}.py"
        if source:
            self.script.write_text(source)
        self.seconds = 0.0
        self.peak_bytes = 0
        self._seed = seed
        self._ranks = WORKLOADS[name].ranks
        self._members = {}

    def start(self, before=(), under=(), **variables):
        """`before` stands in front of Python, and `under` in front of the script."""
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*torchrun, f"--nproc-per-node={self._ranks}"] if self._ranks > 1 else []
        command = [*before, sys.executable, *launcher, *under, self.script.name, str(self._seed)]
        # With a cache of its own, the job is profiled as a new user's is, who has never run `profiler doctor`.
        own = {"FIELD_FOLDER": str(self.folder), "XDG_CACHE_HOME": str(self.folder / ".cache")}
        with open(self.folder / "log.txt", "w") as log:
            environment = os.environ | _OFFLINE | own | variables
            self.process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)

    def run(self, before=(), under=()):
        began = time.monotonic()
        self.start(before, under)
        while self.process.poll() is None and time.monotonic() < began + MAX_SECONDS:
            self.peak_bytes = max(self.peak_bytes, sum(self._each_process(_resident_bytes)))
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_LOOK_SECONDS)
        self.seconds = time.monotonic() - began
        self.end()
        return self

    def send(self, number):
        self._each_process(lambda process: process.send_signal(number))

    def end(self):
        if self.process.poll() is None:
            self.send(signal.SIGKILL)
            self.process.wait()

    @property
    def outcome(self):
        """What the script reported, if it came to its end."""
        path = self.folder / "outcome.json"
        return json.loads(path.read_text()) if path.exists() else None

    @property
    def last_words(self):
        if self.process.returncode == -signal.SIGKILL:
            return f"It had not ended after {MAX_SECONDS} s."
        lines = (self.folder / "log.txt").read_text(errors="replace").splitlines()
        return next((line for line in reversed(lines) if "Error" in line), "".join(lines[-1:]))[:200]

    def _each_process(self, action):
        results = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                if pid not in self._members:
                    process = psutil.Process(pid)
                    # Between fork and exec, a process still has its parent's variables, so it is asked again.
                    if process.environ().get("FIELD_FOLDER") == str(self.folder):
                        self._members[pid] = process
                    elif time.time() - process.create_time() > 2:
                        self._members[pid] = None
                if self._members.get(pid):
                    results.append(action(self._members[pid]))
        return results


def _resident_bytes(process):
    return process.memory_info().rss


class Racer:
    """A launch that only runs in its turns. It counts the time of each half of its loop."""

    def __init__(self, launch):
        self.launch = launch
        self.halves = [0.0, 0.0]
        self._progress_file = launch.folder / "progress"
        self._progress_file.touch()
        launch.start(FIELD_PROGRESS=str(self._progress_file))

    @property
    def progress(self):
        """Below 0 until the loop has begun."""
        return float(self._progress_file.read_text() or -1)

    @property
    def is_running(self):
        return self.launch.process.poll() is None and self.progress < 1 and sum(self.halves) < MAX_SECONDS

    def take_turn(self):
        half = int(self.progress >= 0.5)
        self.launch.send(signal.SIGCONT)
        began = time.monotonic()
        time.sleep(_TURN_SECONDS)
        self.launch.send(signal.SIGSTOP)
        self.halves[half] += time.monotonic() - began


def race(*launches):
    """The one that is behind runs, so that the machine's drift hits the same work in both. Returns their `halves`.

    `profiler compare` would do this better, but its five launches of each do not fit into the budget.
    """
    racers = list(map(Racer, launches))
    deadline = time.monotonic() + MAX_SECONDS
    while starting := [racer for racer in racers if racer.is_running and racer.progress < 0]:
        if time.monotonic() > deadline:
            for racer in starting:
                racer.launch.end()
        for racer in racers:
            if racer.progress >= 0:
                racer.launch.send(signal.SIGSTOP)
        time.sleep(_TURN_SECONDS / 5)
    for racer in racers:
        racer.launch.send(signal.SIGSTOP)
    while running := [racer for racer in racers if racer.is_running]:
        min(running, key=lambda racer: racer.progress).take_turn()
    for racer in racers:
        if racer.progress == 1:
            racer.launch.send(signal.SIGCONT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                racer.launch.process.wait(MAX_SECONDS)
        racer.launch.end()
    return [racer.halves for racer in racers]
