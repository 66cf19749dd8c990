"""Note slow steps and lasting slowdowns in the record, with their places, and say so if they are this rank's own."""

import logging
from collections.abc import Callable
from statistics import median

import numpy as np
from numpy.typing import NDArray

from profiler.ranks import said_by_rank
from profiler.store.journal_notes import JobDescription, LogLine, Message, News
from profiler.store.monitor_record import COMPILE_STALL, GC_STALL, Slowdown, SlowStep, Stall
from profiler.watcher.normal_pace import NormalPace
from profiler.watcher.places import Places, Spot, shares
from profiler.watcher.step_log import Finished, KeptStep
from profiler.watcher.tally import Tally

NOT_SAMPLED = "not sampled: the step was too short, or native code held the GIL"
MS = 1_000_000
_MOST_STALLS, _STEPS_OF_A_STALL, _MOST_SLOWDOWNS = 32, 16, 8
_MOST_LOGGED = 100
_MOST_DISTURBANCE_NS = 150 * MS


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
            if is_idle or (step in self.disturbed_steps and extra < _MOST_DISTURBANCE_NS):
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
        self._record.slowdowns[:] = [*self._record.slowdowns[1 - _MOST_SLOWDOWNS :], slowdown]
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
            if key not in record.stalls and len(record.stalls) >= _MOST_STALLS:
                # The cheapest of those seen longest ago makes room, so a new stall has time to add up.
                oldest = sorted(record.stalls, key=lambda name: record.stalls[name].steps[-1:])[: _MOST_STALLS // 2]
                del record.stalls[min(oldest, key=lambda name: record.stalls[name].extra_us)]
            stall = record.stalls.setdefault(key, Stall(where, spot.callers if spot else []))
            stall.count, stall.extra_us = stall.count + 1, stall.extra_us + extra / 1e3
            stall.steps = [*stall.steps[1 - _STEPS_OF_A_STALL :], step]
        message = f"step {step} took {(normal + extra) / MS:.0f} ms, where {normal / MS:.1f} ms is normal: {where}"
        self._send(News("slow_step", step, f"S{message[1:]}", spot.where if spot else None))
        if where not in self._logged and len(self._logged) < _MOST_LOGGED:
            self._logged.add(where)
            self._send(LogLine(logging.WARNING, said_by_rank(record.rank, record.world_size, message)))
