"""What got slower or faster between two captures or two monitored runs, and whether the steps show it."""

from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from profiler.analysis.diff_noise import between_runs, beyond_noise, machine_speed, ratio_interval, usual_step
from profiler.analysis.diff_sides import Side, kinds_of_step, side_of_capture, side_of_run
from profiler.analysis.summary import SCHEMA_VERSION, CaptureSummary, MonitoredRun
from profiler.errors import CannotTellError, ProfilerError
from profiler.figures import duration, ranks_label
from profiler.intervals import MOST_ALIKE
from profiler.plurals import counted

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
    return "no_difference" if low >= 1 - MOST_ALIKE and high <= 1 + MOST_ALIKE else "too_few_steps"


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
