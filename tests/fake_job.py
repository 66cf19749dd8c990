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
    """Return the description of a monitored job with one rank, with those fields changed."""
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
    fields.update(changes)
    return JobDescription(**fields)


class FakeJob(Process):
    """Writes the journal as a job would, and is also the process that the watcher looks at."""

    def __init__(self, job=None, **monitor):
        """`job` has changes to the job's description, and the keywords are options of the monitor."""
        description = describe_job(monitor=MonitorParam(enable=True, **monitor), **(job or {}))
        self.journal = JournalWriter(Path(f"{description.run}-{description.rank}.journal"), description)
        self.now = description.began_ns
        self.messages = []
        """All that the watcher has sent."""
        self.stack = [MAIN, TRAIN]
        self.stack_below = []
        """The frames that the one given to `spend` calls."""
        self.stacks_from_outside = {}
        """What py-spy would read."""
        self.runs_python = True
        """False stands for native code that holds the GIL, so that the job gives no samples and no answers."""
        self.suspended = False
        self.died = None
        """The reason, once the job has been killed."""
        self._next_look_ns = self.now
        self.start_watcher()

    def start_watcher(self):
        self.watcher = Watcher(self.journal, self, self._receive)

    def spend(self, seconds, frame=TRAIN, is_watched=True):
        """Let time pass in that frame. Meanwhile the job is sampled, and the watcher looks at it."""
        self.stack = [MAIN, frame, *self.stack_below]
        end_ns = self.now + round(seconds * 1e9)
        while self.now < end_ns:
            elapsed_ns = min(end_ns - self.now, int(LOOK_SECONDS * 1e9))
            self.now += elapsed_ns
            if not is_watched:
                continue
            if self.runs_python and not self.suspended:
                self.journal.add_note(self._sample(elapsed_ns))
            if self.now >= self._next_look_ns:
                self._next_look_ns = self.now + self.watcher.look(self.now) * 1e9

    def step(self):
        slots = self.journal.slots
        slots[STEP_BEGAN] = self.now
        slots[STEP] += 1
        self.journal.write(STEP_BEGINS, 0, slots[STEP], THREAD, self.now, 0)

    def train(self, steps, seconds=0.1):
        for _ in range(steps):
            self.spend(seconds)
            self.step()

    def report_status(self, **options):
        """Write the rank's status, which a watcher only does on a thread of its own."""
        status_file = StatusFile(self.journal.description())
        status_file.report(CaptureState("idle", {}, None), self.journal.slots[STEP], None, **options)

    def end(self):
        """Stop the job, and return the run as analysis has it."""
        self.stop()
        return analyse("out").runs[0]

    def stop(self):
        if not self.died:
            self.journal.add_note(Ended(STOP_WAS_CALLED, self.now))
        self.watcher.look(self.now)
        self.watcher.finish()

    def events(self):
        """Return the kind and the step of each event that `on_event` would have had."""
        return [(message.kind, message.step) for message in self.messages if isinstance(message, News)]

    def death(self, now):
        if self.died:
            return Ended(self.died, now, was_killed=True, ending="killed")
        return None

    def is_suspended(self):
        return self.suspended

    def stacks(self):
        return self.stacks_from_outside

    def _sample(self, weight_ns):
        return StackSample(self.journal.slots[STEP], self.now, weight_ns, weight_ns, pack(self.stack), False)

    def _receive(self, message):
        self.messages.append(message)
        if message == Question("stacks") and self.runs_python:
            self.journal.add_note(AllStacks(self._sample(0), "all stacks"))
        return True
