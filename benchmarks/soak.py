"""Seeded jobs under windows, forks, signals and storage faults.

Each runs once without the profiler, and once with a Profiler of its own or under `profiler run`.
"""

import asyncio
import atexit
import contextlib
import gc
import gzip
import json
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch

from benchmarks.forked_ranks import run_ranks
from benchmarks.program_habits import HABITS, outcome_of
from benchmarks.running.figures import Rate
from benchmarks.soak_jobs import SHAPES
from profiler import Profiler
from profiler.cli.main import main as run_command
from profiler.records.monitor_record import read_monitor_record

MINUTES = 8
AT_ONCE = 3
KINDS = {"own Profiler": 2, "run": 1, "run with no config": 1}
FIGURES = [
    Rate("harmed", "Jobs whose exit status or losses changed", at_most=0, is_promise=True),
    Rate("lost", "Jobs with a window or a step that is not accounted for", at_most=0),
]
# A job may wait for its traces for stop_timeout, which is 120 s.
HANG_SECONDS = 180
kept = []
"""The job's own Profiler, until the process ends."""


def fork_and_exit(end=sys.exit):
    if not (child := os.fork()):
        end(5)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5


def fork_and_terminate():
    if callable(signal.getsignal(signal.SIGTERM)):
        return  # The child would run the job's own handler.
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
    child.start(), child.terminate(), child.join()
    assert child.exitcode == -signal.SIGTERM


def replace_output_by_a_file():
    shutil.rmtree("out", ignore_errors=True)
    with contextlib.suppress(OSError):
        Path("out").touch()


def suspend():
    """Another process resumes it, as a scheduler would. With the monitor's hang_seconds, that is long enough."""
    script = "until grep -q '^State:.T' /proc/$PPID/status; do sleep 0.01; done; sleep 0.3; kill -CONT $PPID"
    with subprocess.Popen(["sh", "-c", script]):
        os.kill(os.getpid(), signal.SIGSTOP)


def use_asyncio_handler():
    async def listen():
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, print)

    if threading.current_thread() is threading.main_thread():
        asyncio.run(listen())


def kill_watcher():
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if re.search(rf"profiler\.watcher\.main .*-{os.getpid()}\.journal$", " ".join(process.cmdline())):
                process.kill()


HARMLESS = {
    "suspension": suspend,
    "an asyncio handler": use_asyncio_handler,
    "the watcher is killed": kill_watcher,
    "fork and exit": fork_and_exit,
    "fork and terminate": fork_and_terminate,
    "the job's own signal": lambda: os.kill(os.getpid(), signal.SIGUSR2),
    # Enough events for the export to leave the training thread.
    "many operators": lambda: [torch.ones(1) for _ in range(2500)],
}
STORAGE_FAULTS = {
    "save_path vanishes": lambda: shutil.rmtree("out", ignore_errors=True),
    "save_path becomes a file": replace_output_by_a_file,
    "staging vanishes": lambda: shutil.rmtree("staging", ignore_errors=True),
    "the disk fills": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, -1)),
}
ENDINGS = {
    "stop": lambda: None,
    "exit": lambda: sys.exit(7),
    "exit with status 0": sys.exit,
    "exception": lambda: 1 / 0,
    "SIGTERM": lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(30)),
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "handled SIGTERM": lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(30)),
}
STATES = {"stop": "finished", "exit with status 0": "finished", "SIGTERM": "killed", "SIGKILL": "killed"}


def suitable_habits(shape):
    """Those that also work for this shape without the profiler."""
    of_the_process = {"join_all_threads", "wait_for_all_children", "catch_own_alarm"}
    if shape in ("one rank", "compiled step", "own parameters"):
        return sorted(HABITS.keys() - ({"trace", "export", "compile_whole"} if shape == "own parameters" else set()))
    if shape in ("threads", "DataLoader workers"):
        return sorted(HABITS.keys() - of_the_process)
    return ["wait_for_all_children", "join_all_threads"]


