"""How far a difference between two sets of steps can be trusted."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LEAST_STEPS = 3
# One step that the machine held up must not hide a change in all the others.
_TRIMMED_SHARE = 0.1
# Student's t for a two-sided 95% interval, by degrees of freedom.
_T = {math.inf: 1.96, 60: 2.0, 20: 2.086, 10: 2.228, 6: 2.447, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706}
_MOST_CORRELATION = 0.6
# The same job came out up to 1.63 times slower in a second process on a shared machine, and the scheduler can take
# some milliseconds from any one step. A change beyond both needs no statistics.
_MOST_NOISE_FACTOR, _MOST_NOISE_US = 2.0, 2000.0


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
    t = np.interp(1 / max(freedom, 1), [1 / key for key in _T], list(_T.values()))
    ratio, margin = new.mean / old.mean, math.exp(t * math.sqrt(variance))
    return ratio / margin, ratio * margin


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
