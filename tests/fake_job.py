"""A job that exists only as a journal and a clock, beside a real watcher."""

import time
from pathlib import Path

from profiler import analyse
from profiler.common.stacks import Location, pack
from profiler.config.schema import DynamicParam, MonitorParam, StaticParam
from profiler.records.journal import STEP, STEP_BEGAN, STEP_BEGINS, JournalWriter
from profiler.records.journal_notes import (
    STOP_WAS_CALLED,
    AllStacks,
    CaptureState,
    Ended,
    JobDescription,
    News,
    Question,
    StackSample,
)
from profiler.watcher.arrivals import unix_offset_ns
from profiler.watcher.control import StatusFile
from profiler.watcher.job_process import Process
from profiler.watcher.main import LOOK_SECONDS, Watcher

THREAD = 1
MAIN = Location("/project/train.py", 30, "main")
TRAIN = Location("/project/train.py", 10, "train")


def describe_job(**changes):
    fields = {
        "run": "run",
        "rank": 0,
        "world_size": 1,
        "host": "host",
        "process": 1,
        "thread": THREAD,
        "first_step": 0,
        "began_ns": time.monotonic_ns(),
        "unix_offset_ns": unix_offset_ns(),
        "is_dynamic": True,
        "ranks": (-1,),
        "static_param": StaticParam(save_path="out"),
        "dynamic_param": DynamicParam("out/control"),
        "monitor": MonitorParam(enable=True),
        "monitor_folder": "out/monitor/run/rank00000",
    }
    return JobDescription(**fields | changes)


class FakeJob(Process):
    def __init__(self, job=None, **monitor):
        described = describe_job(monitor=MonitorParam(enable=True, **monitor), **job or {})
        self.journal = JournalWriter(Path(f"{described.run}-{described.rank}.journal"), described)
        self.now = described.began_ns
        self.stack_below = []
        self.messages, self.stack, self.stacks_from_outside = [], [MAIN, TRAIN], {}
        self.runs_python, self.suspended, self.died = True, False, None
        self._look_at = self.now
        self.start_watcher()

    def start_watcher(self):
        self.watcher = Watcher(self.journal, self, self._receive)

    def spend(self, seconds, frame=TRAIN, is_watched=True):
        """In that frame. It is sampled, and the watcher looks, as the time passes."""
        self.stack, end = [MAIN, frame, *self.stack_below], self.now + round(seconds * 1e9)
        while self.now < end:
            part = min(end - self.now, int(LOOK_SECONDS * 1e9))
            self.now += part
            if self.runs_python and not self.suspended and is_watched:
                self.journal.add_note(self._sample(part))
            if is_watched and self.now >= self._look_at:
                self._look_at = self.now + self.watcher.look(self.now) * 1e9

    def step(self):
        words = self.journal.words
        words[STEP_BEGAN], words[STEP] = self.now, words[STEP] + 1
        self.journal.write(STEP_BEGINS, 0, words[STEP], THREAD, self.now, 0)

    def train(self, steps, seconds=0.1):
        for _ in range(steps):
            self.spend(seconds), self.step()

    def report_status(self):
        words = self.journal.words
        StatusFile(self.journal.description()).report(CaptureState("idle", {}, None), words[STEP], None)

    def end(self):
        """Returns the run, as analysis has it."""
        self.stop()
        return analyse("out").runs[0]

    def stop(self):
        if not self.died:
            self.journal.add_note(Ended(STOP_WAS_CALLED, self.now))
        self.watcher.look(self.now)
        self.watcher.finish()

    def events(self):
        return [(one.kind, one.step) for one in self.messages if isinstance(one, News)]

    def death(self, now):
        return self.died and Ended(self.died, now, was_killed=True, ending="killed")

    def is_suspended(self):
        return self.suspended

    def stacks(self):
        return self.stacks_from_outside

    def _sample(self, weight):
        return StackSample(self.journal.words[STEP], self.now, weight, weight, pack(self.stack), False)

    def _receive(self, message):
        self.messages.append(message)
        if message == Question("stacks") and self.runs_python:
            self.journal.add_note(AllStacks(self._sample(0), "all stacks"))
        return True
