"""Questions about the job's GPUs and other accelerators, and the wait for them to finish their work.

Nothing here initialises an accelerator, or opens a context on a device that the job has not used.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from profiler.capture.private.threads import start_thread
from profiler.capture.private.torch_state import find_cuda_context_check
from profiler.common.accelerators import available_accelerators, used_accelerators
from profiler.common.errors import describe

DeviceModule: TypeAlias = Any
"""`torch.cuda`, `torch.xpu` or their like. They share no type, and each lacks some of the others' functions."""
Device = tuple[DeviceModule, int]
"""One device, as its module and its index."""

# How often a wait for devices checks whether they have finished, or its time is up.
_POLL_SECONDS = 0.05
# A device's error message is cut to this length.
_MAX_ERROR_LENGTH = 200


class MemoryFigures(NamedTuple):
    """A device's memory, as torch's allocator counts it."""

    allocated_bytes: int
    spare_bytes: int
    reserved_bytes: int
    peak_bytes: int
    """The most that has been allocated."""


def accelerator() -> DeviceModule:
    """Return the module of this machine's accelerator, or None if it has none that keeps memory statistics."""
    for _, module in available_accelerators(torch):
        if hasattr(module, "memory_allocated"):
            return module
    return None


def device_in_use(module: DeviceModule) -> int | None:
    """Return the index of the device that holds most of the job's tensors, and so has a context already."""
    if module is None or not module.is_initialized():
        return None
    try:
        allocated_bytes, index = max((module.memory_allocated(index), index) for index in range(module.device_count()))
    except RuntimeError:  # An allocator that the job has plugged in keeps no statistics.
        used_indexes = used_device_indexes(module)
        return used_indexes[0] if used_indexes else None
    return index if allocated_bytes else None


def used_device_indexes(module: DeviceModule) -> list[int]:
    """Return the indexes of the devices on which the job has a context. The module must be initialised."""
    indexes = range(module.device_count())
    if module is torch.cuda:
        has_context = find_cuda_context_check()
        if has_context:
            return [index for index in indexes if has_context(index)]
    with contextlib.suppress(RuntimeError, AttributeError):  # Its allocator keeps no statistics.
        indexes_with_memory = [index for index in indexes if module.memory_reserved(index)]
        if indexes_with_memory:
            return indexes_with_memory
    return [module.current_device()]


def is_capturing_graph() -> bool:
    """Return whether this thread is capturing a CUDA graph, which starting or stopping a recording would ruin."""
    with contextlib.suppress(RuntimeError):  # This is raised after a device error.
        for _, module in used_accelerators(torch):
            is_capturing = getattr(module, "is_current_stream_capturing", None)
            if is_capturing is not None and is_capturing():
                return True
    return False


def memory_figures(module: DeviceModule, index: int) -> MemoryFigures:
    statistics = module.memory_stats(index)
    allocated_bytes = statistics.get("allocated_bytes.all.current", 0)
    total_bytes = module.get_device_properties(index).total_memory
    return MemoryFigures(
        allocated_bytes=allocated_bytes,
        spare_bytes=max(total_bytes - allocated_bytes, 0),
        reserved_bytes=statistics.get("reserved_bytes.all.current", 0),
        peak_bytes=statistics.get("allocated_bytes.all.peak", 0),
    )


def spare_bytes_at_peak(module: DeviceModule) -> int | None:
    """Return how much of the job's device was left when the allocator had reserved most, if that is known."""
    index = device_in_use(module)
    if index is None or not hasattr(module, "get_device_properties") or not hasattr(module, "max_memory_reserved"):
        return None
    return int(module.get_device_properties(index).total_memory - module.max_memory_reserved(index))


def peak_bytes(devices: list[Device]) -> int | None:
    """Return the most that has been allocated on any of these devices, if that is known."""
    with contextlib.suppress(RuntimeError, AttributeError):  # Its allocator keeps no statistics.
        return max((int(module.max_memory_allocated(index)) for module, index in devices), default=None)
    return None


def wait_for_devices(timeout_seconds: Callable[[], float]) -> str | None:
    """Wait for every device that the job uses. Return why they have not finished, or None if they have.

    The wait needs a timeout, since a device whose NCCL peer has died never finishes. The timeout is a function that is
    called again and again, since SIGTERM shortens it.
    """
    devices = [(module, index) for _, module in used_accelerators(torch) for index in used_device_indexes(module)]
    if not devices:
        return None
    errors: list[Exception] = []
    try:
        thread = start_thread("device-wait", _synchronise, devices, errors)
    except RuntimeError:  # Python starts no thread while it is exiting.
        return _poll_current_streams(devices, timeout_seconds)

    def has_finished() -> bool:
        thread.join(_POLL_SECONDS)
        return not thread.is_alive()

    if timed_out := _wait_until(has_finished, timeout_seconds):
        return timed_out
    return _describe_device_error(errors[0]) if errors else None


def _synchronise(devices: list[Device], errors: list[Exception]) -> None:
    """Synchronise each device, and add what they raise to `errors`. This blocks, so it gets a thread of its own."""
    for module, index in devices:
        try:
            module.set_device(index)  # A new thread begins on device 0, where this rank may have no context.
            module.synchronize(index)
        except Exception as error:
            errors.append(error)


def _poll_current_streams(devices: list[Device], timeout_seconds: Callable[[], float]) -> str | None:
    """Wait like `wait_for_devices`, but without a thread. This only sees each device's current stream."""

    def has_finished() -> bool:
        time.sleep(_POLL_SECONDS)
        return all(module.current_stream(index).query() for module, index in devices)

    try:
        return _wait_until(has_finished, timeout_seconds)
    except RuntimeError as error:
        return _describe_device_error(error)


def _wait_until(has_finished: Callable[[], bool], timeout_seconds: Callable[[], float]) -> str | None:
    """Call `has_finished`, which waits for a moment, until it is true. Return a message if the time is up first."""
    began = time.monotonic()
    while not has_finished():
        waited_seconds = time.monotonic() - began
        timeout = timeout_seconds()
        if waited_seconds >= timeout:
            return f"the device did not finish its work within {timeout:g} s, so its last kernels are missing"
    return None


def _describe_device_error(error: Exception) -> str:
    return f"the device reported an error ({describe(error)[:_MAX_ERROR_LENGTH]})"
