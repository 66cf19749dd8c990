"""What `profiler diff` answers: whether B is slower or faster than its baseline A, and why.

The two sides are captures or monitored runs, which diff_sides.py reduces to the same figures. The change of the step is
judged by an interval for the ratio of B's step to A's. The interval comes from how much the steps vary, and is then
widened for what the steps cannot show: that the machine itself may have been faster, slower or busier.

Two snapshots of the allocator have no steps. They are compared by their peaks, their parts and their holders.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from profiler.analysis.diff_sides import PlaceTime, Side, TimeByName, shares_of_step_kinds, side_of_capture, side_of_run
from profiler.analysis.findings.memory import PART_NAMES
from profiler.analysis.rank_summary import Memory, RankSummary
from profiler.analysis.summary import SCHEMA_VERSION, CaptureSummary, MonitoredRun
from profiler.common.errors import CannotTellError, ProfilerError
from profiler.common.statistics import MAX_ALIKE, student_t
from profiler.common.units import counted, duration, ranks_label, size

TRY_COMPARE = "To find out, let the jobs take turns: profiler compare --command ... --command ..."

_MIN_STEPS = 3
"""Fewer steps than this give no interval."""
_ENOUGH_STEPS = 10
"""With this many steps, a wide interval is put down to how much they vary, and not to their number."""
_TRIMMED_SHARE = 0.1
"""The share of steps left out at each end. One step that the machine held up must not hide a change in the others."""
_MIN_OUTLIER_EFFECT = 0.05
"""Steps count as far from the rest if they move the change by more than this share of A's usual step."""
_RISK = 0.05
"""The chance that an interval misses the true ratio."""
_MAX_DEGREES_OF_FREEDOM = 1000
_MAX_CORRELATION = 0.6
"""This limits how far the likeness of neighbouring steps can widen an interval."""

# The same job came out up to 1.63 times slower in a second process on a shared machine, and the scheduler can take
# some milliseconds from any one step. A change beyond both needs no statistics.
_MAX_NOISE_FACTOR = 2.0
_MAX_NOISE_US = 2000.0
_PROCESS_NOISE = 0.03
"""Two processes of one job differ by about this much even where their operators take the same time."""
_MIN_SHARE_OF_COMMON_WORK = 0.05
"""A piece of work must be this large for its own change to tell the machine's speed."""
_UNEVEN_SLOWING = 1.5
"""The machine slows work unevenly, so the bounds of its speed lie half as far again as the furthest piece of work."""
_MIN_LOAD_DIFFERENCE = 0.05
"""From this difference in the share of time without a core, the diff warns that the load differed."""
_MIN_RUNNING_SHARE = 0.01
"""A job is taken to have had a core for at least this share of its time, so that the ratio of two loads is finite."""

_MAX_STEP_KIND_DIFFERENCE = 0.01
"""By this much the shares of prefill or decode steps may differ between captures that can be compared."""
_RECORDING_OPTIONS = ("record_shapes", "with_memory", "with_stack", "with_cpu")
_MIN_NAMES = 5
"""Fewer operators and kernels than this cannot show that two captures are of different jobs."""
_MIN_SHARE_OF_COMMON_NAMES = 1 / 3
"""Captures that have less of their operators and kernels in common may be of different jobs."""

_MIN_EXPLAINING_SHARE = 0.25
"""The verdict names a cause that has this share of the step's change, and a place that has it of the cause's."""
_MAX_EXPLAINING_CAUSES = 2
_MIN_CHANGE_OF_CAUSE = 0.5
"""A place that only one side has counts if its cause changed by at least this share of the place's time."""

Outcome = Literal["slower", "faster", "no_difference", "too_few_steps", "cannot_tell"]


class Change(Struct, gc=False):
    """One row of a diff's table."""

    name: str
    before_us: float
    after_us: float
    change_us: float
    change_percent: float | None
    """None for something new."""


