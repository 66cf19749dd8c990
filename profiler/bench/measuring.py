"""Measure one function: the time of its calls, and its peak memory.

This file also sets the conditions of a measurement (the device, the seeds and the threads), and describes the machine.
Comparing functions and benchmarking models both build on it.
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
from types import ModuleType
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

# Writing this to /proc/self/clear_refs makes the kernel forget the highest resident memory so far.
_RESET_HIGH_WATER_MARK = "5"
_MEMORY_POLL_SECONDS = 0.0005
# NumPy takes only seeds below this.
_NUMPY_SEED_LIMIT = 2**32
# The description of the machine has the version of each of these that is installed.
_OPTIONAL_PACKAGES = ("transformers", "onnx", "onnxruntime", "onnxruntime-gpu")


# Users' checkpoints may hold this class, so it keeps its module, its name and its fields.
@dataclass(frozen=True, kw_only=True)
class Measurement(LatencyStats):
    """The latency and peak memory of a function, and the conditions under which they were measured."""

    peak_host_bytes: int | None
    added_host_bytes: int | None
    peak_device_bytes: int | None
    warmup: int
    seed: int
    threads: int
    device: str
    machine: dict[str, Any]


@dataclass(frozen=True)
class PeakMemory:
    """The memory of one call. A field is None if it was not measured."""

    peak_host_bytes: int | None = None
    """The process's resident memory at its highest."""
    added_host_bytes: int | None = None
    """How far that is above what it was before the call."""
    peak_device_bytes: int | None = None
    """The most that torch's allocator had handed out on the device."""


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
    with fixed_seed_and_threads(seed, threads):
        for _ in range(warmup):
            fn()
        torch_device = device_in_use(device)
        call = synchronized(fn, torch_device)
        if synchronize := synchronizer(torch_device):
            synchronize()
        with garbage_collector_off():
            times_ns = time_calls(call, runs)
        peak = _measure_peak_memory(call, torch_device) if memory else PeakMemory()
        stats = latency_stats((time_ns / 1e9 for time_ns in times_ns), batch_size)
        return Measurement(
            **vars(stats),
            **vars(peak),
            warmup=warmup,
            seed=seed,
            threads=torch.get_num_threads(),
            device=str(torch_device),
            machine=describe_machine(torch_device),
        )


def time_calls(call: Callable[[], object], runs: int) -> list[int]:
    """Make `runs` calls, and return the nanoseconds of each."""
    times_ns = []
    for _ in itertools.repeat(None, runs):
        start_ns = perf_counter_ns()
        call()
        times_ns.append(perf_counter_ns() - start_ns)
    return times_ns


@contextlib.contextmanager
def garbage_collector_off() -> Iterator[None]:
    """Turn the garbage collector off, as timeit does. A collection would charge one call for the garbage of all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


# The device.


def require_device(name: str) -> torch.device:
    """Return the device of this name. Raise ProfilerError if there is no such device, or it cannot be used here."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ProfilerError(
            f"{name!r} is not a device. Use cpu, cuda or cuda:N, or another that torch knows."
        ) from None
    if device.type == "cpu":
        return device
    module = getattr(torch, device.type, None)
    if module and module.is_available() and (device.index or 0) < module.device_count():
        return device
    raise ProfilerError(
        f"The device {name} is not available to this build of torch on this machine. Use cpu, or a machine that has it."
    )


def device_in_use(name: str | None) -> torch.device:
    """Return the named device, or else the accelerator that this process has already used, or else the CPU."""
    if name is not None:
        return require_device(str(name))
    for device_type, module in available_accelerators(torch):
        if not hasattr(module, "is_initialized") or module.is_initialized():
            return torch.device(device_type)
    return torch.device("cpu")


def synchronizer(device: torch.device) -> Callable[[], None] | None:
    """Return a function that waits until the device has finished its work, or None for the CPU."""
    if device.type == "cpu":
        return None
    synchronize = getattr(torch, device.type).synchronize
    if device.index is None:
        return synchronize
    return lambda: synchronize(device)


