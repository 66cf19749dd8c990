"""Bring a rank's record up to date with what its journal says. It touches no file."""

from collections.abc import Callable

import numpy as np

from profiler.records.journal import Entries, JournalReader
from profiler.records.journal_notes import (
    CaptureState,
    Compiled,
    DeviceMemory,
    IgnoredStep,
    JobDescription,
    Message,
    Namesakes,
    Note,
    PlannedWindow,
    StackSample,
)
from profiler.records.monitor_record import Call, Incident, MonitorRecord
from profiler.watcher.activities import activity_of
from profiler.watcher.arrivals import DeviceWork
from profiler.watcher.job_process import Process
from profiler.watcher.progress import Progress, Suspensions
from profiler.watcher.samples import Places
from profiler.watcher.slow_steps import MIN_HISTORY, IgnoredSteps, NormalPace, SlowSteps
from profiler.watcher.steps import Finished, StepLog
from profiler.watcher.tally import Tally
from profiler.watcher.wall_clock import Timeline

# These timers also have the steps that do not count. Each is given with its activity.
_INTERLUDES = {"checkpoint": "checkpoint", "validation": "evaluation", "first_batch": "first_batch"}
_MIN_INTERLUDE_NS = 20_000_000
_MAX_CAPTURES, _MAX_INCIDENTS, _RECENT_STEPS = 100, 3, 12
_MANY_ENTRIES = 8192