class Diff(Struct, kw_only=True):
    """Two captures or two monitored runs compared. `profiler diff --json` prints exactly this."""

    schema_version: int = SCHEMA_VERSION
    before: str
    after: str
    verdict: str
    outcome: Outcome
    """What the steps show of B.

    `too_few_steps` means too few for how much they vary. `cannot_tell` means that the machine may have been faster or
    slower.
    """
    step: Change
    """The change of the mean step."""
    usual_step: Change
    """The same without the slowest and the fastest tenth of the steps."""
    low_percent: float | None
    """With `high_percent`, the 95% interval of the usual step's change, or of the mean's if slow steps recur in B."""
    high_percent: float | None
    recurring_percent: float = 0.0
    """The change of the means without the slowest step of each, since one slow step may be chance."""
    step_counts: tuple[int, int]
    steps: list[Change]
    """The steps of the two sides, paired in order."""
    causes: list[Change]
    """The causes on the critical path."""
    places: list[Change]
    phases: list[Change]
    operators: list[Change]
    """Operators are compared by their self host time."""
    kernels: list[Change]
    warnings: list[str]
    unfit: list[str] = []
    """Those of the warnings with which a pass or a fail would mean nothing."""


class SizeChange(Struct):
    """One row of a table that compares memory."""

    name: str
    before_bytes: int
    after_bytes: int


class SnapshotDiff(Struct, kw_only=True):
    """Two snapshots of the allocator compared."""

    schema_version: int = SCHEMA_VERSION
    before: str
    after: str
    verdict: str
    peak: SizeChange
    reserved: SizeChange
    parts: list[SizeChange]
    holders: list[SizeChange]
    """The largest change comes first."""

    @property
    def change_percent(self) -> float:
        return 100 * (self.peak.after_bytes - self.peak.before_bytes) / (self.peak.before_bytes or 1)


class Interval(NamedTuple):
    """Bounds of the ratio of a time in B to that time in A."""

    low: float
    high: float


def diff_captures(before: CaptureSummary, after: CaptureSummary) -> Diff:
    """Compare two captures. Raise ProfilerError if they have nothing to compare."""
    captures = {"A": before, "B": after}
    for label, capture in captures.items():
        if not any(rank.event_count for rank in capture.ranks):
            raise ProfilerError(f"{label} holds no trace with a timeline. Give a trace file or a capture folder.")
    if bool(before.ranks[0].steps) != bool(after.ranks[0].steps):
        raise ProfilerError(
            "Only one of the two has step marks, so they have no step to compare. Capture both the same way."
        )

    unfit = []
    for label, capture in captures.items():
        if any(rank.is_cut for rank in capture.ranks):
            unfit.append(f"A trace of {label} is cut short, so its steps may lack work. Capture it again.")
    if _step_kinds_differ(before, after):
        unfit.append(
            "The two have different shares of prefill and decode steps, so their mean steps differ for that alone. "
            "Capture the same requests in both."
        )
    warnings = _recording_warnings(before.ranks[0], after.ranks[0])
    diff = _diff_sides(side_of_capture(before), side_of_capture(after))
    return replace(diff, warnings=unfit + warnings + diff.warnings, unfit=unfit + diff.unfit)


def diff_runs(before: MonitoredRun, after: MonitoredRun) -> Diff:
    """Compare two monitored runs. Raise CannotTellError if one of them is too short."""
    old = side_of_run(before)
    new = side_of_run(after)
    for label, side in (("A", old), ("B", new)):
        if not side.steps:
            raise CannotTellError(f"The monitor of {label} has no steps after its first ten. Run it for longer.")
    return _diff_sides(old, new)


def latest_snapshot(captures: list[CaptureSummary]) -> CaptureSummary | None:
    """Return the latest of these that is a snapshot of the allocator, which has memory but no events."""
    for capture in reversed(captures):
        if any(rank.memory and not rank.event_count for rank in capture.ranks):
            return capture
    return None


def diff_snapshots(before: CaptureSummary, after: CaptureSummary) -> SnapshotDiff:
    """Compare two snapshots of the allocator, by the first device of the first rank."""
    old = before.ranks[0].memory[0]
    new = after.ranks[0].memory[0]
    holders = _size_changes(_bytes_by_holder(old), _bytes_by_holder(new))
    return SnapshotDiff(
        before=before.name,
        after=after.name,
        verdict=_snapshot_verdict(old.peak_bytes, new.peak_bytes, holders),
        peak=SizeChange("allocated", old.peak_bytes, new.peak_bytes),
        reserved=SizeChange("reserved", old.peak_reserved_bytes, new.peak_reserved_bytes),
        parts=_size_changes(_bytes_by_part(old), _bytes_by_part(new)),
        holders=holders,
    )


