"""This machine's accelerator, asked without initialising it or opening a context on it."""

import contextlib
from typing import Any

import torch

from profiler.accelerators import available_accelerators, used_accelerators
from profiler.capture.torch_compat.cuda_contexts import cuda_context_test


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