class Accounts:
    def __init__(
        self,
        job: JobDescription,
        reader: JournalReader,
        process: Process,
        suspensions: Suspensions,
        send: Callable[[Message], object],
        earlier: MonitorRecord | None = None,
    ) -> None:
        record = self.record = earlier or MonitorRecord(
            run=job.run,
            rank=job.rank,
            host=job.host,
            samples_per_step=job.monitor.samples_per_step,
            world_size=job.world_size,
            began_at=job.unix_seconds(job.began_ns),
        )
        log = self.log = StepLog(job, reader.name)
        self.tally, self.pace = Tally(record), NormalPace(job.monitor)
        self.places = Places(lambda stack: activity_of(stack, job.world_size > 1, log.has_trained))
        self.ignored = IgnoredSteps(job.first_step + job.monitor.ignore_steps, job.schedule)
        self.progress = Progress(job.began_ns, process)
        self.timeline = Timeline(job, reader.name, self.ignored.is_captured, self.progress.hangs, record.spent)
        self.device_work = DeviceWork(log)
        self.slow_steps = SlowSteps(job, self.tally, self.pace, self.places, self._own_extra_ns, send)
        self.memory: dict[str, int | None] = {"host": None, "device": None}
        self.has_news = self.has_slowed = False
        """Something should be written out soon, and a capture asked for."""
        self._process, self._suspensions = process, suspensions
        self._samples: list[StackSample] = []
        self._entries: list[Entries] = []
        self._is_publishing, self._slowdown_factor = False, job.monitor.slowdown_factor

    @property
    def may_have_news(self) -> bool:
        """Whether the steps that have not been counted yet should be."""
        log, normal, threshold = self.log, self.pace.normal, self.pace.threshold
        if normal is None or threshold is None or log.waiting > _MANY_ENTRIES:
            return True
        return log.longest_waiting_ns > threshold or log.latest_pace_ns > normal * self._slowdown_factor

    def take(self, entries: Entries, notes: list[Note]) -> None:
        self.log.take(entries)
        if len(entries):
            self._entries.append(entries)
            self.progress.take_entries(entries)
        for note in notes:
            match note:
                case StackSample():
                    self._samples.append(note)
                    self.progress.take_sample(note)
                case Namesakes(files):
                    self.places.tell_apart(files)
                case DeviceMemory(allocated):
                    self.memory["device"] = allocated
                case Compiled(history):
                    self.record.compiled = history
                case CaptureState(state):
                    self._is_publishing = state == "publishing"
                case PlannedWindow(warm_up_from, start, end, source):
                    self.ignored.add_window(warm_up_from, end)
                    self._mark_capture(start, end, source)
                case IgnoredStep(step):
                    self.ignored.add_step(step)

    def count(self) -> None:
        """The steps that have finished since the last call."""
        finished, samples, self._samples = self.log.take_finished(), self._samples, []
        for sample in samples:
            spot = self.places.add(sample)
            self.slow_steps.serves_requests |= spot.activity == "idle" if spot else True
            if spot:
                self.timeline.add_sample(sample.at, sample.in_step_ns, spot)
        self.timeline.has_trained, batches, self._entries = self.log.has_trained, self._entries, []
        for entries in batches:
            self.timeline.take(entries, self.pace.threshold)
        self.slow_steps.serves_requests &= not self.log.has_trained
        if finished is None:
            return
        self.memory["host"] = self._process.resident_bytes() or self.memory["host"]
        # A watcher that was started again only learns the pace from the steps that are in the record already.
        known, new = finished.split(self.record.counted_until_step)
        if known:
            self.log.keep(known, is_counted := self.ignored.counts(known.steps), np.zeros(len(known.steps), bool))
            self.pace.observe(known.durations[is_counted])
        while new:
            # The first steps of a batch tell what is normal for the rest.
            rest = new.steps[self.ignored.counts(new.steps)][MIN_HISTORY:]
            part, new = new.split(int(rest[0])) if self.pace.threshold is None and len(rest) else (new, None)
            if part:
                self._add(part)

    def add_incident(self, reason: str, step: int, calls: list[Call]) -> None:
        incident = Incident(reason, step, self.log.recent(_RECENT_STEPS, self.places.by_step(), step), calls)
        self.record.incidents = [*self.record.incidents[1 - _MAX_INCIDENTS :], incident]
        self.has_news = True

    def prepare_writing(self, now: int, stopping_ns: int) -> None:
        record, self.has_news = self.record, False
        is_finished = record.ending in ("finished", "ended")
        record.spent = self.timeline.spent_until(now, self.pace.threshold, is_finished, stopping_ns)
        self.slow_steps.review_slowdown(list(self.log.kept))
        record.recent = self.log.recent(_RECENT_STEPS, self.places.by_step())
        record.core_use = self._process.core_use(record.world_size) or record.core_use
        record.has_data_loader = record.has_data_loader or self.log.has_data_loader

    def _own_extra_ns(self, steps: range) -> float | None:
        has_peers = self.record.world_size > 1
        return self.device_work.own_extra_ns(steps, steps.start) if self.log.on_device and has_peers else None

    def _mark_capture(self, start: int, end: int, source: str) -> None:
        captures = self.record.captures
        if (start, end) not in captures:
            captures[:] = [*captures[1 - _MAX_CAPTURES :], (start, end)]
            sources = self.record.capture_sources | {start: source}
            self.record.capture_sources = {start: sources[start] for start, _ in captures if start in sources}

    def _add_interludes(self, finished: Finished) -> list[int]:
        """Returns the steps that are long by design. One with a checkpoint stays a slow step, which has its line."""
        interludes, long_steps = self.timeline.interludes, []
        for step in [step for step in interludes if step <= finished.steps[-1]]:
            own = interludes.pop(step)
            for timer, activity in _INTERLUDES.items():
                if own["stall"]:  # A trainer's own timer has the hang in it too.
                    finished.timers.get(timer, {}).pop(step, None)
                if own[activity] >= _MIN_INTERLUDE_NS:
                    finished.timers.setdefault(timer, {}).setdefault(step, own[activity])
                    long_steps += [step] * (timer != "checkpoint")
        return long_steps

    def _add(self, finished: Finished) -> None:
        steps, durations = finished.steps, finished.durations
        self.record.counted_until_step = int(steps.max()) + 1
        self.tally.add_to_chart(steps, durations / 1e3, self.memory["host"], self.memory["device"])
        for window in self.ignored.scheduled_between(int(steps[0]), int(steps[-1])):
            self._mark_capture(window.start, window.end, window.source)
        is_counted = self.ignored.counts(steps) & ~self._suspensions.interrupted(finished.ends, durations)
        is_counted &= ~np.isin(steps, self._add_interludes(finished))
        is_slow = self.slow_steps.find(finished, is_counted)
        self.log.keep(finished, is_counted, is_slow)
        self.places.mark_unusual(set(steps[is_slow | ~is_counted].tolist()))
        if is_slow.any():
            self.add_incident("a slow step", int(steps[np.where(is_slow, durations, 0).argmax()]), [])
        self.tally.add_durations("step", durations[is_counted] / 1e3)
        self.record.busy_us += int(finished.gaps[is_counted].sum()) / 1e3
        counted = set(steps[is_counted].tolist())
        for timer, by_step in finished.timers.items():
            times = [value for step, value in by_step.items() if step in counted or timer in _INTERLUDES]
            self.tally.add_durations(timer, np.array(times) / 1e3)
            if timer in _INTERLUDES:
                earlier = self.record.interlude_steps.get(timer, [])
                self.record.interlude_steps[timer] = [*earlier, *sorted(by_step)][-_RECENT_STEPS:]
        # Our worker competes for the cores while it publishes. That must not ask for more captures.
        if not self._is_publishing or self.pace.normal is None:
            has_slowed = self.slow_steps.find_slowdown(finished, is_counted)
            self.has_slowed, self.has_news = self.has_slowed or has_slowed, self.has_news or has_slowed