def ratio_interval(before: Sequence[float], after: Sequence[float], trimmed: float = _TRIMMED_SHARE) -> Interval | None:
    """Return Yuen's 95% interval for the ratio of the usual steps, or None if there are too few steps.

    The steps must be in the order in which they ran.
    """
    if min(len(before), len(after)) < _MIN_STEPS or min(_usual_step(before), _usual_step(after)) <= 0:
        return None
    old = _estimate_step(before, trimmed)
    new = _estimate_step(after, trimmed)
    variance = old.relative_variance + new.relative_variance
    # This is Welch's approximation of the degrees of freedom.
    weighted_squares = sum(side.relative_variance**2 / side.degrees_of_freedom for side in (old, new))
    degrees_of_freedom = round(variance**2 / (weighted_squares or 1))
    t = student_t(min(max(degrees_of_freedom, 1), _MAX_DEGREES_OF_FREEDOM), risk=_RISK)
    ratio = new.mean / old.mean
    margin = math.exp(t * math.sqrt(variance))
    return Interval(ratio / margin, ratio * margin)


# How far a difference between two sets of steps can be trusted


class _StepEstimate(NamedTuple):
    mean: float
    relative_variance: float
    """The variance of that mean, over its square."""
    degrees_of_freedom: int


class _Judgement(NamedTuple):
    """What the steps of two sides show."""

    mean_step: Change
    usual_step: Change
    outcome: Outcome
    low_percent: float | None
    high_percent: float | None
    has_outliers: bool
    slow_steps_recur: bool
    """If so, the outcome and its interval are those of the mean step, and not of the usual step."""


def _judge_steps(old: Side, new: Side) -> _Judgement:
    before = list(old.steps.values())
    after = list(new.steps.values())
    mean_step = _change("step", fmean(before), fmean(after))
    usual_step = _change("step", _usual_step(before), _usual_step(after))
    has_outliers = abs(mean_step.change_us - usual_step.change_us) > _MIN_OUTLIER_EFFECT * usual_step.before_us

    # Slow steps that recur are a slowdown too, although the usual step leaves them out.
    interval = ratio_interval(before, after)
    interval_of_means = ratio_interval(before, after, trimmed=0)
    slow_steps_recur = False
    if has_outliers and interval and interval_of_means and interval_of_means.low > max(interval.low, 1):
        slow_steps_recur = True
        interval = interval_of_means

    load = _load_factor(old, new)
    steps_alone_decide = _outcome(_widen_for_load(interval, load)) != "too_few_steps"
    if interval:
        interval = _widen_for_machine(interval, _machine_speed(old.work, new.work))
    if not interval or interval.low <= 1 <= interval.high:
        interval = _interval_beyond_noise(before, after) or interval
    interval = _widen_for_load(interval, load)

    outcome = _outcome(interval)
    if outcome == "too_few_steps" and steps_alone_decide:
        outcome = "cannot_tell"
    return _Judgement(
        mean_step=mean_step,
        usual_step=usual_step,
        outcome=outcome,
        low_percent=_percent_of_ratio(interval.low) if interval else None,
        high_percent=_percent_of_ratio(interval.high) if interval else None,
        has_outliers=has_outliers,
        slow_steps_recur=slow_steps_recur,
    )


def _outcome(interval: Interval | None) -> Outcome:
    if interval is None:
        return "too_few_steps"
    if interval.low > 1:
        return "slower"
    if interval.high < 1:
        return "faster"
    if interval.low >= 1 - MAX_ALIKE and interval.high <= 1 + MAX_ALIKE:
        return "no_difference"
    return "too_few_steps"


def _percent_of_ratio(ratio: float) -> float:
    return round((ratio - 1) * 100, 3) + 0.0  # The sum turns -0.0 into 0.0.


def _usual_step(times: Sequence[float], trimmed: float = _TRIMMED_SHARE) -> float:
    """Return the mean without that share of the slowest steps and of the fastest."""
    cut = int(len(times) * trimmed)
    return float(np.sort(times)[cut : len(times) - cut].mean())


def _estimate_step(times: Sequence[float], trimmed: float) -> _StepEstimate:
    ordered = np.sort(times)
    cut = int(len(times) * trimmed)
    kept = len(times) - 2 * cut
    mean = _usual_step(times, trimmed)
    clipped = np.clip(times, ordered[cut], ordered[-1 - cut])
    deviations = (clipped - clipped.mean()) / mean
    sum_of_squares = float(deviations @ deviations)
    # A machine is slow for many steps in a row, and those say less than as many steps that are independent.
    correlation = float(deviations[1:] @ deviations[:-1]) / (sum_of_squares or 1)
    correlation = min(max(correlation, 0), _MAX_CORRELATION)
    variance = sum_of_squares / (kept * (kept - 1)) * (1 + correlation) / (1 - correlation)
    return _StepEstimate(mean, variance, kept - 1)


