"""Peak memory of one call. High-water marks catch the spikes that polling misses."""

import gc
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from profiler.host_memory import return_freed_memory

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
