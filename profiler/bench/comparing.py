"""Compare implementations of one function: first their results, and then their times.

Whole jobs are compared in `profiler.bench.jobs`.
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
from typing import Any, Literal

import numpy as np
import torch

from profiler.bench.measuring import (
    describe_machine,
    device_in_use,
    fixed_seed_and_threads,
    garbage_collector_off,
    set_seed,
    synchronized,
    time_calls,
)
from profiler.common.errors import ProfilerError, describe
from profiler.common.statistics import CONFIDENCE, LatencyStats, interval_of_median, latency_stats, shared_risk
from profiler.common.units import counted

Functions = Mapping[str, Callable[[], object]]
Verdict = Literal["baseline", "faster", "slower", "no difference"]

# In a round, each function has one turn. These limits hold whatever time was asked for.
MIN_ROUNDS = 16
_MAX_ROUNDS = 2000
# A turn repeats a short function for about this long.
_TURN_NS = 1_000_000
# The fastest of this many calls decides how often a turn repeats the function.
_CALIBRATION_CALLS = 3
# No call is taken to be shorter than this, which bounds the repeats.
_MIN_CALL_NS = 100
# These kinds of NumPy dtype become tensors: bool, signed and unsigned integer, float and complex.
_NUMERIC_DTYPE_KINDS = "biufc"
# A value in a message is cut to this many characters.
_MAX_REPR_LENGTH = 80


# Users' checkpoints may hold these two classes, so they keep their module, their names and their fields.
@dataclass(frozen=True)
class Contender:
    """The result for one of the compared functions."""

    name: str
    latency: LatencyStats
    ratio: float
    """Its time over the first function's. `low` and `high` bound it."""
    low: float
    high: float
    verdict: Verdict


@dataclass(frozen=True)
class Comparison:
    """The result for each function, by name, and the conditions under which they were timed."""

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
            line = f"{name}: {result.latency.p50_ms:.4g} ms, {result.verdict}"
            if name != baseline:
                interval = f"{self.confidence:.0%} interval {result.low:.3g} to {result.high:.3g}"
                line += f" ({result.ratio:.3g}x the time of {baseline}, {interval})"
            lines.append(line)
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
    with fixed_seed_and_threads(seed, threads):
        if check:
            require_equal_results(functions, rtol, atol, seed)
        torch_device = device_in_use(device)
        with garbage_collector_off():
            calls = {}
            for name, function in functions.items():
                calls[name] = synchronized(_prepare_call(name, function), torch_device)
            times_by_name = _take_turns(calls, seconds, seed)
        baseline_times = next(iter(times_by_name.values()))
        risk = shared_risk(len(times_by_name) - 1)
        results = {name: _judge(name, times, baseline_times, risk) for name, times in times_by_name.items()}
        return Comparison(
            results=results,
            rounds=len(baseline_times),
            confidence=CONFIDENCE,
            seed=seed,
            threads=torch.get_num_threads(),
            machine=describe_machine(torch_device),
        )