def _machine_speed(before: Mapping[Hashable, float], after: Mapping[Hashable, float]) -> Interval:
    """Return bounds of the factor by which the machine alone may have changed a time between two runs.

    Each side has the times of its pieces of work. The pieces that both have show how the machine's speed differed.
    It may have slowed other work by more, so the bounds lie further out than those pieces.
    """
    common_work = []
    for key in before.keys() & after.keys():
        old_us = before[key]
        new_us = after[key]
        # A piece that has changed by more than any machine does has been changed by the user.
        if old_us > 0 and new_us > 0 and 1 / _MAX_NOISE_FACTOR < new_us / old_us < _MAX_NOISE_FACTOR:
            common_work.append((old_us, new_us))
    if not common_work:
        return Interval(1 / _MAX_NOISE_FACTOR, _MAX_NOISE_FACTOR)

    old_total_us = sum(old_us for old_us, _ in common_work)
    new_total_us = sum(new_us for _, new_us in common_work)
    ratios = [1, new_total_us / old_total_us]
    for old_us, new_us in common_work:
        if old_us >= _MIN_SHARE_OF_COMMON_WORK * old_total_us:
            ratios.append(new_us / old_us)
    low = min(ratios) ** _UNEVEN_SLOWING
    high = max(ratios) ** _UNEVEN_SLOWING
    return Interval(max(low, 1 / _MAX_NOISE_FACTOR), min(high, _MAX_NOISE_FACTOR))


def _widen_for_machine(interval: Interval, speed: Interval) -> Interval:
    """Allow for how two processes and two minutes differ, which the steps of one process cannot show."""
    log_low = math.log(interval.low)
    log_high = math.log(interval.high)
    middle = (log_low + log_high) / 2
    margin = math.hypot((log_high - log_low) / 2, _PROCESS_NOISE)
    return Interval(math.exp(middle - margin) / speed.high, math.exp(middle + margin) / speed.low)


def _load_factor(old: Side, new: Side) -> float:
    """Return the factor by which time without a core may have lengthened B's step, through no fault of the code."""
    if old.starved_share is None or new.starved_share is None:
        return 1.0
    return max(1 - old.starved_share, _MIN_RUNNING_SHARE) / max(1 - new.starved_share, _MIN_RUNNING_SHARE)


def _widen_for_load(interval: Interval | None, load: float) -> Interval | None:
    if interval is None:
        return None
    return Interval(interval.low / max(load, 1), interval.high / min(load, 1))


def _interval_beyond_noise(before: Sequence[float], after: Sequence[float]) -> Interval | None:
    """Return bounds of the ratio, if all steps of one side are far from all of the other. One step of each will do."""
    if min(*before, *after) <= 0:
        return None
    low = (min(after) - _MAX_NOISE_US) / max(before) / _MAX_NOISE_FACTOR
    if low > 1:
        return Interval(low, max(after) / min(before) * _MAX_NOISE_FACTOR)
    if min(before) > max(after):
        reverse = _interval_beyond_noise(after, before)
        if reverse:
            return Interval(1 / reverse.high, 1 / reverse.low)
    return None


# The tables


def _diff_sides(old: Side, new: Side) -> Diff:
    judgement = _judge_steps(old, new)
    step_counts = (old.step_count, new.step_count)
    place_by_name = old.places | new.places
    causes = _largest_first(_changes(old.causes, new.causes))
    places = _largest_first(_changes(old.place_times, new.place_times))
    places = _trusted_places(places, causes, place_by_name)
    phases = _changes(old.phases, new.phases)

    verdict = _verdict(judgement, step_counts) + _remark_on_outliers(judgement)
    if judgement.outcome in ("slower", "faster"):
        verdict += _explanation(judgement.mean_step, causes or phases, places, place_by_name)

    unfit = _rank_warnings(old, new)
    without_slowest = _change("step", _mean_without_slowest(old), _mean_without_slowest(new))
    return Diff(
        before=old.name,
        after=new.name,
        verdict=verdict,
        outcome=judgement.outcome,
        step=judgement.mean_step,
        usual_step=judgement.usual_step,
        low_percent=judgement.low_percent,
        high_percent=judgement.high_percent,
        recurring_percent=without_slowest.change_percent or 0,
        step_counts=step_counts,
        steps=_paired_steps(old, new),
        causes=causes,
        places=places,
        phases=phases,
        operators=_largest_first(_changes(old.operators, new.operators)),
        kernels=_largest_first(_changes(old.kernels, new.kernels)),
        warnings=unfit + _load_warnings(old, new),
        unfit=unfit,
    )


