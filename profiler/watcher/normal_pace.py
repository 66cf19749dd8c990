"""What is a normal step, which steps are slow, and when a slowdown has come to stay. It has no clock of its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from profiler.config.schema import MonitorParam

MIN_HISTORY = 8
# Below these, a difference is the operating system's doing rather than the job's.
MIN_SPIKE_NS = 20_000_000
MIN_SLOWDOWN_NS = 2_000_000
_RECENT = 100
_BASELINE = 1000
_MOST_CHECKS = 8


class NormalPace:
    def __init__(self, options: MonitorParam) -> None:
        self.normal: float | None = None
        self.threshold: float | None = None
        """Steps longer than this many nanoseconds are slow."""
        self._options = options
        self._history: NDArray[Any] = np.empty(0)

    def observe(self, durations: NDArray[np.int64]) -> tuple[float, float, int] | None:
        """Take the steps that count. Of a lasting slowdown, returns the pace before and now, and its length."""
        span = self._options.slowdown_steps
        durations = durations[-_BASELINE:]
        slowdown = None
        stride = max(span, -(-len(durations) // _MOST_CHECKS))
        for start in range(0, len(durations), stride):
            self._history = np.concatenate([self._history, durations[start : start + stride]])[-_BASELINE - span :]
            if found := self._find_slowdown(span):
                # It began where the steps so far are furthest below the middle between the two paces.
                is_slower = np.where(self._history > sum(found) / 2, 1, -1)
                since = len(is_slower) - int(np.append(0, np.cumsum(is_slower)).argmin())
                slowdown = (*found, since + max(len(durations) - start - stride, 0))
                self._history = self._history[-span:]  # The new normal.
        if len(durations) and len(self._history) >= MIN_HISTORY:
            self.normal, high = _quantiles(self._history[-_RECENT:], 0.5, 0.75)
            # The last term avoids false alarms where steps vary by nature, such as with the batch's length.
            self.threshold = max(
                self.normal * self._options.slow_factor,
                self.normal + MIN_SPIKE_NS,
                self.normal + 6 * (high - self.normal),
            )
        return slowdown

    def _find_slowdown(self, span: int) -> tuple[float, float] | None:
        earlier = self._history[:-span]
        if len(earlier) < MIN_HISTORY:
            return None
        (before,) = _quantiles(earlier, 0.5)
        low, now = _quantiles(self._history[-span:], 0.15, 0.5)
        if low > max(before * self._options.slowdown_factor, before + MIN_SLOWDOWN_NS):
            return before, now
        return None


def _quantiles(values: NDArray[np.float64], *fractions: float) -> list[float]:
    # np.quantile would hold the GIL ten times as long.
    ordered = np.sort(values)
    return [float(ordered[int(fraction * len(ordered))]) for fraction in fractions]