@dataclass
class Schedule:
    shape: str
    steps: int
    config: dict
    events: dict
    ending: str
    is_off_main_thread: bool
    mode: str
    """`own Profiler`, `run`, or `run with no config`."""
    habits: dict
    """For some steps, the name of something that programs do with their model or their process."""

    @classmethod
    def drawn(cls, mode, seed):
        draw = random.Random(seed)
        shape, steps, length = draw.choice(list(SHAPES)), draw.randint(5, 10), draw.randint(1, 3)
        start = draw.randint(0, 4)
        window = {
            "save_path": "out",
            "start_step": start,
            "end_step": start + length,
            "every": draw.choice([None, length, length + 1, length + 3]),
            "warmup_steps": draw.randint(0, 1),
            "level": draw.choice(["level0", "level1", "level1", "level2"]),
            "analyse_flag": draw.random() < 0.15,
        }
        config = {
            "static_param": window,
            "staging_path": "staging",
            "ranks": draw.choice(["all", 0]),
            "monitor": {"enable": draw.random() < 0.4, "max_captures": 0, "hang_seconds": 0.25},
            **draw.choice(
                [{}] * 5 + [{"background_export": False}, {"max_window_mb": 1}, {"max_window_seconds": 0.01}]
            ),
        }
        names = [
            *draw.choices(list(HARMLESS), k=draw.randint(0, 5)),
            *draw.sample(list(STORAGE_FAULTS), draw.random() < 0.3),
        ]
        is_off_main_thread = shape == "threads" and draw.random() < 0.7
        ending = "stop" if is_off_main_thread else draw.choice(["stop", *ENDINGS])
        events = {draw.randrange(steps): name for name in names}
        if shape == "many operators in a step":
            mode = "run with no config"
        if mode == "run with no config":
            steps += 4
            window = {"save_path": "out", "start_step": 5, "end_step": 10, "every": None}
            config = {"static_param": window, "ranks": "all", "monitor": {"enable": True}}
        suitable = suitable_habits(shape)
        habits = {draw.randrange(steps): name for name in draw.sample(suitable, min(len(suitable), 4))}
        return cls(shape, steps, config, events, ending, is_off_main_thread, mode, habits)

    def due_windows(self):
        window = self.config["static_param"]
        starts = range(window["start_step"], self.steps, window["every"] or self.steps)
        return [range(start, start + window["end_step"] - window["start_step"]) for start in starts]


def job(schedule, is_on, rank):
    owner = os.getpid()

    @atexit.register
    def write_records():
        # Under `profiler run`, only the launcher has the profiler.
        for prof in (thing for thing in gc.get_objects() if issubclass(type(thing), Profiler)):
            if os.getpid() == owner:
                Path(f"captures{rank}").write_text(json.dumps([vars(capture) for capture in prof.captures]))

    if schedule.mode == "own Profiler" or not is_on:
        kept.append(Profiler({**schedule.config, "enable": is_on}))
        program(schedule, rank, kept[0], write_records)
        if schedule.ending == "stop":
            kept[0].stop()
        return
    sys.modules["soak_program"] = SimpleNamespace(run=partial(program, schedule, rank, None, write_records))
    Path(f"script{rank}.py").write_text("import soak_program\nsoak_program.run()")
    Path(f"config{rank}.json").write_text(json.dumps(schedule.config))
    options = ["-c", f"config{rank}.json"]
    if schedule.mode == "run with no config":
        options = ["--set=static_param.save_path=out", "--set=staging_path=staging"]
    run_command(["run", *options, f"script{rank}.py"])


def program(schedule, rank, prof, write_records):
    signal.signal(signal.SIGUSR2, lambda *_: None)
    if schedule.ending == "handled SIGTERM":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
    world_size, build = SHAPES[schedule.shape]
    losses = []

    def meet(name):
        Path(f"{name}{rank}").touch()
        while len(list(Path().glob(f"{name}?"))) < world_size:
            time.sleep(0.005)

    def loop():
        train = build()
        model, optimizer = getattr(train, "model", None), getattr(train, "optimizer", None)
        if prof:
            model is None or prof.attach(model, optimizer)
            prof.start()
        meet("started")  # A storage fault before start() would rightly raise there.
        for step in range(schedule.steps):
            if habit := schedule.habits.get(step):
                losses.append(outcome_of(habit, model, optimizer, torch.ones(4, 16)))
            losses.append(train())
            name = schedule.events.get(step)
            if name == "fork and exit" and (
                schedule.shape not in ("one rank", "threads") or schedule.is_off_main_thread
            ):
                # With or without the profiler, sys.exit in a child breaks beside gloo or a DataLoader, and on a thread.
                fork_and_exit(os._exit)
            elif name:
                (HARMLESS | STORAGE_FAULTS)[name]()
            if prof:
                prof.step()
        getattr(train, "finish", list)()

    if schedule.is_off_main_thread:
        (thread := threading.Thread(target=loop)).start()
        thread.join()
    else:
        loop()
    Path(f"losses{rank}").write_text(json.dumps([*losses, gc.isenabled()]))
    meet("finished")  # A rank that ends first would break its peer's last collective.
    if schedule.ending == "SIGKILL":
        write_records()
    ENDINGS[schedule.ending]()