def _change(name: str, before_us: float, after_us: float) -> Change:
    percent = round((after_us - before_us) / before_us * 100, 3) if before_us else None
    return Change(name, round(before_us, 3), round(after_us, 3), round(after_us - before_us, 3), percent)


def _changes(old: TimeByName, new: TimeByName) -> list[Change]:
    return [_change(name, old.get(name, 0.0), new.get(name, 0.0)) for name in old | new]


def _largest_first(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: -abs(change.change_us))


def _mean_without_slowest(side: Side) -> float:
    times = sorted(side.steps.values())
    return fmean(times[:-1] or times)


def _paired_steps(old: Side, new: Side) -> list[Change]:
    changes = []
    for old_step, new_step in zip(old.steps, new.steps, strict=False):
        name = f"step {old_step}" if old_step == new_step else f"step {old_step} / {new_step}"
        changes.append(_change(name, old.steps[old_step], new.steps[new_step]))
    return changes


def _trusted_places(places: list[Change], causes: list[Change], place_by_name: dict[str, PlaceTime]) -> list[Change]:
    """Leave out the places that one side lacks, unless their cause changed too. They may only have got no sample."""
    change_of_cause = {cause.name: cause.change_us for cause in causes}
    trusted = []
    for place in places:
        is_on_one_side = bool(place.before_us) != bool(place.after_us)
        cause_change_us = change_of_cause.get(place_by_name[place.name].cause, 0)
        if not is_on_one_side or cause_change_us / place.change_us >= _MIN_CHANGE_OF_CAUSE:
            trusted.append(place)
    return trusted


# The verdict


def _verdict(judgement: _Judgement, step_counts: tuple[int, int]) -> str:
    if judgement.slow_steps_recur:
        step = judgement.mean_step
        times = f"the mean step takes {_both_times(step)}"
    else:
        step = judgement.usual_step
        times = f"the usual step takes {_both_times(step)}"
    low = judgement.low_percent
    high = judgement.high_percent
    if low is not None and high is not None:
        times += f" (95% interval of the change: {_signed_percent(low)} to {_signed_percent(high)})"

    outcome = judgement.outcome
    if outcome == "cannot_tell":
        return (
            f"Two single runs cannot tell whether B differs from A: {times}. The machine's own speed may have changed "
            f"by that much. {TRY_COMPARE}"
        )
    if outcome == "too_few_steps" and min(step_counts) >= _ENOUGH_STEPS and low is not None:
        return f"The steps vary too much to tell whether B differs from A: {times}. {TRY_COMPARE}"
    if outcome == "too_few_steps":
        return (
            f"There are too few steps to tell whether B differs from A: {times}. A has "
            f"{counted(step_counts[0], 'step')} and B has {step_counts[1]:,}. Capture about 20 of each."
        )
    if outcome == "no_difference":
        return f"The steps show no difference between A and B: {times}."
    return f"B is {abs(step.change_percent or 0):.1f}% {outcome} than A: {times}."


def _remark_on_outliers(judgement: _Judgement) -> str:
    if judgement.slow_steps_recur:
        return f" That comes from slow steps that recur: the usual step takes {_both_times(judgement.usual_step)}."
    if judgement.has_outliers:
        times = _both_times(judgement.mean_step)
        return f" A few steps are far from the rest, and with them the mean step takes {times}."
    return ""


def _explanation(step: Change, causes: list[Change], places: list[Change], place_by_name: dict[str, PlaceTime]) -> str:
    """Return the sentence that names the main causes of the step's change, each with its main place."""
    parts = []
    for cause in _main_parts_of(step, causes)[:_MAX_EXPLAINING_CAUSES]:
        direction = "more" if cause.change_us > 0 else "less"
        part = f"{duration(abs(cause.change_us))} {direction} in {cause.name}"
        places_of_cause = [place for place in places if place_by_name[place.name].cause == cause.name]
        main_places = _main_parts_of(cause, places_of_cause)
        if main_places:
            part += f", at {place_by_name[main_places[0].name].where}"
        parts.append(part)
    return f" B spends {', and '.join(parts)}." if parts else ""