def synchronized(fn: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Return a function that calls `fn`, and then waits until the device has finished."""
    synchronize = synchronizer(device)
    if synchronize is None:
        return fn

    def call_and_wait() -> object:
        result = fn()  # It stays alive until the device has finished.
        synchronize()
        return result

    return call_and_wait


# Seeds, threads and the machine.


@contextlib.contextmanager
def fixed_seed_and_threads(seed: int, threads: int | None) -> Iterator[None]:
    """Set the seeds and the thread count, and give the caller's back afterwards."""
    if threads is not None and threads < 1:
        raise ProfilerError(f"threads cannot be {threads}: use 1 or more.")
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    callers_threads = torch.get_num_threads()
    device_states = [(module, module.get_rng_state_all()) for module in _accelerators_with_generators()]
    set_seed(seed)
    torch.set_num_threads(threads or callers_threads)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        for module, state in device_states:
            module.set_rng_state_all(state)
        torch.set_num_threads(callers_threads)


def set_seed(seed: int) -> None:
    """Seed Python, NumPy and torch, including the accelerators that this process has used."""
    random.seed(seed)
    np.random.seed(seed % _NUMPY_SEED_LIMIT)
    # `torch.manual_seed` would also queue a seed for devices not yet in use, in place of the caller's.
    torch.default_generator.manual_seed(seed)
    for module in _accelerators_with_generators():
        module.manual_seed_all(seed)


def describe_machine(device: torch.device) -> dict[str, Any]:
    """Return the versions and the hardware, as they are stored with a measurement."""
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "step-profiler": __version__,
    }
    for package in _OPTIONAL_PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "versions": versions,
        "platform": platform.platform(),
        "processor": processor_name(),
        "cores": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "accelerator": _accelerator_name(device),
    }


def _accelerators_with_generators() -> list[ModuleType]:
    return [module for _, module in used_accelerators(torch) if hasattr(module, "get_rng_state_all")]


def _accelerator_name(device: torch.device) -> str | None:
    get_device_name = getattr(getattr(torch, device.type), "get_device_name", None)
    if get_device_name and device.type != "cpu":
        return get_device_name(device)
    return None


# Peak memory.


def _measure_peak_memory(call: Callable[[], object], device: torch.device) -> PeakMemory:
    """Make one call, and return its peak memory. High-water marks catch the spikes that polling would miss."""
    device_module = getattr(torch, device.type)
    has_allocator_stats = hasattr(device_module, "reset_peak_memory_stats")
    gc.collect()
    return_freed_memory()  # Otherwise the call would reuse what earlier calls freed, unseen.
    if has_allocator_stats:
        device_module.reset_peak_memory_stats(device)
    bytes_before = psutil.Process().memory_info().rss
    if _reset_high_water_mark():
        call()
        peak_bytes = _read_high_water_mark()
    else:
        peak_bytes = _poll_peak_during(call)
    return PeakMemory(
        peak_host_bytes=max(peak_bytes, bytes_before),
        added_host_bytes=max(peak_bytes - bytes_before, 0),
        peak_device_bytes=device_module.max_memory_allocated(device) if has_allocator_stats else None,
    )


def _reset_high_water_mark() -> bool:
    """Have the kernel forget this process's highest resident memory. Return False where it offers no way to."""
    try:
        Path("/proc/self/clear_refs").write_text(_RESET_HIGH_WATER_MARK)
    except OSError:
        return False
    return True


def _read_high_water_mark() -> int:
    status = Path("/proc/self/status").read_text()
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", status)[0]
    return int(kibibytes) * 1024


def _poll_peak_during(call: Callable[[], object]) -> int:
    """Make the call, and return the most resident memory that another thread has seen meanwhile."""
    process = psutil.Process()
    is_done = threading.Event()
    peak_bytes = 0

    def poll() -> None:
        nonlocal peak_bytes
        while not is_done.wait(_MEMORY_POLL_SECONDS):
            peak_bytes = max(peak_bytes, process.memory_info().rss)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        call()
    finally:
        is_done.set()
        thread.join()
    return peak_bytes