def require_equal_results(functions: Functions, rtol: float, atol: float, seed: int) -> None:
    """Call each function once from the same seed, and raise ProfilerError if a result differs from the first one's."""
    results = {}
    for name, function in functions.items():
        set_seed(seed)
        with _reporting_failure_of(name):
            results[name] = _snapshot(function())
    baseline, *others = results
    for name in others:
        try:
            difference = _find_difference(results[baseline], results[name], rtol, atol, where="result")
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
def _reporting_failure_of(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ProfilerError(f"{name} failed with {describe(error)}. Nothing was timed.") from error


# Comparing the times.


def _prepare_call(name: str, function: Callable[[], Any]) -> Callable[[], object]:
    """Make the function's first, cold call, and return what is to be timed.

    A generator does its work only as it is consumed, so the timed call runs it to its end.
    """
    with _reporting_failure_of(name):
        returns_iterator = isinstance(function(), Iterator)
    if returns_iterator:
        return lambda: list(function())
    return function


def _take_turns(calls: Functions, seconds: float, seed: int) -> dict[str, list[float]]:
    """Return, for each function, the mean seconds of a call in each of its turns."""
    repeats = {name: _repeats_in_a_turn(call) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    shuffler = random.Random(seed)
    deadline = time.perf_counter() + seconds * len(calls)
    for finished_rounds in range(_MAX_ROUNDS):
        if finished_rounds >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        gc.collect(0)  # This comes between the timings, so that garbage does not pile up.
        shuffler.shuffle(order)
        for name in order:
            turn_ns = sum(time_calls(calls[name], repeats[name]))
            times[name].append(max(turn_ns, 1) / repeats[name] / 1e9)
    return times


def _repeats_in_a_turn(call: Callable[[], object]) -> int:
    fastest_ns = min(time_calls(call, _CALIBRATION_CALLS))
    return max(_TURN_NS // max(fastest_ns, _MIN_CALL_NS), 1)


def _judge(name: str, times: list[float], baseline_times: list[float], risk: float) -> Contender:
    ratios = [seconds / baseline_seconds for seconds, baseline_seconds in zip(times, baseline_times, strict=True)]
    interval = interval_of_median(ratios, risk)
    verdict: Verdict = "baseline" if times is baseline_times else interval.verdict
    return Contender(name, latency_stats(times), interval.ratio, interval.low, interval.high, verdict)


# Comparing the results.


def _snapshot(value: Any) -> Any:
    """Return a copy that a later call cannot change, with generators run to their end.

    Tensors and numeric arrays become CPU tensors, objects with fields become dicts, and sequences become lists.
    """
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().to("cpu", copy=True)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in _NUMERIC_DTYPE_KINDS:
            return torch.from_numpy(value.copy())
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, SimpleNamespace) or _is_plain_object(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque | Iterator):
        return [_snapshot(item) for item in value]
    return value


def _is_plain_object(value: Any) -> bool:
    """Return whether the value only holds fields, and has no equality of its own to compare it by."""
    if type(value).__eq__ is not object.__eq__:
        return False
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Enum | Iterator)


def _find_difference(expected: object, actual: object, rtol: float, atol: float, where: str) -> str | None:
    """Describe the first difference between two snapshots, or return None. `where` is their name in that text."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        keys = list(expected)
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return f"{where} has {counted(len(actual), 'item')}, not {len(expected)}"
        keys = list(range(len(expected)))
    else:
        return _find_difference_of_leaves(expected, actual, rtol, atol, where)
    for key in keys:
        if difference := _find_difference(expected[key], actual[key], rtol, atol, f"{where}[{key!r}]"):
            return difference
    return None


def _find_difference_of_leaves(expected: object, actual: object, rtol: float, atol: float, where: str) -> str | None:
    values = (expected, actual)
    are_numeric = all(isinstance(value, torch.Tensor | numbers.Complex) for value in values)
    are_integers = all(isinstance(value, numbers.Integral) for value in values)
    if are_numeric and not are_integers:
        return _find_difference_of_tensors(_as_tensor(expected), _as_tensor(actual), rtol, atol, where)
    has_tensor = any(isinstance(value, torch.Tensor) for value in values)
    if not has_tensor and expected == actual:
        return None
    return f"{where} is {repr(actual)[:_MAX_REPR_LENGTH]}, not {repr(expected)[:_MAX_REPR_LENGTH]}"


def _find_difference_of_tensors(
    expected: torch.Tensor, actual: torch.Tensor, rtol: float, atol: float, where: str
) -> str | None:
    if expected.shape != actual.shape:
        return f"{where} has the shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    dtype = torch.promote_types(expected.dtype, actual.dtype)
    expected = expected.to(dtype)
    actual = actual.to(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        differs = ~torch.isclose(actual, expected, rtol, atol, equal_nan=True)
    else:
        differs = expected != actual
    if not differs.any():
        return None
    gaps = expected[differs].to(torch.complex128) - actual[differs].to(torch.complex128)
    largest_gap = float(gaps.abs().max())
    return f"{where} differs in {int(differs.sum()):,} of {differs.numel():,} values, by up to {largest_gap:.3g}"


def _as_tensor(value: object) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    return torch.from_numpy(np.asarray(value))
