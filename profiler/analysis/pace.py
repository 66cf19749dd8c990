"""The one step time of a monitored run, and how a capture of a few of its steps is weighed against it.

A capture has some ten steps. They may come from the job's warm-up or from a moment in which the machine was busy, and
they hold either none of a rollout or a validation, or far too much of one. The monitor has timed all steps. So its mean
is the answer's step time, and the capture only says what the time is made of.
"""

from collections.abc import Iterable
from statistics import median, median_low
from typing import NamedTuple

from profiler.analysis import thresholds
from profiler.records.monitor_record import Histogram, MonitorRecord

_MIN_TIMED_STEPS = 5
"""The mean of fewer steps says less than those that are timed around a capture."""
_MAX_DRIFT = 1 + thresholds.CORE_SPEED_NOISE
"""Steps that take more than this many times as long as the captured ones have other work in them."""


class RunPace(NamedTuple):
    step_us: float
    """The mean step, with its share of what comes between steps."""
    usual_us: float
    """The same without rollouts, validation, checkpoints and the first batches of epochs."""
    cycle_steps: frozenset[int] = frozenset()
    """The captured steps that have work between bursts."""


def pace_of_run(records: Iterable[MonitorRecord]) -> RunPace | None:
    """Return the pace of the first rank that has timed enough steps. After a lasting slowdown, it is the slower one."""
    for record in sorted(records, key=lambda record: record.rank):
        usual_us = _usual_step_us(record)
        if usual_us > 0:
            # Interludes are few, so those in the steps that do not count are needed for a true mean.
            all_steps = max(sum(stretch.steps for stretch in record.stretches), 1)
            cycle_steps = frozenset(record.cycle.captured_steps if record.cycle else ())
            return RunPace(usual_us + record.interlude_us / all_steps, usual_us, cycle_steps)
    return None


def _usual_step_us(record: MonitorRecord) -> float:
    """Return the mean step without its interludes, or 0 if the record cannot tell."""
    timer = record.timers.get("step", Histogram())
    if timer.count < _MIN_TIMED_STEPS:
        # A capture times so short a run better, unless there are interludes, which it cannot weigh.
        if not (record.interlude_us and record.stretches):
            return 0.0
        return median_low(stretch.total_us / stretch.steps for stretch in record.stretches)
    usual_us = (timer.total - record.counted_interlude_us) / timer.count
    if record.slowdowns and record.slowdowns[-1].ended_step is None:
        return max(usual_us, record.slowdowns[-1].after_us)
    return usual_us


class Weight(NamedTuple):
    """What a capture stands for in its run."""

    step_us: float
    """The step time of the answer."""
    captured_us: float
    """The mean of the captured steps, without what recording added."""
    factor: float = 1.0
    """This turns a time in the captured steps into one in the answer's step."""

    @property
    def uncaptured_us(self) -> float:
        """The part of the answer's step for which the capture does not stand."""
        return max(self.step_us - self.factor * self.captured_us, 0.0)


def weigh(pace: RunPace, captured_us: float, recorded_us: dict[int, float]) -> Weight:
    """Return the weight of a capture, which never lets its steps stand for more than the run has of them.

    `recorded_us` has the length of each of its steps, by number.
    """
    stands_for_us = pace.usual_us
    if cycle_share := _share_between_bursts(pace, recorded_us):
        # That work has the share which the monitor has measured, and not the one that it has in the capture.
        stands_for_us = min(pace.step_us, (pace.step_us - pace.usual_us) / cycle_share)
    if stands_for_us > _MAX_DRIFT * captured_us:
        stands_for_us = captured_us
    if stands_for_us > (1 - thresholds.RUN_TO_RUN_NOISE) * pace.step_us or stands_for_us <= 0:
        stands_for_us = pace.step_us
    return Weight(pace.step_us, captured_us, stands_for_us / captured_us)


def _share_between_bursts(pace: RunPace, recorded_us: dict[int, float]) -> float:
    """Return the share of the recorded time that is work between bursts of steps."""
    others_us = [step_us for step, step_us in recorded_us.items() if step not in pace.cycle_steps]
    # Recording slows all steps, so the other recorded ones are the better measure.
    usual_us = median(others_us) if others_us else pace.usual_us
    extra_us = sum(max(step_us - usual_us, 0) for step, step_us in recorded_us.items() if step in pace.cycle_steps)
    return extra_us / (sum(recorded_us.values()) or 1)
