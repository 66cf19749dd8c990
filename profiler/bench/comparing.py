"""Compare implementations: first their results, then their times."""

import contextlib
import gc
import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from profiler.bench.conditions import controlled, describe_machine, device_in_use, set_seed
from profiler.bench.equality import find_difference, snapshot
from profiler.bench.measuring import collector_off, sample, until_done
from profiler.errors import ProfilerError, describe
from profiler.intervals import CONFIDENCE, interval_of_median, shared_risk
from profiler.latency import LatencyStats, latency_stats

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
