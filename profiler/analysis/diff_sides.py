"""The figures by which a capture or a monitored run is compared with another. Times are for one step on one rank."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import NamedTuple

from profiler.analysis.causes import on_path
from profiler.analysis.rank_summary import PHASES, RankSummary
from profiler.analysis.summary import CaptureSummary, MonitoredRank, MonitoredRun
from profiler.records.monitor_record import Stretch

_STARTUP_STEPS = 10
"""A run's first steps are start-up, so they are not compared."""
_STEPS_AFTER_CAPTURE = 2
"""The steps after a capture hold its export, so they are not compared either."""

TimeByName = dict[str, float]


class PlaceTime(NamedTuple):
    """The time that one function has in one cause."""

    cause: str
    """The cause as the critical path names it."""
    where: str
    """The function's costliest line."""
    time_us: float


@dataclass(kw_only=True)
class Side:
    """One of the two things that a diff compares. Of the tables, a monitored run has only the phases."""

    name: str
    steps: dict[int, float]
    """The time of each step, by its number. In a long run, each is the mean of a stretch that begins there."""
    step_count: int
    ranks: list[int]
    missing_ranks: list[int]
    work: dict[Hashable, float]
    """Times by what tells a piece of work from another, such as an operator with its number of calls and its shapes."""
    phases: TimeByName
    causes: TimeByName = field(default_factory=dict)
    places: dict[str, PlaceTime] = field(default_factory=dict)
    """By the name that the diff shows for each."""
    operators: TimeByName = field(default_factory=dict)
    kernels: TimeByName = field(default_factory=dict)
    starved_share: float | None = None
    """The part of the time in which the job was ready to run but had no core. Only our own captures have it."""

    @property
    def place_times(self) -> TimeByName:
        return {name: place.time_us for name, place in self.places.items()}


def side_of_capture(capture: CaptureSummary) -> Side:
    causes: defaultdict[str, float] = defaultdict(float)
    for part in capture.critical_path:
        if part.cause != "uncaptured":
            causes[part.cause] += part.time_us
    steps = _mean_steps(capture)
    starved_shares = [rank.starved_share or 0 for rank in capture.ranks if rank.run]
    unreadable_ranks = [trace.rank for trace in capture.unreadable if trace.rank is not None]
    return Side(
        name=capture.name,
        steps=steps,
        step_count=len(steps),
        ranks=[rank.number for rank in capture.ranks],
        missing_ranks=sorted({*capture.missing_ranks, *unreadable_ranks}),
        work=_pieces_of_work(capture),
        phases=_mean_over_ranks(capture, _phase_times),
        causes=dict(causes),
        places=_places(capture),
        operators=_mean_over_ranks(capture, _operator_times),
        kernels=_mean_over_ranks(capture, _kernel_times),
        starved_share=median(starved_shares) if starved_shares else None,
    )


def side_of_run(run: MonitoredRun) -> Side:
    timers = _timers_per_step(run)
    stretches = _undisturbed_stretches(max(run.ranks, key=lambda rank: len(rank.stretches)))

    # The monitor cannot see whether a phase does the same work in two runs, so all but the waits are taken to.
    work: dict[Hashable, float] = {
        phase: timers[phase] for phase in ("forward", "backward", "optimizer") if phase in timers
    }
    if not work:
        step_us = fmean(stretch.total_us / stretch.steps for stretch in stretches) if stretches else 0
        work = {"step": step_us - timers.get("data", 0)}

    return Side(
        name=run.name,
        steps={stretch.first_step: stretch.total_us / stretch.steps for stretch in stretches},
        step_count=sum(stretch.steps for stretch in stretches),
        ranks=[rank.rank for rank in run.ranks],
        missing_ranks=run.missing_ranks,
        work=work,
        phases=timers,
    )


def step_spans(rank: RankSummary) -> dict[int, tuple[float, float]]:
    """Return when each complete step begins and ends, with its device work."""
    skeleton = rank.skeleton
    if not skeleton or not rank.steps:
        return {step.step: (step.start_us, step.start_us + step.duration_us) for step in rank.steps if step.complete}
    points = list(zip(skeleton.kinds, skeleton.refers_to, skeleton.at_us, strict=True))
    starts_us = {step: time_us for kind, step, time_us in points if kind == "b"}
    ends_us = {step: time_us for kind, step, time_us in points if kind == "e"}
    return {step: (starts_us[step], end_us) for step, end_us in ends_us.items()}


