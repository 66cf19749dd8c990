"""
Note slow steps and lasting slowdowns in the record, with their places, and say so if they are this rank's own.

What is a normal step, which steps are slow, and when a slowdown has come to stay. It has no clock of its own.

Steps that never count as slow: the first ones, and those that the profiler or the trainer made long.
"""

import logging
from collections import deque
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profiler.common.ranks import said_by_rank
from profiler.config.schema import MonitorParam, StaticParam
from profiler.records.journal_notes import JobDescription, LogLine, Message, News
from profiler.records.monitor_record import COMPILE_STALL, GC_STALL, Slowdown, SlowStep, Stall
from profiler.records.schedule import Window, scheduled_window
from profiler.watcher.samples import Places, Spot, shares
from profiler.watcher.steps import Finished, KeptStep
from profiler.watcher.tally import Tally

# The export falls in the step after a window, and other ranks may wait for it a step later still.
_STEPS_AFTER = 2


class IgnoredSteps:
    def __init__(self, first_counted_step: int, schedule: StaticParam | None) -> None:
        self._first_counted_step = first_counted_step
        self._schedule = schedule
        self._ranges: deque[tuple[int, int]] = deque(maxlen=256)
        self._windows: deque[range] = deque(maxlen=16)

    def add_window(self, warm_up_from: int, end: int) -> None:
        self._ranges.append((warm_up_from, end + _STEPS_AFTER))
        self._windows.append(range(warm_up_from, end + _STEPS_AFTER))

    def is_captured(self, step: int) -> bool:
        return any(step in window for window in self._windows) or bool(self.scheduled_between(step, step + 1))

    def add_step(self, step: int) -> None:
        if (step, step + 1) not in self._ranges:
            self._ranges.append((step, step + 1))

    def scheduled_between(self, first: int, last: int) -> list[Window]:
        windows: list[Window] = []
        step = first - _STEPS_AFTER
        while self._schedule and (window := scheduled_window(self._schedule, step)) and window.warm_up_from <= last:
            windows.append(window)
            step = window.end
        return windows

    def counts(self, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
        first, last = int(steps.min()), int(steps.max())
        scheduled = [(window.warm_up_from, window.end + _STEPS_AFTER) for window in self.scheduled_between(first, last)]
        counted = steps >= self._first_counted_step
        for start, end in [*self._ranges, *scheduled]:
            if start <= last and end > first:
                counted &= (steps < start) | (steps >= end)
        return counted


MIN_HISTORY = 8
# Below these, a difference is the operating system's doing rather than the job's.
MIN_SPIKE_NS = 20_000_000
MIN_SLOWDOWN_NS = 2_000_000
_RECENT = 100
_BASELINE = 1000
_MAX_CHECKS = 8


class NormalPace:
    def __init__(self, options: MonitorParam) -> None:
        self.normal: float | None = None
        self.threshold: float | None = None
        """Steps longer than this many nanoseconds are slow."""
        self._options = options
        self._history: NDArray[Any] = np.empty(0)

    def observe(self, durations: NDArray[np.int64]) -> tuple[float, float, int] | None:
        """Take the steps that count. Of a lasting slowdown, returns the pace before and now, and its length."""
        span = self._options.slowdown_steps
        durations = durations[-_BASELINE:]
        slowdown = None
        stride = max(span, -(-len(durations) // _MAX_CHECKS))
        for start in range(0, len(durations), stride):
            self._history = np.concatenate([self._history, durations[start : start + stride]])[-_BASELINE - span :]
            if found := self._find_slowdown(span):
                # It began where the steps so far are furthest below the middle between the two paces.
                is_slower = np.where(self._history > sum(found) / 2, 1, -1)
                since = len(is_slower) - int(np.append(0, np.cumsum(is_slower)).argmin())
                slowdown = (*found, since + max(len(durations) - start - stride, 0))
                self._history = self._history[-span:]  # The new normal.
        if len(durations) and len(self._history) >= MIN_HISTORY:
            self.normal, high = _quantiles(self._history[-_RECENT:], 0.5, 0.75)
            # The last term avoids false alarms where steps vary by nature, such as with the batch's length.
            self.threshold = max(
                self.normal * self._options.slow_factor,
                self.normal + MIN_SPIKE_NS,
                self.normal + 6 * (high - self.normal),
            )
        return slowdown

    def _find_slowdown(self, span: int) -> tuple[float, float] | None:
        earlier = self._history[:-span]
        if len(earlier) < MIN_HISTORY:
            return None
        (before,) = _quantiles(earlier, 0.5)
        low, now = _quantiles(self._history[-span:], 0.15, 0.5)
        if low > max(before * self._options.slowdown_factor, before + MIN_SLOWDOWN_NS):
            return before, now
        return None


def _quantiles(values: NDArray[np.float64], *fractions: float) -> list[float]:
    # np.quantile would hold the GIL ten times as long.
    ordered = np.sort(values)
    return [float(ordered[int(fraction * len(ordered))]) for fraction in fractions]


NOT_SAMPLED = "not sampled: the step was too short, or native code held the GIL"
MS = 1_000_000
_MAX_STALLS, _STEPS_OF_A_STALL, _MAX_SLOWDOWNS = 32, 16, 8
_MAX_LOGGED = 100
_MAX_DISTURBANCE_NS = 150 * MS


class SlowSteps:
    def __init__(
        self,
        job: JobDescription,
        tally: Tally,
        pace: NormalPace,
        places: Places,
        own_extra_ns: Callable[[range], float | None],
        send: Callable[[Message], object],
    ) -> None:
        """Beside a device, `own_extra_ns` is how much more work of its own the rank has in these steps than usual."""
        self._own_extra_ns = own_extra_ns
        self._job, self._tally, self._record = job, tally, tally.record
        self._pace, self._places, self._send = pace, places, send
        self.serves_requests = False
        """The thread has been seen idle, so a long step may be nothing but a wait for work."""
        self.disturbed_steps = range(0)
        """The monitor itself held these up for a moment."""
        self._logged: set[str] = set()
        self._before_slowdown: dict[Spot, float] = {}

    def find(self, finished: Finished, is_counted: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Steps that were long only for want of a request are taken out of `is_counted`."""
        normal, threshold = self._pace.normal, self._pace.threshold
        if normal is None or threshold is None:
            return np.zeros(len(is_counted), bool)
        is_slow = is_counted & (finished.durations > threshold)
        indexes = np.flatnonzero(is_slow).tolist()
        extras = {int(finished.steps[at]): finished.durations[at] - normal for at in indexes}
        spots = self._places.blame(extras, normal) if extras else {}
        for at, (step, extra) in zip(indexes, extras.items(), strict=False):
            spot, collecting = spots.get(step), finished.timers.get("gc", {}).get(step, 0)
            is_idle = spot.activity == "idle" if spot else self.serves_requests and collecting < extra / 2
            if is_idle or (step in self.disturbed_steps and extra < _MAX_DISTURBANCE_NS):
                is_slow[at] = is_counted[at] = False
                continue
            self._note_slow_step(step, float(extra), normal, spot, collecting)
        return is_slow

    def find_slowdown(self, finished: Finished, is_counted: NDArray[np.bool_]) -> bool:
        found = self._pace.observe(finished.durations[is_counted])
        if found is None:
            return False
        before, now, length = found
        step = max(int(finished.steps[is_counted][-1]) + 1 - length, 0)
        began = self._job.unix_seconds(int(finished.ends[-1]) - length * now)
        slowdown = Slowdown(step, began, before / 1e3, now / 1e3)
        self._before_slowdown = shares(sample for sample in self._places.samples if sample.step < step)
        grown = self._place_slowdown(slowdown, is_new=True)
        if grown.activity == "idle" if grown else self.serves_requests:
            return False
        self._record.slowdowns[:] = [*self._record.slowdowns[1 - _MAX_SLOWDOWNS :], slowdown]
        if not slowdown.only_waited:
            place = f" Most of that is at {slowdown.where}." if slowdown.where else ""
            message = f"steps have slowed from {before / MS:.1f} ms to {now / MS:.1f} ms, as of step {step}.{place}"
            self._send(LogLine(logging.WARNING, said_by_rank(self._job.rank, self._job.world_size, message)))
            self._send(News("slowdown", step, f"S{message[1:]}", slowdown.where))
        return True

    def review_slowdown(self, kept: list[KeptStep]) -> None:
        """More samples have come since it was noticed, and the old pace may be back."""
        slowdown = self._record.slowdowns[-1] if self._record.slowdowns else None
        latest = [one for one in kept if one.is_counted][-_STEPS_OF_A_STALL:]
        if slowdown and slowdown.ended_step is None and latest:
            middle = (slowdown.before_us + slowdown.after_us) / 2 * 1e3
            if median(one.duration for one in latest) < middle:
                slower = [one.step for one in kept if one.duration > middle and one.step < latest[0].step]
                slowdown.ended_step = max([slowdown.step, *slower]) + 1
            else:
                self._place_slowdown(slowdown)

    def _place_slowdown(self, slowdown: Slowdown, is_new: bool = False) -> Spot | None:
        after = shares(sample for sample in self._places.samples if sample.step >= slowdown.step)
        growth = {
            spot: share * slowdown.after_us - self._before_slowdown.get(spot, 0) * slowdown.before_us
            for spot, share in after.items()
        }
        spot = max(growth, key=growth.__getitem__, default=None)
        extra = (slowdown.after_us - slowdown.before_us) * 1e3
        # The steps from before it are only kept for a while, so beside a device the first answer stands.
        if is_new or self._own_extra_ns(range(0)) is None:
            slowdown.only_waited = self._only_waited(spot, range(slowdown.step, 1 << 62), extra)
        if spot:
            slowdown.where = spot.where
            slowdown.grew_us = min(growth[spot], slowdown.after_us - slowdown.before_us)
        return spot

    def _only_waited(self, spot: Spot | None, steps: range, extra: float) -> bool:
        activity, own = spot.activity if spot else None, self._own_extra_ns(steps)
        return activity == "peers" if own is None else own < extra / 2 and activity not in ("compile", "checkpoint")

    def _note_slow_step(self, step: int, extra: float, normal: float, spot: Spot | None, collecting: int) -> None:
        record, where, key = self._record, spot.where if spot else NOT_SAMPLED, spot.function if spot else None
        only_waited = self._only_waited(spot, range(step, step + 1), extra)
        if spot and spot.activity == "compile":
            key, where = COMPILE_STALL, f"{COMPILE_STALL}, at {where}"
        elif collecting > extra / 2:
            key, only_waited = GC_STALL, False
            where = f"{key}, at {where}" if spot else key
        stack = spot.stack if spot else []
        slow = SlowStep(
            record.rank, step, (normal + extra) / 1e3, where, normal / 1e3, collecting / 1e3, stack, only_waited
        )
        self._tally.add_slow_step(slow)
        if only_waited or (key is None and record.world_size > 1):
            return
        if key:
            if key not in record.stalls and len(record.stalls) >= _MAX_STALLS:
                # The cheapest of those seen longest ago makes room, so a new stall has time to add up.
                oldest = sorted(record.stalls, key=lambda name: record.stalls[name].steps[-1:])[: _MAX_STALLS // 2]
                del record.stalls[min(oldest, key=lambda name: record.stalls[name].extra_us)]
            stall = record.stalls.setdefault(key, Stall(where, spot.callers if spot else []))
            stall.count, stall.extra_us = stall.count + 1, stall.extra_us + extra / 1e3
            stall.steps = [*stall.steps[1 - _STEPS_OF_A_STALL :], step]
        message = f"step {step} took {(normal + extra) / MS:.0f} ms, where {normal / MS:.1f} ms is normal: {where}"
        self._send(News("slow_step", step, f"S{message[1:]}", spot.where if spot else None))
        if where not in self._logged and len(self._logged) < _MAX_LOGGED:
            self._logged.add(where)
            self._send(LogLine(logging.WARNING, said_by_rank(record.rank, record.world_size, message)))
