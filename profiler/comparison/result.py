"""What the rounds of a comparison show."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from msgspec import Struct

from profiler.analysis.diff import Change
from profiler.comparison.rounds import Timing
from profiler.intervals import CONFIDENCE, MIN_DIFFERENCE, MOST_ALIKE, Interval, interval_of_mean, shared_risk
from profiler.latency import LatencyStats, latency_stats

LEAST_LAUNCHES = 5
# Each look at the intervals is a chance to be wrong. The looks after each round share this part of the risk, and the
# look when the time is up has the rest. So the confidence holds wherever the comparison stops.
_SHARE_OF_EARLY_LOOKS = 0.4
# Mixed precision and fused kernels move a loss by less than this.
_LOSS_TOLERANCE = 0.01
_TIMES_OWN_SPREAD = 5


class Losses(Struct):
    verdict: str
    """`agree`, `differ`, `unseeded` if the launches of one command differ as much, or `unseen`."""
    largest_difference: float | None = None
    """As a share of the baseline's largest loss."""
    step: int | None = None
    """Where that is."""


class JobResult(Struct, kw_only=True):
    name: str
    latency: LatencyStats
    """Of its timed steps."""
    ratio: float
    """Its mean step over the first command's. `low` and `high` bound it."""
    low: float
    high: float
    verdict: str
    """`baseline`, `faster`, `slower`, `no difference`, or `cannot tell` if the interval is too wide for that."""
    start_up_seconds: float
    """From the launch until the first step had ended."""
    peak_host_bytes: int
    peak_device_bytes: int | None
    first_losses: list[float | None]
    losses: Losses | None
    """Against the baseline's."""
    causes: list[Change] = []
    """With `places`, what changed most between a capture of the baseline and one of this job."""
    places: list[Change] = []


class JobComparison(Struct, kw_only=True):
    results: dict[str, JobResult]
    launches: int
    """Of each command."""
    timed_steps: tuple[int, int]
    """The first and the last that any launch timed."""
    confidence: float = CONFIDENCE
    warnings: list[str] = []


def judge_rounds(names: Sequence[str], rounds: Sequence[Sequence[Timing]], is_last_look: bool) -> JobComparison:
    count, by_command = len(rounds), list(zip(*rounds, strict=True))
    # Over all counts from LEAST_LAUNCHES on, the early shares add up to 1.
    early_share = (LEAST_LAUNCHES - 1) / (count * (count - 1))
    share = 1 - _SHARE_OF_EARLY_LOOKS if is_last_look else _SHARE_OF_EARLY_LOOKS * early_share
    risk, baseline = share * shared_risk(len(names) - 1), by_command[0]
    results = {}
    for name, own in zip(names, by_command, strict=True):
        interval = interval_of_mean([fmean(b.steps) / fmean(a.steps) for a, b in zip(baseline, own, strict=True)], risk)
        if own is not baseline:
            old, new = (min(max(timing.head_start for timing in side), 0.5) for side in (baseline, own))
            interval = Interval(interval.low * (1 - old), interval.ratio, interval.high / (1 - new))
        results[name] = JobResult(
            name=name,
            latency=latency_stats(seconds for timing in own for seconds in timing.steps),
            ratio=interval.ratio,
            low=interval.low,
            high=interval.high,
            verdict="baseline" if own is baseline else _verdict(interval),
            start_up_seconds=round(median(timing.start_up_seconds for timing in own), 3),
            peak_host_bytes=max(timing.peak_host_bytes for timing in own),
            peak_device_bytes=max(timing.peak_device_bytes or 0 for timing in own) or None,
            first_losses=max((timing.losses for timing in own), key=len),
            losses=None
            if own is baseline
            else compare_losses(*([one.losses for one in side] for side in (baseline, own))),
        )
    timings = [timing for own in by_command for timing in own]
    steps = min(one.first_step for one in timings), max(one.first_step + len(one.steps) - 1 for one in timings)
    warnings = [
        f"`{name}` runs its own code on other threads, whose reads go on between its turns. So it can look up to "
        f"{share:.0%} faster than it is, and the interval is widened by that."
        for name, own in zip(names, by_command, strict=True)
        if (share := max(timing.head_start for timing in own)) >= MIN_DIFFERENCE
    ]
    return JobComparison(results=results, launches=count, timed_steps=steps, warnings=warnings)


def is_clear(result: JobResult) -> bool:
    """More launches would not change what a user makes of it."""
    interval = Interval(result.low, result.ratio, result.high)
    return interval.is_within(0.02) or math.log(result.high / result.ratio) < abs(math.log(result.ratio)) / 2


def compare_losses(before: list[list[float | None]], after: list[list[float | None]]) -> Losses:
    """Each has the first losses of each of its launches."""
    steps = []
    for step in range(max(map(len, before))):
        old, new = (
            [loss for one in side for loss in one[step : step + 1] if loss is not None] for side in (before, after)
        )
        if old and new:
            if all(map(math.isfinite, old)) != all(map(math.isfinite, new)):
                return Losses("differ", None, step)
            steps += [(step, old, new)] * all(map(math.isfinite, old))
    if not steps:
        return Losses("unseen")
    scale = max(abs(fmean(old)) for _, old, _ in steps) or 1.0
    difference, step = max((abs(fmean(new) - fmean(old)) / scale, step) for step, old, new in steps)
    spread = max(max(side) - min(side) for _, *sides in steps for side in sides) / scale
    if difference > max(_LOSS_TOLERANCE, _TIMES_OWN_SPREAD * spread):
        return Losses("differ", difference, step)
    return Losses("agree" if max(difference, spread) <= _LOSS_TOLERANCE else "unseeded", difference, step)


def _verdict(interval: Interval) -> str:
    is_too_wide = interval.verdict == "no difference" and not interval.is_within(MOST_ALIKE)
    return "cannot tell" if is_too_wide else interval.verdict
