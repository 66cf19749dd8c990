"""
Two snapshots of the allocator compared: their peaks, their parts and their holders.

What got slower or faster between two captures or two monitored runs, and whether the steps show it.

How far a difference between two sets of steps can be trusted.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from profiler.analysis.diff_sides import Side, kinds_of_step, side_of_capture, side_of_run
from profiler.analysis.findings.memory import PART_NAMES
from profiler.analysis.rank_summary import Memory
from profiler.analysis.summary import SCHEMA_VERSION, CaptureSummary, MonitoredRun
from profiler.common.errors import CannotTellError, ProfilerError
from profiler.common.statistics import MAX_ALIKE, student_t
from profiler.common.units import counted, duration, ranks_label, size

_MIN_STEPS = 3
# One step that the machine held up must not hide a change in all the others.
_TRIMMED_SHARE = 0.1
_MAX_CORRELATION = 0.6
# The same job came out up to 1.63 times slower in a second process on a shared machine, and the scheduler can take
# some milliseconds from any one step. A change beyond both needs no statistics.
_MAX_NOISE_FACTOR, _MAX_NOISE_US = 2.0, 2000.0
# Two processes of one job differ by about this much where even their operators take the same time.
_PROCESS_NOISE = 0.03
_MIN_SHARE_OF_YARDSTICK = 0.05


class _Estimate(NamedTuple):
    mean: float
    relative_variance: float
    freedom: int


def usual_step(times: Sequence[float], trimmed: float = _TRIMMED_SHARE) -> float:
    """The mean, without the slowest and the fastest tenth."""
    ordered, cut = np.sort(times), int(len(times) * trimmed)
    return float(ordered[cut : len(times) - cut].mean())


def ratio_interval(
    before: Sequence[float], after: Sequence[float], trimmed: float = _TRIMMED_SHARE
) -> tuple[float, float] | None:
    """Yuen's 95% interval for the ratio of the usual steps. None where there are too few. Steps come in their order."""
    if min(len(before), len(after)) < _MIN_STEPS or min(usual_step(before), usual_step(after)) <= 0:
        return None
    old, new = _estimate(before, trimmed), _estimate(after, trimmed)
    variance = old.relative_variance + new.relative_variance
    freedom = variance**2 / (sum(one.relative_variance**2 / one.freedom for one in (old, new)) or 1)
    t = student_t(min(max(round(freedom), 1), 1000), risk=0.05)
    ratio, margin = new.mean / old.mean, math.exp(t * math.sqrt(variance))
    return ratio / margin, ratio * margin


def between_runs(interval: tuple[float, float], speed: tuple[float, float]) -> tuple[float, float]:
    """The steps of one process cannot show how processes and minutes differ. `speed` is from `machine_speed`."""
    low, high = map(math.log, interval)
    middle, margin = (low + high) / 2, math.hypot((high - low) / 2, _PROCESS_NOISE)
    return math.exp(middle - margin) / speed[1], math.exp(middle + margin) / speed[0]


def machine_speed(before: Mapping[object, float], after: Mapping[object, float]) -> tuple[float, float]:
    """Bounds of the factor by which the machine alone may have changed a time between two runs.

    Each side has the times of its pieces of work. Those that both have are the yardstick. The machine slows them
    unevenly, and what is not among them perhaps by more, so the bounds lie half as far again as the furthest piece.
    """
    pairs = [(before[key], after[key]) for key in before.keys() & after.keys() if before[key] > 0 and after[key] > 0]
    # A piece that has changed by more than any machine does has been changed by the user.
    pairs = [(old, new) for old, new in pairs if 1 / _MAX_NOISE_FACTOR < new / old < _MAX_NOISE_FACTOR]
    if not pairs:
        return 1 / _MAX_NOISE_FACTOR, _MAX_NOISE_FACTOR
    whole = [sum(times) for times in zip(*pairs, strict=True)]
    large = [new / old for old, new in pairs if old >= _MIN_SHARE_OF_YARDSTICK * whole[0]]
    ratios = [ratio**1.5 for ratio in (1, whole[1] / whole[0], *large)]
    return max(min(ratios), 1 / _MAX_NOISE_FACTOR), min(max(ratios), _MAX_NOISE_FACTOR)