def _main_parts_of(whole: Change, parts: list[Change]) -> list[Change]:
    """Return the parts that explain much of the whole's change, largest first."""
    if not whole.change_us:
        return []
    return _largest_first([part for part in parts if part.change_us / whole.change_us >= _MIN_EXPLAINING_SHARE])


def _both_times(change: Change) -> str:
    return f"{duration(change.before_us)} in A and {duration(change.after_us)} in B"


def _signed_percent(percent: float) -> str:
    return f"{round(percent, 1) + 0.0:+.1f}%"  # The sum turns -0.0 into 0.0.


# The warnings


def _step_kinds_differ(before: CaptureSummary, after: CaptureSummary) -> bool:
    old = shares_of_step_kinds(before)
    new = shares_of_step_kinds(after)
    return any(abs(old.get(kind, 0) - new.get(kind, 0)) > _MAX_STEP_KIND_DIFFERENCE for kind in old | new)


def _recording_warnings(old: RankSummary, new: RankSummary) -> list[str]:
    """Warn if the two were recorded in different ways, on different devices, or perhaps of different jobs."""
    warnings = []
    options_differ = any(old.options.get(option) != new.options.get(option) for option in _RECORDING_OPTIONS)
    if old.options and new.options and options_differ:
        warnings.append("The two were recorded at different levels, and a higher level slows the step by itself.")
    if old.device_name != new.device_name:
        warnings.append(f"A ran on {old.device_name or 'the CPU'}, and B on {new.device_name or 'the CPU'}.")

    old_names = _operator_and_kernel_names(old)
    new_names = _operator_and_kernel_names(new)
    if min(len(old_names), len(new_names)) >= _MIN_NAMES:
        common_share = len(old_names & new_names) / len(old_names | new_names)
        if common_share < _MIN_SHARE_OF_COMMON_NAMES:
            warnings.append("The two have few operators and kernels in common. They may be different jobs.")
    return warnings


def _operator_and_kernel_names(rank: RankSummary) -> set[str]:
    return {operator.name for operator in rank.operators} | {kernel.name for kernel in rank.kernels}


def _rank_warnings(old: Side, new: Side) -> list[str]:
    warnings = []
    for label, side in (("A", old), ("B", new)):
        if side.missing_ranks:
            warnings.append(f"{label} lacks {ranks_label(side.missing_ranks).lower()}, which may be the slow one.")
    if old.ranks != new.ranks:
        warnings.append(f"A has {ranks_label(old.ranks).lower()}, and B has {ranks_label(new.ranks).lower()}.")
    return warnings


def _load_warnings(old: Side, new: Side) -> list[str]:
    if old.starved_share is None or new.starved_share is None:
        return []
    if abs(new.starved_share - old.starved_share) < _MIN_LOAD_DIFFERENCE:
        return []
    return [
        f"The machine's load differed: the job was ready to run but had no core for {old.starved_share:.0%} of A and "
        f"{new.starved_share:.0%} of B. The interval is widened by that much."
    ]


# Snapshots of the allocator


def _snapshot_verdict(old_bytes: int, new_bytes: int, holders: list[SizeChange]) -> str:
    if new_bytes == old_bytes:
        verdict = f"Both peak at {size(old_bytes)}."
    else:
        difference = size(abs(new_bytes - old_bytes))
        direction = "higher" if new_bytes > old_bytes else "lower"
        verdict = f"B peaks at {size(new_bytes)}, which is {difference} {direction} than A's {size(old_bytes)}."
    if holders:
        largest = holders[0]
        verdict += (
            f" The largest change is {largest.name}, from {size(largest.before_bytes)} to {size(largest.after_bytes)}."
        )
    return verdict


def _bytes_by_part(memory: Memory) -> Counter[str]:
    totals: Counter[str] = Counter()
    for holder in memory.holders:
        totals[PART_NAMES[holder.part or "other"]] += holder.bytes
    return totals


def _bytes_by_holder(memory: Memory) -> Counter[str]:
    totals: Counter[str] = Counter()
    for holder in memory.holders:
        totals[holder.where or holder.operator] += holder.bytes
    return totals


def _size_changes(old: Counter[str], new: Counter[str]) -> list[SizeChange]:
    """Return what has changed, largest change first."""
    changes = [SizeChange(name, old[name], new[name]) for name in sorted(old | new) if old[name] != new[name]]
    return sorted(changes, key=lambda change: -abs(change.after_bytes - change.before_bytes))
