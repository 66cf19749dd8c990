"""
Statistics of timings.

Confidence intervals, and what they say of a ratio of times. Both kinds of `compare` use them, and so does `diff`.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, median, stdev
from typing import NamedTuple

import numpy as np

from profiler.common.errors import ProfilerError

CONFIDENCE = 0.99
# Code placement in memory alone moves a time by this much.
MIN_DIFFERENCE = 0.01
# An interval that reaches further from 1 than this does not show that two things are alike.
MAX_ALIKE = 0.1


class Interval(NamedTuple):
    low: float
    ratio: float
    high: float

    @property
    def verdict(self) -> str:
        """`faster`, `slower` or `no difference`."""
        if self.low <= 1 <= self.high or abs(self.ratio - 1) < MIN_DIFFERENCE:
            return "no difference"
        return "slower" if self.ratio > 1 else "faster"

    def is_within(self, share: float) -> bool:
        return 1 - share <= self.low and self.high <= 1 + share


def shared_risk(comparisons: int) -> float:
    """The chance that each of several intervals may have of being wrong, so that all hold at once."""
    return (1 - CONFIDENCE) / comparisons


def interval_of_median(ratios: Iterable[float], risk: float) -> Interval:
    """From order statistics, which assume nothing of the noise's shape. That takes many ratios."""
    ordered = sorted(map(math.log, ratios))
    count = len(ordered)
    outside = max(math.floor((count - NormalDist().inv_cdf(1 - risk / 2) * math.sqrt(count)) / 2) - 1, 0)
    return Interval(*map(math.exp, (ordered[outside], median(ordered), ordered[-1 - outside])))


def interval_of_mean(ratios: Sequence[float], risk: float) -> Interval:
    """Student's, for the geometric mean of a few independent ratios."""
    logs = list(map(math.log, ratios))
    margin = student_t(len(logs) - 1, risk) * stdev(logs) / math.sqrt(len(logs))
    return Interval(*(math.exp(fmean(logs) + offset) for offset in (-margin, 0, margin)))


@functools.cache
def student_t(freedom: int, risk: float) -> float:
    """The value that a t statistic exceeds, in either direction, with the chance `risk`."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _chance_within(angle, freedom) < 1 - risk else (low, angle)
    return math.sqrt(freedom) * math.tan(high)


def _chance_within(angle: float, freedom: int) -> float:
    """With t = sqrt(freedom) * tan(angle), the density is a power of the cosine, which integrates by parts."""
    sine, cosine = math.sin(angle), math.cos(angle)
    is_odd = freedom % 2 == 1
    chance, term = (angle * 2 / math.pi, sine * cosine * 2 / math.pi) if is_odd else (0.0, sine)
    for power in range(is_odd, freedom - 1, 2):
        chance += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return chance


@dataclass(frozen=True)
class LatencyStats:
    runs: int
    batch_size: int
    mean_ms: float
    std_ms: float
    variance_ms2: float
    """Of the population, in milliseconds squared."""
    min_ms: float
    max_ms: float
    p50_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    qps: float
    """Batch size over mean seconds."""


def latency_stats(seconds: Iterable[float], batch_size: int = 1) -> LatencyStats:
    """Summarise latencies that are given in seconds. Percentiles interpolate linearly."""
    times = np.fromiter(seconds, float) * 1e3
    if not len(times) or not np.isfinite(times).all() or times.min() < 0 or batch_size < 1:
        raise ProfilerError(
            "latency_stats needs at least one time, none negative or infinite, and a batch size of 1 or more."
        )
    mean = float(times.mean())
    spread = (times.std(), times.var(), times.min(), times.max(), *np.percentile(times, [50, 90, 95, 99]))
    std, variance, least, most, p50, p90, p95, p99 = map(float, spread)
    return LatencyStats(
        len(times),
        batch_size,
        mean,
        std,
        variance,
        least,
        most,
        p50,
        p90,
        p95,
        p99,
        batch_size / mean * 1e3 if mean else math.inf,
    )
