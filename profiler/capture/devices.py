"""This machine's accelerator, asked without synchronising it or opening a context on it."""

from typing import Any

import torch

from profiler.accelerators import available_accelerators


def accelerator() -> Any:
    """`torch.cuda` or its like, if it keeps memory statistics. Otherwise None."""
    return next((module for _, module in available_accelerators(torch) if hasattr(module, "memory_allocated")), None)


def allocated_bytes(device: Any) -> int | None:
    if device is None or not device.is_initialized():
        return None
    return sum(device.memory_allocated(index) for index in range(device.device_count()))


def device_in_use(device: Any) -> int | None:
    """The one that holds most of the job's tensors, and so has a context already."""
    if device is None or not device.is_initialized():
        return None
    allocated, index = max((device.memory_allocated(index), index) for index in range(device.device_count()))
    return index if allocated else None


def spare_bytes(device: Any) -> int | None:
    index = device_in_use(device)
    if index is None or not hasattr(device, "get_device_properties"):
        return None
    return int(device.get_device_properties(index).total_memory - device.memory_allocated(index))
