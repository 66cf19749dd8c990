"""Bring a rank's record up to date with what its journal says.

This touches no file, so the job itself can use it too, to work out `metrics()`.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from profiler.common.stacks import Stack
from profiler.records.journal import Entries, JournalReader
from profiler.records.journal_notes import (
    CaptureState,
    Compiled,
    DeviceMemory,
    EarlierLines,
    IgnoredStep,
    JobDescription,
    LineSamples,
    Message,
    Namesakes,
    Note,
    PlannedWindow,
    StackSample,
    StepsFound,
)
from profiler.records.monitor_record import Call, Incident, MonitorRecord
from profiler.watcher.activities import StackActivity, activity_of
from profiler.watcher.arrivals import DeviceWork
from profiler.watcher.job_process import Process
from profiler.watcher.lines import RunLines
from profiler.watcher.progress import Progress, Suspensions
from profiler.watcher.requests import RequestWatch
from profiler.watcher.samples import SampleLog
from profiler.watcher.slow_steps import MIN_HISTORY, IgnoredSteps, NormalPace, SlowSteps
from profiler.watcher.steps import StepLog, StepParser, StepTable
from profiler.watcher.tally import Tally
from profiler.watcher.wall_clock import WallClock

# These timers also have the steps that do not count. Each is given with its activity on the wall clock.
_INTERLUDE_TIMERS = {"checkpoint": "checkpoint", "validation": "evaluation", "first_batch": "first_batch"}
# A shorter interlude gets no timer, and leaves its step a usual one.
_MIN_INTERLUDE_NS = 20_000_000
# These bound the record's size.
_MAX_CAPTURES = 100
_MAX_INCIDENTS = 3
_RECENT_STEPS = 12
# More entries than this are parsed without waiting, which bounds the memory that they take.
_MAX_UNPARSED_ENTRIES = 8192


class Accounts:
    """Passes one rank's entries and notes to the parts that judge them. `take` is cheap, and `count` does the work."""

    def __init__(
        self,
        job: JobDescription,
        reader: JournalReader,
        process: Process,
        suspensions: Suspensions,
        send: Callable[[Message], object],
        earlier: MonitorRecord | None = None,
    ) -> None:
        """`earlier` is the record that a watcher before this one has written."""
        self._job = job
        self._process = process
        self._suspensions = suspensions
        self.record = earlier or MonitorRecord(
            run=job.run,
            rank=job.rank,
            host=job.host,
            samples_per_step=job.monitor.samples_per_step,
            world_size=job.world_size,
            began_at=job.unix_seconds(job.began_ns),
        )
        self.parser = StepParser(job, reader.name)
        self.log = StepLog(job)
        self.tally = Tally(self.record)
        self.pace = NormalPace(job.monitor)
        self.sample_log = SampleLog(self._activity_of)
        self.progress = Progress(job.began_ns, process)
        self.device_work = DeviceWork(self.parser.phases.edges, self.log)
        self.slow_steps = SlowSteps(job, self.tally, self.pace, self.sample_log, self._own_extra_ns, send)
        self.host_bytes: int | None = None
        self.device_bytes: int | None = None
        self.has_news = False
        """The record has something that should be written out soon."""
        self.wants_capture = False
        """The steps have slowed, so a capture should be asked for."""
        self._ignored = IgnoredSteps(job.first_step + job.monitor.ignore_steps, job.schedule)
        self._wall_clock = WallClock(
            job, self.parser, self._ignored.is_captured, self.progress.hangs, self.record.spent, self.record.cycle
        )
        self.requests = RequestWatch(job, self.tally, self.parser, reader.name, self._is_counted, send)
        self._uncounted_samples: list[StackSample] = []
        self._is_publishing = False
        self._lines = RunLines(self.record.stack_times, int(self.record.written_at * 1e9) - job.unix_offset_ns)
        self._uncounted_lines: list[LineSamples] = []
        self._first_step_end_ns: int | None = None

    @property
    def may_have_news(self) -> bool:
        """Whether the steps that have not been counted should be counted now, since they may be slow."""
        normal_ns = self.pace.normal_ns
        slow_ns = self.pace.slow_ns
        if normal_ns is None or slow_ns is None or self.parser.unparsed_entries > _MAX_UNPARSED_ENTRIES:
            return True
        has_slow_step = self.parser.longest_unparsed_step_ns > slow_ns
        return has_slow_step or self.parser.latest_pace_ns > normal_ns * self._job.monitor.slowdown_factor

    def take(self, entries: Entries, notes: list[Note]) -> None:
        """Take one reading of the journal."""
        entries = self.requests.take(entries, notes)
        if len(entries):
            self.parser.add(entries)
            self.progress.take_entries(entries)
        for note in notes:
            match note:
                case StackSample():
                    self._uncounted_samples.append(note)
                    self.progress.take_sample(note)
                case Namesakes(files):
                    self.sample_log.set_namesakes(files)
                    self._lines.namesakes = files
                case LineSamples():
                    self._uncounted_lines.append(note)
                case DeviceMemory(allocated_bytes):
                    self.device_bytes = allocated_bytes
                case Compiled(history):
                    self.record.compiled = history
                case CaptureState(state):
                    self._is_publishing = state == "publishing"
                case PlannedWindow(warm_up_from, start, end, source):
                    self._ignored.add_window(warm_up_from, end)
                    self._mark_capture(start, end, source)
                case StepsFound(step_on):
                    self.record.step_on = step_on
                    self.has_news = True
                case EarlierLines(stack_times):
                    self._lines.add_earlier(stack_times)
                case IgnoredStep(step):
                    self._ignored.add_step(step)

    def count(self) -> None:
        """Add the steps that have finished since the last call to the record."""
        # What a sample's thread is doing depends on whether the job has trained, so the entries come first.
        parsed = self.parser.parse()
        self._count_samples()
        self.requests.count()
        for steps in parsed.steps_by_reading:
            self._wall_clock.add_steps(steps, self.pace.slow_ns)
        self._count_lines(parsed.table)
        if self.parser.has_trained:
            self.slow_steps.serves_requests = False
        if parsed.table is not None:
            self.host_bytes = self._process.resident_bytes() or self.host_bytes
            self._count_table(parsed.table)

    def add_incident(self, reason: str, step: int, calls: list[Call]) -> None:
        """Keep the steps that led up to something in the record."""
        steps = self.log.recent(_RECENT_STEPS, self.sample_log.where_by_step(), step)
        self.record.incidents = [*self.record.incidents, Incident(reason, step, steps, calls)][-_MAX_INCIDENTS:]
        self.has_news = True

    def prepare_writing(self, now: int, stopping_ns: int) -> None:
        """Fill in the parts of the record that are only worked out when it is written."""
        record = self.record
        self.has_news = False
        is_finished = record.ending in ("finished", "ended")
        record.spent = self._wall_clock.spent_until(now, self.pace.slow_ns, is_finished, stopping_ns)
        self.requests.prepare_writing()
        record.cycle = self._wall_clock.cycle(self.sample_log.name_line)
        self.slow_steps.review_slowdown(list(self.log.kept))
        record.recent = self.log.recent(_RECENT_STEPS, self.sample_log.where_by_step())
        record.stack_times = self._lines.stored(steps=record.step - self._job.first_step)
        record.core_use = self._process.core_use(record.world_size) or record.core_use
        record.has_data_loader = record.has_data_loader or self.parser.has_data_loader

    def _activity_of(self, stack: Stack) -> StackActivity:
        activity = activity_of(stack, self._job.world_size > 1, self.parser.has_trained)
        # Until a request has come that way, a wait for another of the job's processes is no sign of a server.
        if activity == "idle" and self._first_step_end_ns is None and "/multiprocessing/" in stack[-1].file:
            return "own"
        return activity

    def _is_counted(
        self, steps: NDArray[np.int64], ends: NDArray[np.int64], durations: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        return self._ignored.is_counted(steps) & ~self._suspensions.is_interrupted(ends, durations)

    def _own_extra_ns(self, steps: range) -> float | None:
        if self.parser.on_device and self.record.world_size > 1:
            return self.device_work.own_extra_ns(steps, steps.start)
        return None

    def _mark_capture(self, start: int, end: int, source: str) -> None:
        record = self.record
        if (start, end) in record.captures:
            return
        record.captures = [*record.captures, (start, end)][-_MAX_CAPTURES:]
        sources = record.capture_sources | {start: source}
        record.capture_sources = {step: sources[step] for step, _ in record.captures if step in sources}

    def _count_samples(self) -> None:
        samples = self._uncounted_samples
        self._uncounted_samples = []
        for sample in samples:
            stack = self.sample_log.add(sample)
            # A server's thread may end with its request, and then has no stack.
            if stack is None or stack.activity == "idle":
                self.slow_steps.serves_requests = True
            if stack is not None:
                self._wall_clock.add_sample(sample.at, sample.in_step_ns, stack, sample.stack)

    def _count_lines(self, table: StepTable | None) -> None:
        if table is not None and self._first_step_end_ns is None:
            self._first_step_end_ns = int(table.ends[0])
        for batch in self._uncounted_lines:
            self._lines.add(batch, self._first_step_end_ns, self.parser.has_trained)
        self._uncounted_lines = []

    def _count_table(self, table: StepTable) -> None:
        # A watcher that was started again only learns the pace from the steps that are in the record already.
        recorded, new = table.split(self.record.counted_until_step)
        if recorded is not None:
            is_counted = self._ignored.is_counted(recorded.steps)
            self.log.keep(recorded, is_counted, np.zeros(len(recorded.steps), bool))
            self.pace.observe(recorded.durations[is_counted])

        # While the pace is not known, the first steps are added by themselves, to tell what is normal for the rest.
        while new is not None and self.pace.slow_ns is None:
            counted_steps = new.steps[self._ignored.is_counted(new.steps)]
            if len(counted_steps) <= MIN_HISTORY:
                break
            first, new = new.split(int(counted_steps[MIN_HISTORY]))
            if first is not None:
                self._add_steps(first)
        if new is not None:
            self._add_steps(new)

    def _add_steps(self, table: StepTable) -> None:
        steps = table.steps
        durations = table.durations
        self.record.counted_until_step = int(steps.max()) + 1
        self.tally.add_to_chart(steps, durations / 1e3, self.host_bytes, self.device_bytes)
        for window in self._ignored.scheduled_between(int(steps[0]), int(steps[-1])):
            self._mark_capture(window.start, window.end, window.source)

        is_counted = self._is_counted(steps, table.ends, durations)
        interludes = self._take_interludes(int(steps[-1]))
        is_counted &= ~np.isin(steps, _add_interlude_timers(table, interludes))
        # A step that does more of the job's own work is in the mean, but is neither slow nor a measure for the others.
        # So is a server's step, which holds its wait for a request. Its requests are judged instead.
        has_more_work = np.isin(steps, [step for step, times in interludes.items() if _has_more_work(times)])
        is_exempt = is_counted & (has_more_work | self.requests.is_server)
        is_judged = is_counted & ~is_exempt
        is_slow = self.slow_steps.note_slow_steps(table, is_judged)
        is_counted = is_judged | is_exempt
        self._tally_interludes(interludes, steps[is_counted])
        self.log.keep(table, is_counted, is_slow)
        self.sample_log.mark_unusual(set(steps[is_slow | ~is_judged].tolist()))
        if is_slow.any():
            slowest_step = int(steps[np.where(is_slow, durations, 0).argmax()])
            self.add_incident("a slow step", slowest_step, [])
        self._tally_timers(table, is_counted)

        # Our worker competes for the cores while it publishes. That must not ask for more captures.
        looks_for_slowdown = not self._is_publishing or self.pace.normal_ns is None
        if self.requests.is_server:
            self.pace.observe(durations[is_counted])
        elif looks_for_slowdown and self.slow_steps.note_slowdown(table, is_judged):
            self.wants_capture = True
            self.has_news = True

    def _take_interludes(self, last_step: int) -> dict[int, Counter[str]]:
        interludes = self._wall_clock.interludes
        finished_steps = [step for step in interludes if step <= last_step]
        return {step: interludes.pop(step) for step in finished_steps}

    def _tally_interludes(self, interludes: dict[int, Counter[str]], counted_steps: NDArray[np.int64]) -> None:
        for step, time_by_activity in interludes.items():
            own_ns = sum(time_by_activity[activity] for activity in (*_INTERLUDE_TIMERS.values(), "cycle"))
            self.record.interlude_us += (own_ns + time_by_activity["first_cycle"]) / 1e3
            if step in counted_steps:
                self.record.counted_interlude_us += own_ns / 1e3

    def _tally_timers(self, table: StepTable, is_counted: NDArray[np.bool_]) -> None:
        self.tally.add_durations("step", table.durations[is_counted] / 1e3)
        self.record.busy_us += int(table.gaps[is_counted].sum()) / 1e3
        counted_steps = set(table.steps[is_counted].tolist())
        for timer, by_step in table.timers.items():
            if timer in _INTERLUDE_TIMERS:
                times_ns = list(by_step.values())
                earlier_steps = self.record.interlude_steps.get(timer, [])
                self.record.interlude_steps[timer] = [*earlier_steps, *sorted(by_step)][-_RECENT_STEPS:]
            else:
                times_ns = [time_ns for step, time_ns in by_step.items() if step in counted_steps]
            self.tally.add_durations(timer, np.array(times_ns) / 1e3)


def _has_more_work(time_by_activity: Counter[str]) -> bool:
    """Return whether a step is long because of the job's own work, and has no hang in it."""
    return time_by_activity["training"] > 0 and not time_by_activity["stall"]


def _add_interlude_timers(table: StepTable, interludes: dict[int, Counter[str]]) -> list[int]:
    """Add the wall clock's interludes to the table's timers, and return the steps that are long by design.

    A step with a checkpoint is not among those. It stays a slow step, which has its line.
    """
    long_steps = []
    for step, time_by_activity in interludes.items():
        for timer, activity in _INTERLUDE_TIMERS.items():
            # A trainer's own timer has the hang in it too.
            if time_by_activity["stall"] and timer in table.timers:
                table.timers[timer].pop(step, None)
            if time_by_activity[activity] >= _MIN_INTERLUDE_NS:
                table.timers.setdefault(timer, {}).setdefault(step, time_by_activity[activity])
                if timer != "checkpoint":
                    long_steps.append(step)
    return long_steps
