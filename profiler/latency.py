"""Statistics of timings."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from profiler.errors import ProfilerError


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
