"""Add steps up into the histograms, the chart and the list of slow steps of a monitor record, all of bounded size."""

import math

import numpy as np
from numpy.typing import NDArray

from profiler.records.journal import OTHER_SPANS_NAME, SPAN_PREFIX
from profiler.records.monitor_record import BUCKET_RATIO, Histogram, MonitorRecord, SlowStep, Stretch

# These bound the record's size.
MAX_TIMERS = 64
MAX_STRETCHES = 512
MAX_SLOW_STEPS = 100


class Tally:
    """Adds to a record, which may come from a watcher before this one."""

    def __init__(self, record: MonitorRecord) -> None:
        self.record = record
        self._interval_timers: dict[str, Histogram] = {}
        self._steps_per_stretch = max((stretch.steps for stretch in record.stretches), default=1)

    def add_durations(self, timer: str, microseconds: NDArray[np.float64]) -> None:
        """Add durations to a timer's histogram. The user's spans beyond a limit share one."""
        if not len(microseconds):
            return
        is_new_span = timer.startswith(SPAN_PREFIX) and timer not in self.record.timers
        if is_new_span and len(self.record.timers) >= MAX_TIMERS:
            timer = OTHER_SPANS_NAME

        added = histogram_of(microseconds)
        for timers in (self.record.timers, self._interval_timers):
            timers.setdefault(timer, Histogram()).add(added)

    def add_to_chart(
        self,
        steps: NDArray[np.int64],
        microseconds: NDArray[np.float64],
        host_bytes: int | None,
        device_bytes: int | None,
    ) -> None:
        """Add steps to the chart of step times. Its points cover twice as many steps each time that it is full."""
        record = self.record
        stretches = record.stretches
        if not host_bytes:
            host_bytes = stretches[-1].host_bytes if stretches else 0
        record.peak_host_bytes = max(record.peak_host_bytes, host_bytes)
        if device_bytes is not None:
            record.peak_device_bytes = max(record.peak_device_bytes or 0, device_bytes)

        added = 0
        while added < len(steps):
            if not stretches or stretches[-1].steps >= self._steps_per_stretch:
                if len(stretches) >= MAX_STRETCHES:
                    self._halve_chart()
                stretches.append(Stretch(int(steps[added]), 0, 0.0, 0.0, host_bytes, device_bytes))
            stretch = stretches[-1]
            room = self._steps_per_stretch - stretch.steps
            durations = microseconds[added : added + room].tolist()
            stretch.steps += len(durations)
            stretch.total_us += sum(durations)
            stretch.max_us = max(stretch.max_us, *durations)
            stretch.host_bytes = host_bytes
            stretch.device_bytes = device_bytes
            added += len(durations)

    def add_slow_step(self, slow_step: SlowStep) -> None:
        """Count a slow step, and keep it if it is among the slowest."""
        slow_steps = self.record.slow_steps
        self.record.slow_step_count += 1
        slow_steps.append(slow_step)
        if len(slow_steps) > MAX_SLOW_STEPS:
            slow_steps.remove(min(slow_steps, key=lambda step: step.duration_us))

    def take_interval(self) -> dict[str, Histogram]:
        """Return the durations that have been added since the last call."""
        timers = self._interval_timers
        self._interval_timers = {}
        return timers

    def _halve_chart(self) -> None:
        stretches = self.record.stretches
        stretches[:] = [_join(first, second) for first, second in zip(stretches[::2], stretches[1::2], strict=True)]
        self._steps_per_stretch *= 2


def histogram_of(microseconds: NDArray[np.float64]) -> Histogram:
    """Return the histogram of one or more durations."""
    counts = np.bincount((np.log(np.maximum(microseconds, 1)) / math.log(BUCKET_RATIO)).astype(np.int64))
    used_buckets = np.flatnonzero(counts)
    buckets = dict(zip(used_buckets.tolist(), counts[used_buckets].tolist(), strict=True))
    return Histogram(len(microseconds), float(microseconds.sum()), float(microseconds.max()), buckets)


def _join(first: Stretch, second: Stretch) -> Stretch:
    return Stretch(
        first_step=first.first_step,
        steps=first.steps + second.steps,
        total_us=first.total_us + second.total_us,
        max_us=max(first.max_us, second.max_us),
        host_bytes=second.host_bytes,
        device_bytes=second.device_bytes,
    )
