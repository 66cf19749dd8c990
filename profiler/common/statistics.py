"""Statistics of timings: a summary of latencies, and confidence intervals for a ratio of times.

Both kinds of `compare` use the intervals, and so does `diff`. Users' checkpoints can hold a `LatencyStats` as a pickle,
so it keeps its name, its module and its fields.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, median, stdev
from typing import Literal, NamedTuple

from profiler.common.errors import ProfilerError

CONFIDENCE = 0.99
# Code placement in memory alone moves a time by this much.
MIN_DIFFERENCE = 0.01
# An interval that reaches further from 1 than this does not show that two things are alike.
MAX_ALIKE = 0.1
# This many halvings narrow an angle down to about the precision of a float.
_BISECTION_STEPS = 50


@dataclass(frozen=True)
class LatencyStats:
    """What `latency_stats` returns."""

    runs: int
    batch_size: int
    mean_ms: float
    std_ms: float
    variance_ms2: float
    """The variance of the population, in milliseconds squared."""
    min_ms: float
    max_ms: float
    p50_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    qps: float
    """The batch size over the mean in seconds."""


def latency_stats(seconds: Iterable[float], batch_size: int = 1) -> LatencyStats:
    """Summarise latencies that are given in seconds. Percentiles interpolate linearly."""
    import numpy as np  # It is slow to import, and nothing else in this file needs it.

    times_ms = np.fromiter(seconds, float) * 1e3
    if not len(times_ms) or not np.isfinite(times_ms).all() or times_ms.min() < 0 or batch_size < 1:
        raise ProfilerError(
            "latency_stats needs at least one time, none negative or infinite, and a batch size of 1 or more."
        )
    mean_ms = float(times_ms.mean())
    p50_ms, p90_ms, p95_ms, p99_ms = np.percentile(times_ms, [50, 90, 95, 99]).tolist()
    return LatencyStats(
        runs=len(times_ms),
        batch_size=batch_size,
        mean_ms=mean_ms,
        std_ms=float(times_ms.std()),
        variance_ms2=float(times_ms.var()),
        min_ms=float(times_ms.min()),
        max_ms=float(times_ms.max()),
        p50_ms=p50_ms,
        p90_ms=p90_ms,
        p95_ms=p95_ms,
        p99_ms=p99_ms,
        qps=batch_size / mean_ms * 1e3 if mean_ms else math.inf,
    )


class Interval(NamedTuple):
    """A ratio of times, with the bounds of its confidence interval. Above 1 is slower."""

    low: float
    ratio: float
    high: float

    @property
    def verdict(self) -> Literal["faster", "slower", "no difference"]:
        if self.low <= 1 <= self.high or abs(self.ratio - 1) < MIN_DIFFERENCE:
            return "no difference"
        return "slower" if self.ratio > 1 else "faster"

    def is_within(self, share: float) -> bool:
        """Return whether the whole interval is no further from 1 than `share`."""
        return 1 - share <= self.low and self.high <= 1 + share


def shared_risk(comparisons: int) -> float:
    """Return the chance of being wrong that each of several intervals may have, so that all hold at once."""
    return (1 - CONFIDENCE) / comparisons


def interval_of_median(ratios: Iterable[float], risk: float) -> Interval:
    """Return the median of the ratios, with bounds that are wrong with the chance `risk`.

    The bounds are order statistics, which assume nothing of the noise's shape. That takes many ratios.
    """
    logs = sorted(math.log(ratio) for ratio in ratios)
    count = len(logs)
    z_score = NormalDist().inv_cdf(1 - risk / 2)
    # This many ratios lie outside the interval on each side.
    outside = max(math.floor((count - z_score * math.sqrt(count)) / 2) - 1, 0)
    return Interval(low=math.exp(logs[outside]), ratio=math.exp(median(logs)), high=math.exp(logs[-1 - outside]))


def interval_of_mean(ratios: Sequence[float], risk: float) -> Interval:
    """Return the geometric mean of a few independent ratios, with Student's interval for the chance `risk`."""
    logs = [math.log(ratio) for ratio in ratios]
    margin = student_t(len(logs) - 1, risk) * stdev(logs) / math.sqrt(len(logs))
    mean = fmean(logs)
    return Interval(low=math.exp(mean - margin), ratio=math.exp(mean), high=math.exp(mean + margin))


@functools.cache
def student_t(degrees_of_freedom: int, risk: float) -> float:
    """Return the value that a t statistic exceeds, in either direction, with the chance `risk`."""
    low_angle = 0.0
    high_angle = math.pi / 2
    for _ in range(_BISECTION_STEPS):
        angle = (low_angle + high_angle) / 2
        if _chance_within(angle, degrees_of_freedom) < 1 - risk:
            low_angle = angle
        else:
            high_angle = angle
    return math.sqrt(degrees_of_freedom) * math.tan(high_angle)


def _chance_within(angle: float, degrees_of_freedom: int) -> float:
    """Return the chance that a t statistic is nearer to 0 than sqrt(degrees_of_freedom) * tan(angle).

    In terms of the angle, the density is a power of the cosine, which integrates by parts.
    """
    sine = math.sin(angle)
    cosine = math.cos(angle)
    if degrees_of_freedom % 2 == 1:
        first_power = 1
        chance = angle * 2 / math.pi
        term = sine * cosine * 2 / math.pi
    else:
        first_power = 0
        chance = 0.0
        term = sine
    for power in range(first_power, degrees_of_freedom - 1, 2):
        chance += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return chance
