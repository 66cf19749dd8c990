"""What a capture or a monitored run is compared by. All times are for one step on one rank."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import fmean, median

from profiler.analysis.causes import on_path
from profiler.analysis.rank_summary import PHASES, RankSummary
from profiler.analysis.summary import CaptureSummary, MonitoredRun

# A run's first steps are start-up, and the two after a capture hold its export.
_FIRST_STEPS, _STEPS_AFTER_CAPTURE = 10, 2


@dataclass
class Side:
    name: str
    steps: dict[int, float]
    """By number. For a long run, each is the mean of a stretch that begins there."""
    times: dict[str, dict[str, float]]
    """For each table of a diff, by name."""
    wheres: dict[str, str] = field(default_factory=dict)
    """The line of each place."""
    starved_share: float | None = None
    ranks: list[int] = field(default_factory=list)
    step_count: int = 0
    missing_ranks: list[int] = field(default_factory=list)
    work: dict[object, float] = field(default_factory=dict)
    """Times by what tells a piece of work from another, such as an operator with its number of calls and its shapes."""


def side_of_capture(capture: CaptureSummary) -> Side:
    causes: defaultdict[str, float] = defaultdict(float)
    for part in capture.critical_path:
        causes[part.cause] += part.time_us
    # Edits move lines, so places are told apart by their functions. A wait for another rank is no cause.
    places, wheres = dict[str, float](), dict[str, str]()
    for rank in capture.ranks:
        for cause, found in rank.places.items():
            for place in found if cause != "communication" else ():
                name = f"{on_path(cause)} at {place.function}"
                if place.time_us > places.get(name, 0):
                    places[name], wheres[name] = place.time_us, place.where
    times = {
        "causes": dict(causes),
        "places": places,
        "phases": _mean_by_name(capture, lambda rank: [(phase, rank.breakdown.of(phase)) for phase in PHASES]),
        "operators": _mean_by_name(capture, lambda rank: [(one.name, one.step_self_host_us) for one in rank.operators]),
        "kernels": _mean_by_name(capture, lambda rank: [(one.name, one.step_us) for one in rank.kernels]),
    }
    by_step = defaultdict(list)
    for rank in capture.ranks:
        for number, time in step_lengths(rank).items():
            by_step[number].append(time)
    steps = {number: fmean(by_step[number]) for number in sorted(by_step)}
    starved = [rank.starved_share or 0 for rank in capture.ranks if rank.run]
    numbers = [rank.number for rank in capture.ranks]
    missing = sorted({*capture.missing_ranks, *(bad.rank for bad in capture.unreadable if bad.rank is not None)})
    starved_share = median(starved) if starved else None
    return Side(capture.name, steps, times, wheres, starved_share, numbers, len(steps), missing, _work(capture))


def _work(capture: CaptureSummary) -> dict[object, float]:
    work: defaultdict[object, float] = defaultdict(float)
    for rank in capture.ranks:
        shapes = defaultdict(set)
        for one in rank.shapes:
            shapes[one.name].add(one.shapes)
        for operator in rank.operators:
            if operator.name.startswith("aten::") and not operator.is_range:
                work[operator.name, operator.step_count, frozenset(shapes[operator.name])] += operator.step_self_host_us
        for kernel in rank.kernels:
            if kernel.kind != "communication":
                work[kernel.name, kernel.shapes] += kernel.step_us
    return dict(work)


def step_spans(rank: RankSummary) -> dict[int, tuple[float, float]]:
    """When each complete step begins and ends, with its device work."""
    if rank.skeleton and rank.steps:
        points = list(zip(rank.skeleton.kinds, rank.skeleton.refers_to, rank.skeleton.at_us, strict=True))
        begins = {number: at for kind, number, at in points if kind == "b"}
        return {number: (begins[number], at) for kind, number, at in points if kind == "e"}
    return {step.step: (step.start_us, step.start_us + step.duration_us) for step in rank.steps if step.complete}


def step_lengths(rank: RankSummary) -> dict[int, float]:
    """A trace without marks is one step."""
    lengths = {number: end - start for number, (start, end) in step_spans(rank).items()}
    return lengths or {0: rank.own_step_us or rank.step_us}


def side_of_run(run: MonitoredRun) -> Side:
    timers: defaultdict[str, float] = defaultdict(float)
    for rank in run.ranks:
        steps = max((timer.count for timer in rank.timers if timer.name == "step"), default=0)
        for timer in rank.timers if steps else ():
            if timer.name != "step":
                timers[timer.name] += timer.mean_us * timer.count / steps / len(run.ranks)
    rank = max(run.ranks, key=lambda rank: len(rank.stretches))
    left_out = [(start - 1, end + _STEPS_AFTER_CAPTURE) for start, end in rank.captures]
    left_out += [(first.first_step, first.first_step + _FIRST_STEPS) for first in rank.stretches[:1]]
    kept = [
        one
        for one in rank.stretches
        if one.steps and not any(one.first_step < end and start < one.first_step + one.steps for start, end in left_out)
    ]
    # The monitor cannot see whether a phase does the same work, so all but the waits are taken to.
    step_us = fmean(one.total_us / one.steps for one in kept) if kept else 0
    work: dict[object, float] = {name: timers[name] for name in ("forward", "backward", "optimizer") if name in timers}
    work = work or {"step": step_us - timers.get("data", 0)}
    return Side(
        run.name,
        {one.first_step: one.total_us / one.steps for one in kept},
        {"phases": dict(timers)},
        ranks=[rank.rank for rank in run.ranks],
        step_count=sum(one.steps for one in kept),
        missing_ranks=run.missing_ranks,
        work=work,
    )


def kinds_of_step(capture: CaptureSummary) -> dict[str | None, float]:
    """The share of each."""
    counts = Counter(step.kind for step in capture.ranks[0].steps if step.complete)
    return {kind: count / counts.total() for kind, count in counts.items()}


def _mean_by_name(
    capture: CaptureSummary, times: Callable[[RankSummary], Iterable[tuple[str, float]]]
) -> dict[str, float]:
    means: defaultdict[str, float] = defaultdict(float)
    for rank in capture.ranks:
        for name, time in times(rank):
            means[name] += time / len(capture.ranks)
    return dict(means)
