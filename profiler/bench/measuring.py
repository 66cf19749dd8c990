"""
The measuring core.

Peak memory of one call. High-water marks catch the spikes that polling misses.

The conditions of a measurement: device, seed and threads, and a record of the machine.
"""

import contextlib
import gc
import itertools
import platform
import random
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np
import psutil
import torch

from profiler import __version__
from profiler.analysis.hardware import processor_name
from profiler.common.accelerators import available_accelerators, used_accelerators
from profiler.common.errors import ProfilerError
from profiler.common.host import return_freed_memory
from profiler.common.statistics import LatencyStats, latency_stats


def require_device(name: str) -> Any:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ProfilerError(
            f"{name!r} is not a device. Use cpu, cuda or cuda:N, or another that torch knows."
        ) from None
    module = getattr(torch, device.type, None)
    if device.type != "cpu" and not (module and module.is_available() and (device.index or 0) < module.device_count()):
        raise ProfilerError(
            f"The device {name} is not available to this build of torch on this machine. Use cpu, or a machine "
            "that has it."
        )
    return device


def device_in_use(name: str | None) -> Any:
    """The named device, else the accelerator that this process has already used, else the CPU."""
    if name is not None:
        return require_device(str(name))
    for kind, module in available_accelerators(torch):
        if getattr(module, "is_initialized", lambda: True)():
            return torch.device(kind)
    return torch.device("cpu")


def synchronizer(device: Any) -> Callable[[], None] | None:
    if device.type == "cpu":
        return None
    synchronize = getattr(torch, device.type).synchronize
    return synchronize if device.index is None else lambda: synchronize(device)


def set_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # `torch.manual_seed` would also queue a seed for devices not yet in use, in place of the caller's.
    torch.default_generator.manual_seed(seed)
    for module in _with_generators():
        module.manual_seed_all(seed)


def _with_generators() -> list[Any]:
    return [module for _, module in used_accelerators(torch) if hasattr(module, "get_rng_state_all")]


@contextlib.contextmanager
def controlled(seed: int, threads: int | None) -> Iterator[None]:
    """Set the seeds and the thread count, and give the caller's back afterwards."""
    if threads is not None and threads < 1:
        raise ProfilerError(f"threads cannot be {threads}: use 1 or more.")
    states = random.getstate(), np.random.get_state(), torch.get_rng_state(), torch.get_num_threads()
    on_devices = [(module, module.get_rng_state_all()) for module in _with_generators()]
    set_seed(seed)
    torch.set_num_threads(threads or states[3])
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        for module, state in on_devices:
            module.set_rng_state_all(state)
        torch.set_num_threads(states[3])


def describe_machine(device: Any) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "step-profiler": __version__}
    for package in ("transformers", "onnx", "onnxruntime", "onnxruntime-gpu"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    get_name = getattr(getattr(torch, device.type), "get_device_name", None)
    return {
        "versions": versions,
        "platform": platform.platform(),
        "processor": processor_name(),
        "cores": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "accelerator": get_name(device) if get_name and device.type != "cpu" else None,
    }


_RESET_HIGH_WATER_MARK = "5"
_POLL_SECONDS = 0.0005


@dataclass(frozen=True)
class PeakMemory:
    peak_host_bytes: int | None = None
    """The process's resident memory at its highest."""
    added_host_bytes: int | None = None
    """How far that is above what it was before the call."""
    peak_device_bytes: int | None = None
    """Of torch's allocator."""


def measure_peak_memory(call: Callable[[], object], device: Any) -> PeakMemory:
    allocator = getattr(torch, device.type) if hasattr(getattr(torch, device.type), "reset_peak_memory_stats") else None
    gc.collect()
    return_freed_memory()  # Otherwise the call would reuse what earlier calls freed, unseen.
    if allocator:
        allocator.reset_peak_memory_stats(device)
    before = psutil.Process().memory_info().rss
    peak = _high_water_mark(call) if _reset_high_water_mark() else _polled_peak(call)
    return PeakMemory(
        max(peak, before), max(peak - before, 0), allocator.max_memory_allocated(device) if allocator else None
    )


def _reset_high_water_mark() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text(_RESET_HIGH_WATER_MARK)
    except OSError:
        return False
    return True


def _high_water_mark(call: Callable[[], object]) -> int:
    call()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _polled_peak(call: Callable[[], object]) -> int:
    """Where the kernel offers no mark to reset."""
    process, done, peak = psutil.Process(), threading.Event(), 0

    def poll() -> None:
        nonlocal peak
        while not done.wait(_POLL_SECONDS):
            peak = max(peak, process.memory_info().rss)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        call()
    finally:
        done.set()
        thread.join()
    return peak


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
