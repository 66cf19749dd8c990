"""What got slower or faster between two captures. All times are for one step on one rank."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean

from msgspec import Struct

from profiler.analysis.summary import PHASES, SCHEMA_VERSION, CaptureSummary, RankSummary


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
    step: Change
    steps: list[Change]
    """Paired in order."""
    phases: list[Change]
    operators: list[Change]
    """By self host time."""
    kernels: list[Change]


def mean_times(capture: CaptureSummary) -> dict[str, dict[str, float]]:
    """What two captures are compared by."""
    return {
        "step": _mean_by_name(capture, lambda rank: [("step", rank.step_us)]),
        "phases": _mean_by_name(capture, lambda rank: [(phase, rank.breakdown.of(phase)) for phase in PHASES]),
        "operators": _mean_by_name(
            capture, lambda rank: [(item.name, item.step_self_host_us) for item in rank.operators]
        ),
        "kernels": _mean_by_name(capture, lambda rank: [(item.name, item.step_us) for item in rank.kernels]),
    }


def diff_captures(before: CaptureSummary, after: CaptureSummary) -> Diff:
    old, new = mean_times(before), mean_times(after)
    changes = {
        part: [_change(name, old[part].get(name, 0.0), new[part].get(name, 0.0)) for name in old[part] | new[part]]
        for part in old
    }
    for part in ("operators", "kernels"):
        changes[part].sort(key=lambda change: -abs(change.change_us))
    pairs = zip(_step_times(before).items(), _step_times(after).items(), strict=False)
    steps = [_change(f"step {a}" if a == b else f"step {a} / {b}", first, second) for (a, first), (b, second) in pairs]
    return Diff(
        before=before.name,
        after=after.name,
        step=changes["step"][0],
        steps=steps,
        phases=changes["phases"],
        operators=changes["operators"],
        kernels=changes["kernels"],
    )


def _mean_by_name(
    capture: CaptureSummary, times: Callable[[RankSummary], Iterable[tuple[str, float]]]
) -> dict[str, float]:
    means: defaultdict[str, float] = defaultdict(float)
    for rank in capture.ranks:
        for name, time in times(rank):
            means[name] += time / len(capture.ranks)
    return dict(means)


def _step_times(capture: CaptureSummary) -> dict[int, float]:
    times = defaultdict(list)
    for rank in capture.ranks:
        for step in rank.steps:
            if step.complete:
                times[step.step].append(step.duration_us)
    return {number: fmean(times[number]) for number in sorted(times)}


def _change(name: str, before: float, after: float) -> Change:
    percent = round((after - before) / before * 100, 3) if before else None
    return Change(name, round(before, 3), round(after, 3), round(after - before, 3), percent)