def steps_in(trace):
    return sorted(map(int, re.findall(rb'"ProfilerStep#(\d+)"', gzip.decompress(Path(trace).read_bytes()))))


def unaccounted(schedule, folder, rank, states):
    """Yields each window of this rank that has no right record."""
    has_fault = bool(set(schedule.events.values()) & set(STORAGE_FAULTS))
    records = folder / f"captures{rank}"
    for window in schedule.due_windows():
        if schedule.ending == "SIGTERM":
            # The process is gone, and its records with it. The window is on disk, or the log says what became of it.
            is_kept = any(folder.glob(f"out/*_step{window.start:08d}/rank{rank:05d}.*"))
            states["kept through SIGTERM" if is_kept else "lost to a storage fault before SIGTERM"] += 1
            if not is_kept and not has_fault:
                yield f"no trace of {window}"
            continue
        if schedule.ending == "SIGKILL":
            # What was only in memory is lost, as the docs say. What had been exported must be there after `recover`.
            known = [record for record in json.loads(records.read_text()) if record["steps"][0] in window]
            is_kept = any(folder.glob(f"out/*_step{window.start:08d}/rank{rank:05d}.*"))
            states["kept through SIGKILL" if is_kept else "in memory at SIGKILL, or lost to a storage fault"] += 1
            if not is_kept and not has_fault and (len(known) != 1 or known[0]["paths"]):
                yield f"no trace of {window}, which has the records {known}"
            continue
        own = [record for record in json.loads(records.read_text()) if record["steps"][0] in window]
        if len(own) != 1 or not set(own[0]["steps"]) <= set(window):
            yield f"{window} has the records {own}"
            continue
        (record,) = own
        states[record["state"]] += 1
        if record["state"] == "published":
            is_right = record["steps"] == list(window) and (has_fault or steps_in(record["paths"][0]) == list(window))
        elif record["state"] == "partial":
            is_right = record["error"] and (has_fault or set(steps_in(record["paths"][0])) <= set(window))
        else:
            is_right = record["state"] == "failed" and record["error"] and has_fault
        if not is_right:
            yield f"{window} has the record {record}"


def unmonitored(schedule, folder, rank):
    """Yields what is wrong with this rank's monitor record. However the job ends, that has its steps and its end."""
    if schedule.config["monitor"]["enable"] and set(schedule.events.values()).isdisjoint(STORAGE_FAULTS):
        records = [read_monitor_record(str(path)) for path in folder.glob(f"out/monitor/*/rank{rank:05d}/*.json")]
        found = [(one.ending, sum(stretch.steps for stretch in one.stretches)) for one in records]
        if found != [(STATES.get(schedule.ending, "failed"), schedule.steps)]:
            yield f"the monitor's records have {found}"


def trial(mode, seed, root):
    schedule = Schedule.drawn(mode, seed)
    states = Counter()
    ranks = range(SHAPES[schedule.shape][0])
    outcomes = []
    for folder in (root / "off", root / "on"):
        statuses = run_ranks(folder, len(ranks), partial(job, schedule, folder.name == "on"), seconds=HANG_SECONDS)
        outcomes.append((statuses, [path.read_text() for path in sorted(folder.glob("losses?"))]))
    is_same = outcomes[0] == outcomes[1] and len(outcomes[0][1]) == len(ranks) and None not in outcomes[0][0]
    harm = [] if is_same else [f"off and on gave {outcomes}"]
    if schedule.ending == "SIGKILL" or (schedule.ending == "SIGTERM" and any(folder.glob("staging/*.journal"))):
        subprocess.run([sys.executable, "-m", "profiler", "recover", folder / "staging"], capture_output=True)
    capturing = [] if harm else ranks if schedule.config["ranks"] == "all" else [0]
    lost = [fault for rank in capturing for fault in unaccounted(schedule, folder, rank, states)]
    lost += [fault for rank in ranks for fault in unmonitored(schedule, folder, rank) if not harm]
    values = {"harmed": bool(harm), "lost": bool(lost), "windows": states.total()}
    if harm or lost:
        values["miss"] = f"{harm + lost} in {schedule}"
    return values
