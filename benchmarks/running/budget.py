"""Runs trials until the time is up, and writes each down as it ends."""

import contextlib
import datetime
import json
import math
import os
import random
import selectors
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

import psutil

from benchmarks.running.trials import ROOT, Trial, append_trial

MAX_ERRORS_IN_A_ROW = 3
MAX_MISS_CHARACTERS = 600
LONG_TRIAL_SECONDS = 20


class Lane:
    """A process of its own, so that it can be ended at any moment, and its heap does not weigh on the next."""

    def __init__(self, module, scratch):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "TMPDIR": str(scratch),
            "GLOO_SOCKET_IFNAME": "lo",
            "KINETO_LOG_LEVEL": "6",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
        }
        self.process = psutil.Popen(
            [sys.executable, "-m", "benchmarks.running.lane", module],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._scratch = scratch

    def begin(self, kind, seed):
        self.kind = kind
        self.seed = seed
        self.folder = Path(tempfile.mkdtemp(dir=self._scratch))
        self.began = time.monotonic()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps([kind, seed, str(self.folder)]) + "\n")
            self.process.stdin.flush()

    def answer(self):
        line = self.process.stdout.readline()
        if line:
            return json.loads(line)
        return {"broke": True, "miss": f"The benchmark's process ended with the status {self.process.wait()}."}

    def end(self):
        """With all that it has started. The profiler's helpers are not its children, but they have its TMPDIR."""
        members = []
        with contextlib.suppress(psutil.NoSuchProcess):
            members = [self.process, *self.process.children(recursive=True)]
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("TMPDIR") == str(self._scratch):
                members.append(process)
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        with contextlib.suppress(BrokenPipeError):
            self.process.communicate()


class Run:
    """`earlier` has the trials of the same code, and `published` those of the docs. They tell how long one takes."""

    def __init__(self, benchmark, path, commit, machine, earlier, published):
        self.trials = []
        self._benchmark = benchmark
        self._path = path
        self._commit = commit
        self._machine = machine
        self._known = [*earlier, *published]
        self._counts = Counter(trial.kind for trial in earlier)

    def run(self, seconds, kinds, seeds):
        """It also ends with the seeds."""
        deadline = time.monotonic() + seconds
        with (
            tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as scratch,
            selectors.DefaultSelector() as busy,
            contextlib.ExitStack() as lanes,
        ):

            def give_work(lane=None):
                kind = self._next_kind(kinds)
                if self._keeps_breaking() or not self._fits(kind, deadline) or (seed := next(seeds, None)) is None:
                    return
                if lane is None or lane.process.poll() is not None:
                    lane = Lane(self._benchmark.__name__, Path(scratch))
                    lanes.callback(lane.end)
                self._counts[kind] += 1
                lane.begin(kind, seed)
                busy.register(lane.process.stdout, selectors.EVENT_READ, lane)

            for _ in range(getattr(self._benchmark, "AT_ONCE", 1)):
                give_work()
            while busy.get_map() and (ready := busy.select(max(deadline - time.monotonic(), 0))):
                for key, _ in ready:
                    busy.unregister(key.fileobj)
                    self._keep(key.data)
                    give_work(key.data)
            for key in busy.get_map().values():
                print(f"The time was up during {key.data.kind}, with the seed {key.data.seed}. It does not count.")

    def _next_kind(self, kinds):
        """The one that has had the least of its share, so that a second run goes on where the first has ended."""
        shares = self._benchmark.KINDS
        return min(kinds, key=lambda kind: (self._counts[kind] / shares[kind], self._tie_break(kind)))

    def _tie_break(self, kind):
        # Short runs on different commits should not all try the same few kinds.
        return random.Random(f"{self._commit} {kind}").random()

    def _fits(self, kind, deadline):
        """A trial that the deadline cuts off is wasted. The first one is always tried."""
        lengths = [trial.seconds for trial in [*self._known, *self.trials] if trial.kind == kind]
        usual = median(lengths) if lengths and self.trials else 0
        return time.monotonic() + usual < deadline

    def _keeps_breaking(self):
        last = self.trials[-MAX_ERRORS_IN_A_ROW:]
        return len(last) == MAX_ERRORS_IN_A_ROW and all(trial.values["broke"] for trial in last)

    def _keep(self, lane):
        values = lane.answer()
        seconds = time.monotonic() - lane.began
        # JSON has no way to write a number that is not finite.
        finite = {key: value for key, value in values.items() if isinstance(value, str) or math.isfinite(value)}
        values = {key: _for_publishing(value, lane.folder) for key, value in finite.items()}
        miss = values.pop("miss", "")
        date = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        short_miss = miss[:MAX_MISS_CHARACTERS]
        trial = Trial(self._commit, self._machine, date, lane.kind, lane.seed, round(seconds, 1), values, short_miss)
        append_trial(self._path, trial)
        self.trials.append(trial)
        if miss:
            kept = self._path.with_name(f"{self._path.stem}-{lane.seed}")
            shutil.rmtree(kept, ignore_errors=True)
            shutil.move(lane.folder, kept)
            print(f"{lane.kind}, with the seed {lane.seed}: {miss}\n  Its files are in {kept}", flush=True)
        else:
            shutil.rmtree(lane.folder, ignore_errors=True)
            if seconds > LONG_TRIAL_SECONDS:
                print(f"{lane.kind} has ended after {seconds:.0f} s.", flush=True)


def _for_publishing(value, trial_folder):
    """A number gets four digits, and a text loses the paths of this machine."""
    if isinstance(value, float):
        return float(f"{value:.4g}")
    if isinstance(value, str):
        for folder in (trial_folder, trial_folder.parent, sys.prefix, sys.base_prefix, ROOT, Path.home()):
            value = value.replace(f"{folder}/", "")
    return value
