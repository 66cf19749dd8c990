"""
Compare implementations: first their results, then their times.

Whether two results are the same, and if not, where they differ.
"""

import contextlib
import dataclasses
import gc
import numbers
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from profiler.bench.measuring import (
    collector_off,
    controlled,
    describe_machine,
    device_in_use,
    sample,
    set_seed,
    until_done,
)
from profiler.common.errors import ProfilerError, describe
from profiler.common.statistics import CONFIDENCE, LatencyStats, interval_of_median, latency_stats, shared_risk
from profiler.common.units import counted


def snapshot(value: Any) -> Any:
    """A copy that a later call cannot change, with generators run to their end."""
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().to("cpu", copy=True)
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy()) if value.dtype.kind in "biufc" else value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, SimpleNamespace) or (type(value).__eq__ is object.__eq__ and _has_fields(value)):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque | Iterator):
        return [snapshot(item) for item in value]
    return value


def _has_fields(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Enum | Iterator)


def find_difference(expected: Any, found: Any, rtol: float, atol: float, at: str = "result") -> str | None:
    """Both are snapshots."""
    if isinstance(expected, dict) and isinstance(found, dict) and expected.keys() == found.keys():
        pairs = [(f"{at}[{key!r}]", item, found[key]) for key, item in expected.items()]
    elif isinstance(expected, list) and isinstance(found, list):
        if len(expected) != len(found):
            return f"{at} has {counted(len(found), 'item')}, not {len(expected)}"
        pairs = [(f"{at}[{index}]", item, found[index]) for index, item in enumerate(expected)]
    else:
        return _leaf_difference(expected, found, rtol, atol, at)
    return next(filter(None, (find_difference(a, b, rtol, atol, place) for place, a, b in pairs)), None)


def _leaf_difference(expected: Any, found: Any, rtol: float, atol: float, at: str) -> str | None:
    values = (expected, found)
    is_numeric = all(isinstance(value, torch.Tensor | numbers.Complex) for value in values)
    if not is_numeric or all(isinstance(value, numbers.Integral) for value in values):
        is_equal = not any(isinstance(value, torch.Tensor) for value in values) and expected == found
        return None if is_equal else f"{at} is {repr(found)[:80]}, not {repr(expected)[:80]}"
    first, second = (
        value if isinstance(value, torch.Tensor) else torch.from_numpy(np.asarray(value)) for value in values
    )
    if first.shape != second.shape:
        return f"{at} has the shape {tuple(second.shape)}, not {tuple(first.shape)}"
    common = torch.promote_types(first.dtype, second.dtype)
    first, second = first.to(common), second.to(common)
    is_exact = not (common.is_floating_point or common.is_complex)
    differs = first != second if is_exact else ~torch.isclose(second, first, rtol, atol, equal_nan=True)
    if not differs.any():
        return None
    gap = (first[differs].to(torch.complex128) - second[differs].to(torch.complex128)).abs().max()
    return f"{at} differs in {int(differs.sum()):,} of {differs.numel():,} values, by up to {float(gap):.3g}"


MIN_ROUNDS = 16
_MAX_ROUNDS = 2000
_TURN_NS = 1_000_000
Functions = Mapping[str, Callable[[], object]]


@dataclass(frozen=True)
class Contender:
    name: str
    latency: LatencyStats
    ratio: float
    """Its time over the first function's. `low` and `high` bound it."""
    low: float
    high: float
    verdict: str
    """`baseline`, `faster`, `slower` or `no difference`."""


@dataclass(frozen=True)
class Comparison:
    results: dict[str, Contender]
    rounds: int
    confidence: float
    seed: int
    threads: int
    machine: dict[str, Any]

    def __str__(self) -> str:
        baseline = next(iter(self.results))
        lines = []
        for name, result in self.results.items():
            interval = (
                f"{result.ratio:.3g}x the time of {baseline}, {self.confidence:.0%} interval {result.low:.3g} to "
                f"{result.high:.3g}"
            )
            lines.append(
                f"{name}: {result.latency.p50_ms:.4g} ms, {result.verdict}"
                + (f" ({interval})" if name != baseline else "")
            )
        return "\n".join(lines)


def compare(
    functions: Functions,
    *,
    seconds: float = 1.0,
    check: bool = True,
    rtol: float = 1e-4,
    atol: float = 1e-6,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 0,
) -> Comparison:
    """Time functions of no arguments against the first, for about `seconds` each.

    They take turns in random order, and each turn is set against the baseline's in the same round, so that a noisy
    machine affects both alike. Raises ProfilerError if their results differ by more than `rtol` and `atol`.
    """
    if len(functions) < 2 or not all(map(callable, functions.values())):
        raise ProfilerError('compare needs two or more functions of no arguments: compare({"old": f, "new": g}).')
    with controlled(seed, threads):
        if check:
            require_equal_results(functions, rtol, atol, seed)
        target = device_in_use(device)
        with collector_off():
            times = _take_turns(
                {name: until_done(_consuming(name, function), target) for name, function in functions.items()},
                seconds,
                seed,
            )
        baseline = next(iter(times.values()))
        risk = shared_risk(len(times) - 1)
        results = {name: _against_baseline(name, own, baseline, risk) for name, own in times.items()}
        return Comparison(results, len(baseline), CONFIDENCE, seed, torch.get_num_threads(), describe_machine(target))


def require_equal_results(functions: Functions, rtol: float, atol: float, seed: int) -> None:
    results = {}
    for name, function in functions.items():
        set_seed(seed)
        with _blaming(name):
            results[name] = snapshot(function())
    baseline, *others = results
    for name in others:
        try:
            difference = find_difference(results[baseline], results[name], rtol, atol)
        except (RuntimeError, ValueError, TypeError) as error:
            raise ProfilerError(
                f"The results cannot be compared ({describe(error)}). Return tensors, numbers or plain "
                "containers, or turn the check off."
            ) from None
        if difference:
            raise ProfilerError(
                f"{name} and {baseline} are not equal: {difference}. Fix it, loosen rtol and atol, or turn the "
                "check off."
            )


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ProfilerError(f"{name} failed with {describe(error)}. Nothing was timed.") from error


def _consuming(name: str, function: Callable[[], Any]) -> Callable[[], object]:
    """A generator does its work only when it is run. This also makes the first, cold call."""
    with _blaming(name):
        return (lambda: list(function())) if isinstance(function(), Iterator) else function


def _take_turns(calls: dict[str, Callable[[], object]], seconds: float, seed: int) -> dict[str, list[float]]:
    repeats = {name: max(1, _TURN_NS // max(min(sample(call, 3)), 100)) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    order, shuffler = list(calls), random.Random(seed)
    deadline = time.perf_counter() + seconds * len(calls)
    for done in range(_MAX_ROUNDS):
        if done >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        gc.collect(0)  # Between the timings, so that garbage does not pile up.
        shuffler.shuffle(order)
        for name in order:
            times[name].append(max(sum(sample(calls[name], repeats[name])), 1) / repeats[name] / 1e9)
    return times


def _against_baseline(name: str, own: list[float], baseline: list[float], risk: float) -> Contender:
    interval = interval_of_median((a / b for a, b in zip(own, baseline, strict=True)), risk)
    verdict = "baseline" if own is baseline else interval.verdict
    return Contender(name, latency_stats(own), interval.ratio, interval.low, interval.high, verdict)
