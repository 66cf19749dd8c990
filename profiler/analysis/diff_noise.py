"""How far a difference between two sets of steps can be trusted."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from profiler.intervals import student_t

_LEAST_STEPS = 3
# One step that the machine held up must not hide a change in all the others.
_TRIMMED_SHARE = 0.1
_MOST_CORRELATION = 0.6
# The same job came out up to 1.63 times slower in a second process on a shared machine, and the scheduler can take
# some milliseconds from any one step. A change beyond both needs no statistics.
_MOST_NOISE_FACTOR, _MOST_NOISE_US = 2.0, 2000.0
# Two processes of one job differ by about this much where even their operators take the same time.
_PROCESS_NOISE = 0.03
_LEAST_SHARE_OF_YARDSTICK = 0.05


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
    if min(len(before), len(after)) < _LEAST_STEPS or min(usual_step(before), usual_step(after)) <= 0:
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
    pairs = [(old, new) for old, new in pairs if 1 / _MOST_NOISE_FACTOR < new / old < _MOST_NOISE_FACTOR]
    if not pairs:
        return 1 / _MOST_NOISE_FACTOR, _MOST_NOISE_FACTOR
    whole = [sum(times) for times in zip(*pairs, strict=True)]
    large = [new / old for old, new in pairs if old >= _LEAST_SHARE_OF_YARDSTICK * whole[0]]
    ratios = [ratio**1.5 for ratio in (1, whole[1] / whole[0], *large)]
    return max(min(ratios), 1 / _MOST_NOISE_FACTOR), min(max(ratios), _MOST_NOISE_FACTOR)


def beyond_noise(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """Bounds of the ratio, if every step of one side is far from every step of the other. One step of each will do."""
    if min(*before, *after) <= 0:
        return None
    low = (min(after) - _MOST_NOISE_US) / max(before) / _MOST_NOISE_FACTOR
    if low > 1:
        return low, max(after) / min(before) * _MOST_NOISE_FACTOR
    reverse = beyond_noise(after, before) if min(before) > max(after) else None
    return reverse and (1 / reverse[1], 1 / reverse[0])


def _estimate(times: Sequence[float], trimmed: float) -> _Estimate:
    ordered, cut = np.sort(times), int(len(times) * trimmed)
    kept, mean = len(times) - 2 * cut, usual_step(times, trimmed)
    clipped = np.clip(times, ordered[cut], ordered[-1 - cut])
    off = (clipped - clipped.mean()) / mean
    squares = float(off @ off)
    # A machine is slow for many steps in a row, and those say less than as many that are independent.
    correlation = min(max(float(off[1:] @ off[:-1]) / (squares or 1), 0), _MOST_CORRELATION)
    return _Estimate(mean, squares / (kept * (kept - 1)) * (1 + correlation) / (1 - correlation), kept - 1)
