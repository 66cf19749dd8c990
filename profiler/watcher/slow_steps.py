"""Find slow steps and lasting slowdowns, note them in the record with their places, and tell the job of them.

`IgnoredSteps` says which steps count, `NormalPace` what is normal and what is slow, and `SlowSteps` notes the results.
None of them has a clock of its own. The job is only told of what is this rank's own doing, and not a wait for others.
"""

import logging
from collections import deque
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from profiler.common.ranks import with_rank_prefix
from profiler.common.stack_names import Spot
from profiler.config.schema import MonitorParam, StaticParam
from profiler.records.journal_notes import JobDescription, LogLine, Message, News
from profiler.records.monitor_record import COMPILE_STALL, GC_STALL, Slowdown, SlowStep, Stall, StallLine
from profiler.records.schedule import Window, scheduled_window
from profiler.watcher.samples import NamedStack, SampleLog, time_shares
from profiler.watcher.steps import KeptStep, StepTable
from profiler.watcher.tally import Tally

# The export falls in the step after a window, and other ranks may wait for it a step later still.
_STEPS_AFTER_WINDOW = 2
# These bound the watcher's memory.
_MAX_IGNORED_RANGES = 256
_MAX_WINDOWS = 16

# The pace is known once this many steps have counted.
MIN_HISTORY = 8
# Below these, a difference is the operating system's doing rather than the job's.
_MIN_SPIKE_NS = 20_000_000
_MIN_SLOWDOWN_NS = 2_000_000
# The normal step is the median of the smaller number of steps. A slowdown is measured against the larger number.
_NORMAL_STEPS = 100
_BASELINE_STEPS = 1000
# Steps that come together are checked for a slowdown at most this often, which bounds the cost.
_MAX_SLOWDOWN_CHECKS = 8
_MEDIAN = 0.5
_UPPER_QUARTILE = 0.75
# A slow step is beyond the median by this many times the distance to the upper quartile. That avoids false alarms where
# steps vary by nature, such as with the batch's length.
_SPREAD_FACTOR = 6
# In a slowdown, all but this share of the latest steps are slower.
_SLOWDOWN_QUANTILE = 0.15
# A slowdown is over once the median of this many steps is nearer to the old pace than to the new one.
_RECOVERY_STEPS = 16
# A slowdown's first step is looked for among this many, of which a capture and its publishing may have left many out.
_DATED_STEPS = 4 * _BASELINE_STEPS

# Garbage collection, or the rank's own work, is the cause of an extra time of which it has this share.
_CAUSE_SHARE = 0.5
# Where the monitor itself has held a step up, an extra time below this is put down to the monitor.
_MAX_DISTURBANCE_NS = 150_000_000
# These bound the record's size, and the lines in the job's log.
_MAX_STALLS = 32
_MAX_STEPS_OF_A_STALL = 16
_MAX_LINES_OF_A_STALL = 6
_MAX_SLOWDOWNS = 32
_MAX_LOGGED_PLACES = 100
# When the table of stalls is full, one of this many that were seen longest ago makes room.
_OLDEST_STALLS = _MAX_STALLS // 2
# This many of the latest slow steps can be taken out of their stalls, if they turn out to have begun a slowdown.
_REVOCABLE_SLOW_STEPS = 256
_END_OF_STEPS = 1 << 62
_NOT_SAMPLED = "not sampled: the step was too short, or native code held the GIL"


