"""
Wait for every device that the job uses, but not for good: one whose NCCL peer has died never finishes.

This machine's accelerator, asked without initialising it or opening a context on it.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch

from profiler.capture.private.threads import start_thread
from profiler.capture.private.torch_state import cuda_context_test
from profiler.common.accelerators import available_accelerators, used_accelerators
from profiler.common.errors import describe


def accelerator() -> Any:
    """`torch.cuda` or its like, if it keeps memory statistics. Otherwise None."""
    return next((module for _, module in available_accelerators(torch) if hasattr(module, "memory_allocated")), None)


def device_in_use(device: Any) -> int | None:
    """The one that holds most of the job's tensors, and so has a context already."""
    if device is None or not device.is_initialized():
        return None
    try:
        allocated, index = max((device.memory_allocated(index), index) for index in range(device.device_count()))
    except RuntimeError:  # An allocator that the job has plugged in keeps no statistics.
        return next(iter(contexts(device)), None)
    return index if allocated else None


def contexts(device: Any) -> list[int]:
    """The devices of this kind that the job has used. It is initialised."""
    indexes = range(device.device_count())
    if device is torch.cuda and (has_context := cuda_context_test()):
        return [index for index in indexes if has_context(index)]
    with contextlib.suppress(RuntimeError, AttributeError):
        if reserving := [index for index in indexes if device.memory_reserved(index)]:
            return reserving
    return [device.current_device()]


def is_capturing_graph() -> bool:
    """Whether this thread is. Starting or stopping a recording would ruin the graph."""
    with contextlib.suppress(RuntimeError):  # After a device error.
        return any(getattr(module, "is_current_stream_capturing", bool)() for _, module in used_accelerators(torch))
    return False


def memory_figures(device: Any, index: int) -> tuple[int, int, int, int]:
    """The bytes that are allocated, spare and reserved, and the most that has been allocated."""
    statistics = device.memory_stats(index)
    allocated, reserved, peak = (
        statistics.get(key, 0)
        for key in ("allocated_bytes.all.current", "reserved_bytes.all.current", "allocated_bytes.all.peak")
    )
    return allocated, max(device.get_device_properties(index).total_memory - allocated, 0), reserved, peak


def spare_bytes_at_peak(device: Any) -> int | None:
    index = device_in_use(device)
    if index is None or not hasattr(device, "get_device_properties") or not hasattr(device, "max_memory_reserved"):
        return None
    return int(device.get_device_properties(index).total_memory - device.max_memory_reserved(index))


def peak_bytes(used: list[tuple[Any, int]]) -> int | None:
    """The most that any of these devices has held. Each is given as its module and its index."""
    with contextlib.suppress(RuntimeError, AttributeError):  # Its allocator keeps no statistics.
        return max((int(module.max_memory_allocated(index)) for module, index in used), default=None)
    return None


_LOOK_SECONDS = 0.05


def wait_for_devices(patience_seconds: Callable[[], float]) -> str | None:
    """Returns why they have not finished, if so. The patience is asked for again and again, since SIGTERM cuts it."""
    used = [(module, index) for _, module in used_accelerators(torch) for index in contexts(module)]
    if not used:
        return None
    errors: list[Exception] = []
    try:
        thread = start_thread("device-wait", _synchronise, used, errors)
    except RuntimeError:  # Python starts no thread while it is exiting.
        return _poll(used, patience_seconds)

    def is_done() -> bool:
        thread.join(_LOOK_SECONDS)
        return not thread.is_alive()

    return _wait(is_done, patience_seconds) or (_reported(errors[0]) if errors else None)


def _synchronise(used: list[tuple[Any, int]], errors: list[Exception]) -> None:
    for module, index in used:
        try:
            module.set_device(index)  # A new thread begins on device 0, where this rank may have no context.
            module.synchronize(index)
        except Exception as error:
            errors.append(error)


def _poll(used: list[tuple[Any, int]], patience_seconds: Callable[[], float]) -> str | None:
    """This only sees each device's current stream."""

    def is_done() -> bool:
        time.sleep(_LOOK_SECONDS)
        return all(module.current_stream(index).query() for module, index in used)

    try:
        return _wait(is_done, patience_seconds)
    except RuntimeError as error:
        return _reported(error)


def _wait(is_done: Callable[[], bool], patience_seconds: Callable[[], float]) -> str | None:
    began = time.monotonic()
    while not is_done():
        if time.monotonic() - began >= (seconds := patience_seconds()):
            return f"the device did not finish its work within {seconds:g} s, so its last kernels are missing"
    return None


def _reported(error: Exception) -> str:
    return f"the device reported an error ({describe(error)[:200]})"
