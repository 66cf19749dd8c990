"""The measuring core."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import torch

from profiler.bench.conditions import controlled, describe_machine, device_in_use, synchronizer
from profiler.bench.peak_memory import PeakMemory, measure_peak_memory
from profiler.errors import ProfilerError
from profiler.latency import LatencyStats, latency_stats


@dataclass(frozen=True, kw_only=True)
class Measurement(LatencyStats):
    peak_host_bytes: int | None
    added_host_bytes: int | None
    peak_device_bytes: int | None
    warmup: int
    seed: int
    threads: int
    device: str
    machine: dict[str, Any]


def measure(
    fn: Callable[[], object],
    *,
    warmup: int = 10,
    runs: int = 100,
    batch_size: int = 1,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    memory: bool = True,
) -> Measurement:
    """Time `runs` calls of `fn` after `warmup` calls, then take its peak memory in one more call.

    Each call is timed until `device` has finished it. By default that is the accelerator in use, if there is one.
    """
    if not callable(fn) or runs < 1 or warmup < 0:
        raise ProfilerError("measure needs a function of no arguments, runs of 1 or more, and warmup of 0 or more.")
    with controlled(seed, threads):
        for _ in range(warmup):
            fn()
        target = device_in_use(device)
        call = until_done(fn, target)
        if synchronize := synchronizer(target):
            synchronize()
        with collector_off():
            times = sample(call, runs)
        peak = measure_peak_memory(call, target) if memory else PeakMemory()
        stats = latency_stats((time / 1e9 for time in times), batch_size)
        return Measurement(
            **vars(stats),
            **vars(peak),
            warmup=warmup,
            seed=seed,
            threads=torch.get_num_threads(),
            device=str(target),
            machine=describe_machine(target),
        )


def until_done(fn: Callable[[], object], device: Any) -> Callable[[], object]:
    synchronize = synchronizer(device)
    return fn if synchronize is None else lambda: (fn(), synchronize())


def sample(call: Callable[[], object], runs: int) -> list[int]:
    """Nanoseconds for each call."""
    times = []
    for _ in itertools.repeat(None, runs):
        began = perf_counter_ns()
        call()
        times.append(perf_counter_ns() - began)
    return times


@contextlib.contextmanager
def collector_off() -> Iterator[None]:
    """As in timeit: a collection would charge one call for the garbage of all."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
