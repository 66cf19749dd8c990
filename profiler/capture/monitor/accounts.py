"""Bring a rank's record up to date with the steps that have finished. It touches no file."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable

import numpy as np

from profiler import host_memory as memory
from profiler.capture import devices
from profiler.capture.events import Event
from profiler.capture.monitor.ignored_steps import IgnoredSteps
from profiler.capture.monitor.marks import Marks
from profiler.capture.monitor.sampler import Sampler
from profiler.capture.monitor.slow_steps import SlowStepDetector
from profiler.capture.monitor.step_log import Finished, StepLog
from profiler.capture.monitor.tally import Tally
from profiler.capture.monitor.troubles import Troubles
from profiler.capture.schedule import Window
from profiler.config.schema import ProfilerConfig
from profiler.store.monitor_record import Call, Incident, MonitorRecord

# These are timed in steps that do not count otherwise.
_INTERLUDES = ("checkpoint", "validation")
_MOST_CAPTURES, _MOST_INCIDENTS, _RECENT_STEPS = 100, 3, 12


class Accounts:
    """Callers hold `lock`."""

    def __init__(
        self,
        config: ProfilerConfig,
        record: MonitorRecord,
        marks: Marks,
        sampler: Sampler,
        send: Callable[[Event], None],
    ) -> None:
        self.lock, self.record, self.tally = threading.RLock(), record, Tally(record)
        self.log = StepLog(marks, (record.step, time.perf_counter_ns(), threading.get_ident()))
        self.ignored = IgnoredSteps(
            record.step + config.monitor.ignore_steps, config.static_param if config.profile_type == "static" else None
        )
        self.detector = SlowStepDetector(config.monitor)
        self.troubles = Troubles(self.tally, self.detector, sampler, send)
        self.memory: dict[str, int | None] = {}
        self.has_news = self.has_slowed = False
        """Something should be written out soon, and a capture asked for."""
        self._marks, self._sampler, self._device = marks, sampler, devices.accelerator()

    def update(self, is_disturbed: bool) -> None:
        """While `is_disturbed`, our worker competes for the cores, and a slowdown must not ask for captures."""
        if finished := self.log.take_finished():
            self._read_memory()
            self._add(finished, is_disturbed)

    def mark_capture(self, window: Window) -> None:
        captures = self.record.captures
        if (window.start, window.end) not in captures:
            captures[:] = [*captures[1 - _MOST_CAPTURES :], (window.start, window.end)]
            sources = self.record.capture_sources | {window.start: window.source}
            self.record.capture_sources = {start: sources[start] for start, _ in captures if start in sources}

    def add_incident(self, reason: str, step: int, calls: list[Call]) -> None:
        incident = Incident(reason, step, self.log.recent(_RECENT_STEPS, self._places(), step), calls)
        self.record.incidents = [*self.record.incidents[1 - _MOST_INCIDENTS :], incident]
        self.has_news = True

    def prepare_writing(self) -> None:
        self.troubles.review_slowdown(list(self.log.kept))
        self.record.recent = self.log.recent(_RECENT_STEPS, self._places())
        with contextlib.suppress(Exception):
            self.record.spare_device_bytes = devices.spare_bytes(self._device)

    def _add(self, finished: Finished, is_disturbed: bool) -> None:
        steps, durations = finished.steps, finished.durations
        self.tally.add_to_chart(steps, durations / 1e3, self.memory["host"] or 0, self.memory["device"])
        for window in self.ignored.scheduled_between(int(steps[0]), int(steps[-1])):
            self.mark_capture(window)
        is_counted = self.ignored.counts(steps)
        is_slow = self.troubles.find_slow_steps(finished, is_counted)
        self.log.keep(finished, is_counted, is_slow)
        if is_slow.any():
            self.add_incident("a slow step", int(steps[np.where(is_slow, durations, 0).argmax()]), [])
        counted = steps[is_counted]
        self.tally.add_durations("step", durations[is_counted] / 1e3)
        self.record.busy_us += int(finished.gaps[is_counted].sum()) / 1e3
        wanted = set(counted.tolist())
        for timer, by_step in finished.timers.items():
            times = [value for step, value in by_step.items() if step in wanted or timer in _INTERLUDES]
            self.tally.add_durations(timer, np.array(times) / 1e3)
            if timer in _INTERLUDES:
                earlier = self.record.interlude_steps.get(timer, [])
                self.record.interlude_steps[timer] = [*earlier, *sorted(by_step)][-_RECENT_STEPS:]
        if not is_disturbed or self.detector.normal is None:
            self.has_slowed |= self.troubles.find_slowdown(counted, durations[is_counted])

    def _read_memory(self) -> None:
        self.memory = {"host": memory.resident_bytes(), "device": None}
        # An allocator that the job has plugged in keeps no statistics, and raises.
        with contextlib.suppress(RuntimeError):
            self.memory["device"] = devices.allocated_bytes(self._device)
        if not self._marks.on_device and (index := devices.device_in_use(self._device)) is not None:
            self._marks.follow_device(self._device, index)

    def _places(self) -> dict[int, str]:
        """For each sampled step, where most of its samples are."""
        times = Counter[tuple[int, str]]()
        for sample in list(self._sampler.samples)[-_RECENT_STEPS * 16 :]:
            times[sample.step, sample.spot.where] += sample.in_step_ns
        return dict(pair for pair, _ in reversed(times.most_common()))
