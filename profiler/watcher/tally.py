"""Add steps up into a monitor record of bounded size."""

import math

import numpy as np
from numpy.typing import NDArray

from profiler.records.monitor_record import BUCKET_RATIO, Histogram, MonitorRecord, SlowStep, Stretch

MAX_TIMERS = 64
MAX_STRETCHES = 512
MAX_SLOW_STEPS = 100
_OTHER_SPANS = "span/(other)"


class Tally:
    def __init__(self, record: MonitorRecord) -> None:
        self.record = record
        self._interval: dict[str, Histogram] = {}
        self._stretch_steps = max((stretch.steps for stretch in record.stretches), default=1)

    def add_durations(self, timer: str, microseconds: NDArray[np.float64]) -> None:
        if not len(microseconds):
            return
        if timer.startswith("span/") and timer not in self.record.timers and len(self.record.timers) >= MAX_TIMERS:
            timer = _OTHER_SPANS
        counts = np.bincount((np.log(np.maximum(microseconds, 1)) / math.log(BUCKET_RATIO)).astype(np.int64))
        buckets = np.flatnonzero(counts)
        pairs = list(zip(buckets.tolist(), counts[buckets].tolist(), strict=True))
        total, largest = float(microseconds.sum()), float(microseconds.max())
        for timers in (self.record.timers, self._interval):
            histogram = timers.setdefault(timer, Histogram())
            histogram.count += len(microseconds)
            histogram.total += total
            histogram.largest = max(histogram.largest, largest)
            for bucket, count in pairs:
                histogram.buckets[bucket] = histogram.buckets.get(bucket, 0) + count

    def add_to_chart(
        self, steps: NDArray[np.int64], microseconds: NDArray[np.float64], host: int | None, device: int | None
    ) -> None:
        """Points cover twice as many steps each time the chart is full."""
        record = self.record
        host = host or (record.stretches[-1].host_bytes if record.stretches else 0)
        record.peak_host_bytes = max(record.peak_host_bytes, host)
        if device is not None:
            record.peak_device_bytes = max(record.peak_device_bytes or 0, device)
        done = 0
        while done < len(steps):
            if not record.stretches or record.stretches[-1].steps >= self._stretch_steps:
                if len(record.stretches) >= MAX_STRETCHES:
                    self._halve_chart()
                record.stretches.append(Stretch(int(steps[done]), 0, 0.0, 0.0, host, device))
            last = record.stretches[-1]
            part = microseconds[done : done + self._stretch_steps - last.steps].tolist()
            last.steps += len(part)
            last.total_us += sum(part)
            last.max_us = max(last.max_us, *part)
            last.host_bytes, last.device_bytes = host, device
            done += len(part)

    def add_slow_step(self, slow: SlowStep) -> None:
        kept = self.record.slow_steps
        self.record.slow_step_count += 1
        kept.append(slow)
        if len(kept) > MAX_SLOW_STEPS:
            kept.remove(min(kept, key=lambda step: step.duration_us))

    def take_interval(self) -> dict[str, Histogram]:
        """The durations since the last call."""
        interval, self._interval = self._interval, {}
        return interval

    def _halve_chart(self) -> None:
        stretches = self.record.stretches
        stretches[:] = [
            Stretch(
                a.first_step,
                a.steps + b.steps,
                a.total_us + b.total_us,
                max(a.max_us, b.max_us),
                b.host_bytes,
                b.device_bytes,
            )
            for a, b in zip(stretches[::2], stretches[1::2], strict=True)
        ]
        self._stretch_steps *= 2
