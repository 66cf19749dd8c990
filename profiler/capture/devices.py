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