def beyond_noise(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """Bounds of the ratio, if every step of one side is far from every step of the other. One step of each will do."""
    if min(*before, *after) <= 0:
        return None
    low = (min(after) - _MAX_NOISE_US) / max(before) / _MAX_NOISE_FACTOR
    if low > 1:
        return low, max(after) / min(before) * _MAX_NOISE_FACTOR
    reverse = beyond_noise(after, before) if min(before) > max(after) else None
    return reverse and (1 / reverse[1], 1 / reverse[0])


def _estimate(times: Sequence[float], trimmed: float) -> _Estimate:
    ordered, cut = np.sort(times), int(len(times) * trimmed)
    kept, mean = len(times) - 2 * cut, usual_step(times, trimmed)
    clipped = np.clip(times, ordered[cut], ordered[-1 - cut])
    off = (clipped - clipped.mean()) / mean
    squares = float(off @ off)
    # A machine is slow for many steps in a row, and those say less than as many that are independent.
    correlation = min(max(float(off[1:] @ off[:-1]) / (squares or 1), 0), _MAX_CORRELATION)
    return _Estimate(mean, squares / (kept * (kept - 1)) * (1 + correlation) / (1 - correlation), kept - 1)


_TABLES = ("causes", "places", "phases", "operators", "kernels")
_LOAD_DIFFERS = _OUTLIERS_SHARE = 0.05
_FEW_STEPS, _FEW_NAMES = 10, 5
_EXPLAINING_SHARE = 0.25
TRY_COMPARE = "To find out, let the jobs take turns: profiler compare --command ... --command ..."


class Change(Struct, gc=False):
    name: str
    before_us: float
    after_us: float
    change_us: float
    change_percent: float | None
    """None for something new."""


class Diff(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    before: str
    after: str
    verdict: str
    outcome: str
    """What the steps show of B: `slower`, `faster`, `no_difference`, `too_few_steps` for how much they vary, or
    `cannot_tell` because the machine may have been faster or slower."""
    step: Change
    """Of the means."""
    usual_step: Change
    """Without the slowest and the fastest tenth of the steps."""
    low_percent: float | None
    """With `high_percent`, the 95% interval of the usual step's change, or of the mean's if slow steps recur in B."""
    high_percent: float | None
    recurring_percent: float = 0.0
    """The change of the means without the slowest step of each, since one slow step may be chance."""
    step_counts: tuple[int, int]
    steps: list[Change]
    """Paired in order."""
    causes: list[Change]
    """On the critical path."""
    places: list[Change]
    phases: list[Change]
    operators: list[Change]
    """By self host time."""
    kernels: list[Change]
    warnings: list[str]
    unfit: list[str] = []
    """Those of the warnings with which a pass or a fail would mean nothing."""


def diff_captures(before: CaptureSummary, after: CaptureSummary) -> Diff:
    """Raises ProfilerError if they have nothing to compare."""
    both = {"A": before, "B": after}
    for label, capture in both.items():
        if not any(rank.event_count for rank in capture.ranks):
            raise ProfilerError(f"{label} holds no trace with a timeline. Give a trace file or a capture folder.")
    if bool(before.ranks[0].steps) != bool(after.ranks[0].steps):
        raise ProfilerError(
            "Only one of the two has step marks, so they have no step to compare. Capture both the same way."
        )
    unfit = [
        f"A trace of {label} is cut short, so its steps may lack work. Capture it again."
        for label, capture in both.items()
        if any(rank.is_cut for rank in capture.ranks)
    ]
    old, new = kinds_of_step(before), kinds_of_step(after)
    if any(abs(old.get(kind, 0) - new.get(kind, 0)) > 0.01 for kind in old | new):
        unfit.append(
            "The two have different shares of prefill and decode steps, so their mean steps differ for that alone. "
            "Capture the same requests in both."
        )
    diff = _diff(side_of_capture(before), side_of_capture(after))
    return replace(diff, warnings=unfit + _unlike_recording(before, after) + diff.warnings, unfit=unfit + diff.unfit)


def diff_runs(before: MonitoredRun, after: MonitoredRun) -> Diff:
    sides = side_of_run(before), side_of_run(after)
    for label, side in zip("AB", sides, strict=True):
        if not side.steps:
            raise CannotTellError(f"The monitor of {label} has no steps after its first ten. Run it for longer.")
    return _diff(*sides)


def _unlike_recording(before: CaptureSummary, after: CaptureSummary) -> list[str]:
    old, new, warnings = before.ranks[0], after.ranks[0], []
    options = ("record_shapes", "with_memory", "with_stack", "with_cpu")
    if old.options and new.options and any(old.options.get(key) != new.options.get(key) for key in options):
        warnings.append("The two were recorded at different levels, and a higher level slows the step by itself.")
    if old.device_name != new.device_name:
        warnings.append(f"A ran on {old.device_name or 'the CPU'}, and B on {new.device_name or 'the CPU'}.")
    names = [{one.name for one in rank.operators} | {one.name for one in rank.kernels} for rank in (old, new)]
    if min(map(len, names)) >= _FEW_NAMES and len(names[0] & names[1]) < len(names[0] | names[1]) / 3:
        warnings.append("The two have few operators and kernels in common. They may be different jobs.")
    return warnings


def _diff(old: Side, new: Side) -> Diff:
    tables = {name: _changes(old.times.get(name, {}), new.times.get(name, {}), name != "phases") for name in _TABLES}
    tables["places"] = _trusted(tables["places"], tables["causes"])
    before, after = list(old.steps.values()), list(new.steps.values())
    mean, usual = _change("step", fmean(before), fmean(after)), _change("step", usual_step(before), usual_step(after))
    interval, warnings = ratio_interval(before, after), []
    has_outliers = abs(mean.change_us - usual.change_us) > _OUTLIERS_SHARE * usual.before_us
    # Slow steps that recur are a slowdown too, although the usual step leaves them out.
    of_means = ratio_interval(before, after, trimmed=0)
    by_mean = bool(has_outliers and interval and of_means and of_means[0] > max(interval[0], 1))
    interval = of_means if by_mean else interval
    # Time without a core lengthens a step by up to this factor, through no fault of the code.
    old_share, new_share = old.starved_share, new.starved_share
    load = 1.0 if old_share is None or new_share is None else max(1 - old_share, 0.01) / max(1 - new_share, 0.01)
    steps_tell = _outcome(_under_load(interval, load)) != "too_few_steps"
    interval = interval and between_runs(interval, machine_speed(old.work, new.work))
    if not interval or interval[0] <= 1 <= interval[1]:
        interval = beyond_noise(before, after) or interval
    interval = _under_load(interval, load)
    unfit = [
        f"{label} lacks {ranks_label(side.missing_ranks).lower()}, which may be the slow one."
        for label, side in (("A", old), ("B", new))
        if side.missing_ranks
    ]
    if old.ranks != new.ranks:
        unfit.append(f"A has {ranks_label(old.ranks).lower()}, and B has {ranks_label(new.ranks).lower()}.")
    if old_share is not None and new_share is not None and abs(new_share - old_share) >= _LOAD_DIFFERS:
        warnings.append(
            f"The machine's load differed: the job was ready to run but had no core for {old_share:.0%} of A and "
            f"{new_share:.0%} of B. The interval is widened by that much."
        )
    low, high = (round((ratio - 1) * 100, 3) + 0.0 for ratio in interval) if interval else (None, None)
    outcome = _outcome(interval)
    outcome = "cannot_tell" if outcome == "too_few_steps" and steps_tell else outcome
    judged = replace(mean, name="the mean step") if by_mean else replace(usual, name="the usual step")
    verdict = _verdict(outcome, judged, low, high, (old.step_count, new.step_count))
    if by_mean:
        verdict += f" That comes from slow steps that recur: the usual step takes {_in_both(usual)}."
    elif has_outliers:
        verdict += f" A few steps are far from the rest, and with them the mean step takes {_in_both(mean)}."
    if outcome in ("slower", "faster"):
        verdict += _explanation(mean, tables, old.wheres | new.wheres)
    pairs = zip(old.steps.items(), new.steps.items(), strict=False)
    return Diff(
        before=old.name,
        after=new.name,
        verdict=verdict,
        outcome=outcome,
        step=mean,
        usual_step=usual,
        low_percent=low,
        high_percent=high,
        recurring_percent=_change("step", *(fmean(sorted(one)[:-1] or one) for one in (before, after))).change_percent
        or 0,
        step_counts=(old.step_count, new.step_count),
        steps=[_change(f"step {a}" if a == b else f"step {a} / {b}", x, y) for (a, x), (b, y) in pairs],
        warnings=unfit + warnings,
        unfit=unfit,
        causes=tables["causes"],
        places=tables["places"],
        phases=tables["phases"],
        operators=tables["operators"],
        kernels=tables["kernels"],
    )


def _under_load(interval: tuple[float, float] | None, load: float) -> tuple[float, float] | None:
    return interval and (interval[0] / max(load, 1), interval[1] / min(load, 1))


def _outcome(interval: tuple[float, float] | None) -> str:
    if interval is None:
        return "too_few_steps"
    low, high = interval
    if low > 1 or high < 1:
        return "slower" if low > 1 else "faster"
    return "no_difference" if low >= 1 - MAX_ALIKE and high <= 1 + MAX_ALIKE else "too_few_steps"


def _in_both(change: Change) -> str:
    return f"{duration(change.before_us)} in A and {duration(change.after_us)} in B"


def _verdict(outcome: str, step: Change, low: float | None, high: float | None, counts: tuple[int, int]) -> str:
    times = f"{step.name} takes {_in_both(step)}"
    if low is not None:
        times += f" (95% interval of the change: {low:+.1f}% to {high:+.1f}%)".replace("-0.0%", "+0.0%")
    if outcome == "cannot_tell":
        return (
            f"Two single runs cannot tell whether B differs from A: {times}. The machine's own speed may have changed "
            f"by that much. {TRY_COMPARE}"
        )
    if outcome == "too_few_steps" and min(counts) >= _FEW_STEPS and low is not None:
        return f"The steps vary too much to tell whether B differs from A: {times}. {TRY_COMPARE}"
    if outcome == "too_few_steps":
        return (
            f"There are too few steps to tell whether B differs from A: {times}. A has "
            f"{counted(counts[0], 'step')} and B has {counts[1]:,}. Capture about 20 of each."
        )
    if outcome == "no_difference":
        return f"The steps show no difference between A and B: {times}."
    return f"B is {abs(step.change_percent or 0):.1f}% {outcome} than A: {times}."


def _trusted(places: list[Change], causes: list[Change]) -> list[Change]:
    """A place that one side lacks may only have got no sample there. It counts if its cause changed with it."""
    by_cause = {cause.name: cause.change_us for cause in causes}
    return [
        place
        for place in places
        if bool(place.before_us) == bool(place.after_us)
        or by_cause.get(place.name.partition(" ")[0], 0) / place.change_us >= 0.5
    ]


def _explanation(step: Change, tables: dict[str, list[Change]], wheres: dict[str, str]) -> str:
    def explaining(changes: list[Change], whole: float) -> list[Change]:
        found = [one for one in changes if whole and one.change_us / whole >= _EXPLAINING_SHARE]
        return sorted(found, key=lambda one: -abs(one.change_us))

    parts = []
    for cause in explaining(tables["causes"] or tables["phases"], step.change_us)[:2]:
        own = [place for place in tables["places"] if place.name.startswith(f"{cause.name} at ")]
        place = "".join(f", at {wheres[one.name]}" for one in explaining(own, cause.change_us)[:1])
        more = "more" if cause.change_us > 0 else "less"
        parts.append(f"{duration(abs(cause.change_us))} {more} in {cause.name}{place}")
    return f" B spends {', and '.join(parts)}." if parts else ""


def _changes(old: dict[str, float], new: dict[str, float], largest_first: bool) -> list[Change]:
    changes = [_change(name, old.get(name, 0.0), new.get(name, 0.0)) for name in old | new]
    return sorted(changes, key=lambda change: -abs(change.change_us)) if largest_first else changes


def _change(name: str, before: float, after: float) -> Change:
    percent = round((after - before) / before * 100, 3) if before else None
    return Change(name, round(before, 3), round(after, 3), round(after - before, 3), percent)


class SizeChange(Struct):
    name: str
    before_bytes: int
    after_bytes: int


class SnapshotDiff(Struct, kw_only=True):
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


def latest_snapshot(captures: list[CaptureSummary]) -> CaptureSummary | None:
    return next(
        (one for one in reversed(captures) if any(rank.memory and not rank.event_count for rank in one.ranks)), None
    )


def diff_snapshots(before: CaptureSummary, after: CaptureSummary) -> SnapshotDiff:
    old, new = before.ranks[0].memory[0], after.ranks[0].memory[0]
    (old_parts, old_holders), (new_parts, new_holders) = _sums(old), _sums(new)
    holders, change = _changes_of_snapshot_diff(old_holders, new_holders), new.peak_bytes - old.peak_bytes
    verdict = f"Both peak at {size(old.peak_bytes)}."
    if change:
        way = "higher" if change > 0 else "lower"
        verdict = (
            f"B peaks at {size(new.peak_bytes)}, which is {size(abs(change))} {way} than A's {size(old.peak_bytes)}."
        )
    if holders:
        first = holders[0]
        verdict += f" The largest change is {first.name}, from {size(first.before_bytes)} to {size(first.after_bytes)}."
    return SnapshotDiff(
        before=before.name,
        after=after.name,
        verdict=verdict,
        peak=SizeChange("allocated", old.peak_bytes, new.peak_bytes),
        reserved=SizeChange("reserved", old.peak_reserved_bytes, new.peak_reserved_bytes),
        parts=_changes_of_snapshot_diff(old_parts, new_parts),
        holders=holders,
    )


def _sums(memory: Memory) -> tuple[Counter[str], Counter[str]]:
    parts, holders = Counter[str](), Counter[str]()
    for holder in memory.holders:
        parts[PART_NAMES[holder.part or "other"]] += holder.bytes
        holders[holder.where or holder.operator] += holder.bytes
    return parts, holders


def _changes_of_snapshot_diff(old: Counter[str], new: Counter[str]) -> list[SizeChange]:
    changes = [SizeChange(name, old[name], new[name]) for name in sorted(old | new) if old[name] != new[name]]
    return sorted(changes, key=lambda one: -abs(one.after_bytes - one.before_bytes))