def step_lengths(rank: RankSummary) -> dict[int, float]:
    """Return the length of each complete step. A trace without step marks counts as one step."""
    lengths = {step: end_us - start_us for step, (start_us, end_us) in step_spans(rank).items()}
    return lengths or {0: rank.own_step_us or rank.step_us}


def shares_of_step_kinds(capture: CaptureSummary) -> dict[str | None, float]:
    """Return the share of the steps that is of each kind, such as `prefill` or `decode`."""
    counts = Counter(step.kind for step in capture.ranks[0].steps if step.complete)
    return {kind: count / counts.total() for kind, count in counts.items()}


def _mean_steps(capture: CaptureSummary) -> dict[int, float]:
    """Return each step's length as a mean over the ranks, in the order of the steps."""
    lengths = defaultdict(list)
    for rank in capture.ranks:
        for step, length_us in step_lengths(rank).items():
            lengths[step].append(length_us)
    return {step: fmean(lengths[step]) for step in sorted(lengths)}


def _places(capture: CaptureSummary) -> dict[str, PlaceTime]:
    """Return each place as it is on the rank where it takes longest."""
    longest: dict[str, PlaceTime] = {}
    for rank in capture.ranks:
        for fine_cause, places in rank.places.items():
            if fine_cause == "communication":
                continue  # A wait for another rank is not the cause of a change.
            cause = on_path(fine_cause)
            for place in places:
                # Edits move lines, so places are told apart by their functions.
                name = f"{cause} at {place.function}"
                longest_us = longest[name].time_us if name in longest else 0
                if place.time_us > longest_us:
                    longest[name] = PlaceTime(cause, place.where, place.time_us)
    return longest


def _pieces_of_work(capture: CaptureSummary) -> dict[Hashable, float]:
    work: defaultdict[Hashable, float] = defaultdict(float)
    for rank in capture.ranks:
        shapes_of_operator = defaultdict(set)
        for calls in rank.shapes:
            shapes_of_operator[calls.name].add(calls.shapes)
        for operator in rank.operators:
            if operator.name.startswith("aten::") and not operator.is_range:
                shapes = frozenset(shapes_of_operator[operator.name])
                work[operator.name, operator.step_count, shapes] += operator.step_self_host_us
        for kernel in rank.kernels:
            if kernel.kind != "communication":
                work[kernel.name, kernel.shapes] += kernel.step_us
    return dict(work)


def _mean_over_ranks(
    capture: CaptureSummary, times_of: Callable[[RankSummary], Iterable[tuple[str, float]]]
) -> TimeByName:
    means: defaultdict[str, float] = defaultdict(float)
    for rank in capture.ranks:
        for name, time_us in times_of(rank):
            means[name] += time_us / len(capture.ranks)
    return dict(means)


def _phase_times(rank: RankSummary) -> list[tuple[str, float]]:
    return [(phase, rank.breakdown.of(phase)) for phase in PHASES]


def _operator_times(rank: RankSummary) -> list[tuple[str, float]]:
    return [(operator.name, operator.step_self_host_us) for operator in rank.operators]


def _kernel_times(rank: RankSummary) -> list[tuple[str, float]]:
    return [(kernel.name, kernel.step_us) for kernel in rank.kernels]


def _timers_per_step(run: MonitoredRun) -> TimeByName:
    """Return each timer's time in one step, as a mean over the ranks."""
    times: defaultdict[str, float] = defaultdict(float)
    for rank in run.ranks:
        step_count = max((timer.count for timer in rank.timers if timer.name == "step"), default=0)
        if not step_count:
            continue
        for timer in rank.timers:
            if timer.name != "step":
                times[timer.name] += timer.mean_us * timer.count / step_count / len(run.ranks)
    return dict(times)


def _undisturbed_stretches(rank: MonitoredRank) -> list[Stretch]:
    """Return the stretches of steps that overlap neither the start-up nor a capture."""
    disturbed = [(start - 1, end + _STEPS_AFTER_CAPTURE) for start, end in rank.captures]
    if rank.stretches:
        first_step = rank.stretches[0].first_step
        disturbed.append((first_step, first_step + _STARTUP_STEPS))

    stretches = []
    for stretch in rank.stretches:
        end_step = stretch.first_step + stretch.steps
        is_disturbed = any(stretch.first_step < end and start < end_step for start, end in disturbed)
        if stretch.steps and not is_disturbed:
            stretches.append(stretch)
    return stretches