class IgnoredSteps:
    """The steps that never count as slow: the first ones, and those that the profiler or the trainer made long."""

    def __init__(self, first_counted_step: int, schedule: StaticParam | None) -> None:
        self._first_counted_step = first_counted_step
        self._schedule = schedule
        self._ranges: deque[range] = deque(maxlen=_MAX_IGNORED_RANGES)
        self._windows: deque[range] = deque(maxlen=_MAX_WINDOWS)

    def add_window(self, warm_up_from: int, end: int) -> None:
        steps = range(warm_up_from, end + _STEPS_AFTER_WINDOW)
        self._ranges.append(steps)
        self._windows.append(steps)

    def add_step(self, step: int) -> None:
        steps = range(step, step + 1)
        if steps not in self._ranges:
            self._ranges.append(steps)

    def is_captured(self, step: int) -> bool:
        """Return whether a capture may have made the step longer."""
        return any(step in window for window in self._windows) or bool(self.scheduled_between(step, step + 1))

    def scheduled_between(self, first_step: int, last_step: int) -> list[Window]:
        """Return the windows of the static schedule that affect any of those steps."""
        if self._schedule is None:
            return []
        windows = []
        window = scheduled_window(self._schedule, first_step - _STEPS_AFTER_WINDOW)
        while window is not None and window.warm_up_from <= last_step:
            windows.append(window)
            window = scheduled_window(self._schedule, window.end)
        return windows

    def is_counted(self, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return, for each of the steps, whether it counts."""
        first_step = int(steps.min())
        last_step = int(steps.max())
        ranges = list(self._ranges)
        for window in self.scheduled_between(first_step, last_step):
            ranges.append(range(window.warm_up_from, window.end + _STEPS_AFTER_WINDOW))
        is_counted = steps >= self._first_counted_step
        for ignored in ranges:
            if ignored.start <= last_step and ignored.stop > first_step:
                is_counted &= (steps < ignored.start) | (steps >= ignored.stop)
        return is_counted


class PaceChange(NamedTuple):
    """A lasting slowdown."""

    before_ns: float
    after_ns: float
    steps: int
    """For how many of the observed steps it has lasted."""

    @property
    def middle_ns(self) -> float:
        return (self.before_ns + self.after_ns) / 2


class NormalPace:
    """Learns from the durations of steps what is normal, what is slow, and when a slowdown has come to stay."""

    def __init__(self, options: MonitorParam) -> None:
        self.normal_ns: float | None = None
        self.slow_ns: float | None = None
        """Steps that are longer than this are slow."""
        self._options = options
        self._history: NDArray[np.float64] = np.empty(0)

    def observe(self, durations: NDArray[np.int64]) -> PaceChange | None:
        """Take the durations of steps that count, and return the latest slowdown that shows in them."""
        slowdown_steps = self._options.slowdown_steps
        durations = durations[-_BASELINE_STEPS:]
        stride = max(slowdown_steps, (len(durations) + _MAX_SLOWDOWN_CHECKS - 1) // _MAX_SLOWDOWN_CHECKS)
        slowdown = None
        for start in range(0, len(durations), stride):
            history = np.concatenate([self._history, durations[start : start + stride]], dtype=np.float64)
            self._history = history[-(_BASELINE_STEPS + slowdown_steps) :]
            change = self._find_slowdown()
            if change is not None:
                later_steps = max(len(durations) - start - stride, 0)
                slowdown = change._replace(steps=change.steps + later_steps)
                # The slower steps are the new normal.
                self._history = self._history[-slowdown_steps:]

        if len(durations) and len(self._history) >= MIN_HISTORY:
            normal_ns, upper_quartile_ns = _quantiles(self._history[-_NORMAL_STEPS:], _MEDIAN, _UPPER_QUARTILE)
            self.normal_ns = normal_ns
            self.slow_ns = max(
                normal_ns * self._options.slow_factor,
                normal_ns + _MIN_SPIKE_NS,
                normal_ns + _SPREAD_FACTOR * (upper_quartile_ns - normal_ns),
            )
        return slowdown

    def _find_slowdown(self) -> PaceChange | None:
        slowdown_steps = self._options.slowdown_steps
        earlier = self._history[:-slowdown_steps]
        if len(earlier) < MIN_HISTORY:
            return None
        (before_ns,) = _quantiles(earlier, _MEDIAN)
        low_ns, after_ns = _quantiles(self._history[-slowdown_steps:], _SLOWDOWN_QUANTILE, _MEDIAN)
        if low_ns <= max(before_ns * self._options.slowdown_factor, before_ns + _MIN_SLOWDOWN_NS):
            return None
        first_slower = _index_of_change(self._history > (before_ns + after_ns) / 2)
        return PaceChange(before_ns, after_ns, len(self._history) - first_slower)


class _StepDates:
    """The latest steps with their times. The pace observes only some of them, and knows none by its number."""

    def __init__(self) -> None:
        self._steps: NDArray[np.int64] = np.empty(0, np.int64)
        self._ends: NDArray[np.int64] = np.empty(0, np.int64)
        self._durations: NDArray[np.int64] = np.empty(0, np.int64)
        self._observed_steps: NDArray[np.int64] = np.empty(0, np.int64)

    def add(self, table: StepTable) -> None:
        self._steps = _with_latest(self._steps, table.steps)
        self._ends = _with_latest(self._ends, table.ends)
        self._durations = _with_latest(self._durations, table.durations)

    def note_observed(self, steps: NDArray[np.int64]) -> None:
        self._observed_steps = _with_latest(self._observed_steps, steps)

    def steps_longer_than(self, duration_ns: float) -> set[int]:
        return set(self._steps[self._durations > duration_ns].tolist())

    def beginning_of(self, change: PaceChange) -> tuple[int, int]:
        """Return the first step of a slowdown, and the time at which that began.

        It lies after the last observed step at the old pace, and no later than the first at the new one.
        """
        index = max(len(self._observed_steps) - change.steps, 0)
        first_slower_step = self._observed_steps[min(index, len(self._observed_steps) - 1)]
        last_faster_step = self._observed_steps[index - 1] if index else first_slower_step - 1
        between = np.flatnonzero((self._steps > last_faster_step) & (self._steps <= first_slower_step))
        first = 0
        if len(between):
            first = int(between[_index_of_change(self._durations[between[:-1]] > change.middle_ns)])
        return int(self._steps[first]), int(self._ends[first] - self._durations[first])


class _StalledStep(NamedTuple):
    """A slow step that has been added to the stall with this key."""

    key: str
    step: int
    extra_ns: float


class SlowSteps:
    """Notes one rank's slow steps, stalls and slowdowns in its record."""

    def __init__(
        self,
        job: JobDescription,
        tally: Tally,
        pace: NormalPace,
        sample_log: SampleLog,
        own_extra_ns: Callable[[range], float | None],
        send: Callable[[Message], object],
    ) -> None:
        """`own_extra_ns` returns how much more work of its own the rank has in some steps than usual.

        That is only known on a GPU with other ranks. Otherwise it returns None.
        """
        self.serves_requests = False
        """The thread has been seen idle, so a long step may be nothing but a wait for work."""
        self.disturbed_steps = range(0)
        """The monitor itself held these up for a moment."""
        self._job = job
        self._tally = tally
        self._record = tally.record
        self._pace = pace
        self._sample_log = sample_log
        self._own_extra_ns = own_extra_ns
        self._send = send
        self._logged_places: set[str] = set()
        self._shares_before_slowdown: dict[NamedStack, float] = {}
        self._dates = _StepDates()
        self._stalled_steps: deque[_StalledStep] = deque(maxlen=_REVOCABLE_SLOW_STEPS)

    def note_slow_steps(self, table: StepTable, is_counted: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Note the slow steps in the record, and return for each step whether it is slow.

        Steps that were long only for want of a request, or through the monitor, are taken out of `is_counted`.
        """
        self._dates.add(table)
        normal_ns = self._pace.normal_ns
        slow_ns = self._pace.slow_ns
        if normal_ns is None or slow_ns is None:
            return np.zeros(len(is_counted), bool)
        is_slow = is_counted & (table.durations > slow_ns)
        indexes = np.flatnonzero(is_slow).tolist()
        if not indexes:
            return is_slow

        extra_ns_by_step = {int(table.steps[index]): float(table.durations[index] - normal_ns) for index in indexes}
        blamed = self._sample_log.blame(extra_ns_by_step, normal_ns)
        for index, (step, extra_ns) in zip(indexes, extra_ns_by_step.items(), strict=False):
            extra_by_stack = blamed.get(step, {})
            stack = max(extra_by_stack, key=extra_by_stack.__getitem__, default=None)
            gc_ns = table.timers.get("gc", {}).get(step, 0)
            if self._is_excused(step, extra_ns, stack, gc_ns):
                is_slow[index] = False
                is_counted[index] = False
            else:
                self._note_slow_step(step, extra_ns, normal_ns, stack, extra_by_stack, gc_ns)
        return is_slow

    def note_slowdown(self, table: StepTable, is_counted: NDArray[np.bool_]) -> bool:
        """Let the pace learn from the steps that count. If they show a slowdown, note it and return True."""
        self._dates.note_observed(table.steps[is_counted])
        change = self._pace.observe(table.durations[is_counted])
        if change is None:
            return False
        step, began_ns = self._dates.beginning_of(change)
        slowdown = Slowdown(step, self._job.unix_seconds(began_ns), change.before_ns / 1e3, change.after_ns / 1e3)
        self._shares_before_slowdown = self._shares_at_pace(range(step), slowdown.before_us)
        stack = self._locate_slowdown(slowdown, is_new=True)
        is_idle = stack.activity == "idle" if stack else self.serves_requests
        if is_idle:
            return False

        self._record.slowdowns = [*self._record.slowdowns, slowdown][-_MAX_SLOWDOWNS:]
        self._take_out_of_stalls(step, change)
        if not slowdown.only_waited:
            paces = f"from {change.before_ns / 1e6:.1f} ms to {change.after_ns / 1e6:.1f} ms"
            predicate = f"have slowed {paces}, as of step {step}."
            if slowdown.where:
                predicate += f" Most of that is at {slowdown.where}."
            self._warn(f"steps {predicate}")
            self._send(News("slowdown", step, f"Steps {predicate}", slowdown.where))
        return True

    def review_slowdown(self, kept_steps: list[KeptStep]) -> None:
        """Look at the latest slowdown again: more samples have come since, and the old pace may be back."""
        if not self._record.slowdowns:
            return
        slowdown = self._record.slowdowns[-1]
        latest = [kept for kept in kept_steps if kept.is_counted][-_RECOVERY_STEPS:]
        if slowdown.ended_step is not None or not latest:
            return
        middle_ns = (slowdown.before_us + slowdown.after_us) / 2 * 1e3
        if median(kept.duration_ns for kept in latest) < middle_ns:
            slower = [kept.step for kept in kept_steps if kept.duration_ns > middle_ns and kept.step < latest[0].step]
            slowdown.ended_step = max([slowdown.step, *slower]) + 1
        else:
            self._locate_slowdown(slowdown, is_new=False)

    def _locate_slowdown(self, slowdown: Slowdown, is_new: bool) -> NamedStack | None:
        """Fill in the line that grew most and whether the rank only waited. Return that line's stack."""
        shares = self._shares_at_pace(range(slowdown.step, _END_OF_STEPS), slowdown.after_us)
        growth_us = {
            stack: share * slowdown.after_us - self._shares_before_slowdown.get(stack, 0) * slowdown.before_us
            for stack, share in shares.items()
        }
        stack = max(growth_us, key=growth_us.__getitem__, default=None)
        extra_us = slowdown.after_us - slowdown.before_us
        # The steps from before it are only kept for a while, so on a GPU the first answer stands.
        if is_new or self._own_extra_ns(range(0)) is None:
            slowdown.only_waited = self._only_waited(stack, range(slowdown.step, _END_OF_STEPS), extra_us * 1e3)
        if stack:
            slowdown.where = stack.spot.where
            slowdown.location = stack.spot.location
            slowdown.grew_us = min(growth_us[stack], extra_us)
        return stack

    def _shares_at_pace(self, steps: range, pace_us: float) -> dict[NamedStack, float]:
        """Return each stack's share of those steps, without the far longer ones, such as those with a validation."""
        long_steps = self._dates.steps_longer_than(self._job.monitor.slow_factor * pace_us * 1e3)
        samples = self._sample_log.samples
        return time_shares(sample for sample in samples if sample.step in steps and sample.step not in long_steps)

    def _is_excused(self, step: int, extra_ns: float, stack: NamedStack | None, gc_ns: int) -> bool:
        """Return whether a step was long only for want of a request, or because the monitor held it up."""
        if step in self.disturbed_steps and extra_ns < _MAX_DISTURBANCE_NS:
            return True
        if stack:
            return stack.activity == "idle"
        return self.serves_requests and gc_ns < _CAUSE_SHARE * extra_ns

    def _only_waited(self, stack: NamedStack | None, steps: range, extra_ns: float) -> bool:
        """Return whether the extra time of those steps was a wait for other ranks."""
        activity = stack.activity if stack else None
        own_extra_ns = self._own_extra_ns(steps)
        if own_extra_ns is None:
            return activity == "peers"
        return own_extra_ns < _CAUSE_SHARE * extra_ns and activity not in ("compile", "checkpoint")

    def _note_slow_step(
        self,
        step: int,
        extra_ns: float,
        normal_ns: float,
        stack: NamedStack | None,
        extra_by_stack: dict[NamedStack, float],
        gc_ns: int,
    ) -> None:
        spot = stack.spot if stack else None
        line = spot.where if spot else None
        only_waited = self._only_waited(stack, range(step, step + 1), extra_ns)
        cause = None
        if stack and stack.activity == "compile":
            cause = COMPILE_STALL
        elif gc_ns > _CAUSE_SHARE * extra_ns:
            cause = GC_STALL
            only_waited = False
        slow_step = SlowStep(
            rank=self._record.rank,
            step=step,
            duration_us=(normal_ns + extra_ns) / 1e3,
            where=_cause_and_line(cause, line),
            normal_us=normal_ns / 1e3,
            gc_us=gc_ns / 1e3,
            stack=stack.frames if stack else [],
            only_waited=only_waited,
            location=spot.location if spot else None,
        )
        self._tally.add_slow_step(slow_step)

        stall_key = cause or (spot.function if spot else None)
        # Among several ranks, a step without a sample may have been a wait too.
        if only_waited or (stall_key is None and self._record.world_size > 1):
            return
        if stall_key:
            stall = self._add_to_stall(stall_key, slow_step, extra_ns, spot)
            if cause is None:
                _add_to_lines(stall, extra_by_stack, extra_ns)
                _move_to_costliest_line(stall, spot)
        times = f"took {(normal_ns + extra_ns) / 1e6:.0f} ms, where {normal_ns / 1e6:.1f} ms is normal"
        self._send(News("slow_step", step, f"Step {step} {times}: {slow_step.where}", line))
        if slow_step.where not in self._logged_places and len(self._logged_places) < _MAX_LOGGED_PLACES:
            self._logged_places.add(slow_step.where)
            self._warn(f"step {step} {times}: {slow_step.where}")

    def _add_to_stall(self, key: str, slow_step: SlowStep, extra_ns: float, spot: Spot | None) -> Stall:
        """Add a slow step to the stall of its function or its cause. A new stall gets this step's place."""
        stalls = self._record.stalls
        if key not in stalls:
            if len(stalls) >= _MAX_STALLS:
                # The cheapest of those seen longest ago makes room, so a new stall has time to add up.
                oldest = sorted(stalls, key=lambda name: stalls[name].steps[-1:])[:_OLDEST_STALLS]
                del stalls[min(oldest, key=lambda name: stalls[name].extra_us)]
            stalls[key] = Stall(spot.where, list(spot.callers), location=spot.location) if spot else Stall(None, [])
        stall = stalls[key]
        stall.count += 1
        stall.extra_us += extra_ns / 1e3
        stall.steps = [*stall.steps, slow_step.step][-_MAX_STEPS_OF_A_STALL:]
        self._stalled_steps.append(_StalledStep(key, slow_step.step, extra_ns))
        return stall

    def _take_out_of_stalls(self, first_step: int, change: PaceChange) -> None:
        """Take the first steps of a slowdown out of their stalls. They were slow only until they became the normal."""
        max_extra_ns = self._job.monitor.slow_factor * change.after_ns - change.before_ns
        stalls = self._record.stalls
        for key, step, extra_ns in self._stalled_steps:
            stall = stalls.get(key)
            if stall is None or step < first_step or extra_ns > max_extra_ns:
                continue
            stall.count -= 1
            stall.extra_us -= extra_ns / 1e3
            stall.steps = [other for other in stall.steps if other != step]
            if stall.count <= 0:
                del stalls[key]
        self._stalled_steps.clear()

    def _warn(self, text: str) -> None:
        self._send(LogLine(logging.WARNING, with_rank_prefix(self._job.rank, self._job.world_size, text)))


def _move_to_costliest_line(stall: Stall, spot: Spot | None) -> None:
    if spot and stall.lines and stall.lines[0].where == spot.where:
        stall.where = spot.where
        stall.stack = list(spot.callers)
        stall.location = spot.location


def _add_to_lines(stall: Stall, extra_by_stack: dict[NamedStack, float], extra_ns: float) -> None:
    """Share a slow step's extra time out among the lines of its stall, as its samples have it."""
    grown = {stack: time_ns for stack, time_ns in extra_by_stack.items() if time_ns > 0}
    sampled_ns = sum(grown.values())
    lines = {line.where: line for line in stall.lines}
    for stack, time_ns in grown.items():
        spot = stack.spot
        line = lines.setdefault(spot.where, StallLine(spot.where, spot.function, 0))
        line.extra_us += round(time_ns / sampled_ns * extra_ns / 1e3)
    stall.lines = sorted(lines.values(), key=lambda line: -line.extra_us)[:_MAX_LINES_OF_A_STALL]


def _index_of_change(is_slower: NDArray[np.bool_]) -> int:
    """Return the index that best divides the steps into faster ones before it, and slower ones from it on."""
    votes = np.where(is_slower, 1, -1)
    return int(np.append(0, np.cumsum(votes)).argmin())


def _with_latest(earlier: NDArray[np.int64], latest: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([earlier, latest[-_DATED_STEPS:]])[-_DATED_STEPS:]


def _cause_and_line(cause: str | None, line: str | None) -> str:
    """Return the `where` of a slow step. `cause` is GC_STALL or COMPILE_STALL, if one of those made it."""
    if cause and line:
        return f"{cause}, at {line}"
    return cause or line or _NOT_SAMPLED


def _quantiles(values: NDArray[np.float64], *fractions: float) -> list[float]:
    # np.quantile would hold the GIL ten times as long.
    ordered = np.sort(values)
    return [float(ordered[int(fraction * len(ordered))]) for fraction in fractions]
