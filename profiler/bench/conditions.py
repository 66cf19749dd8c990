"""The conditions of a measurement: device, seed and threads, and a record of the machine."""

import contextlib
import platform
import random
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import numpy as np
import psutil
import torch

from profiler import __version__
from profiler.accelerators import available_accelerators, used_accelerators
from profiler.errors import ProfilerError
from profiler.store.cpu_rates import processor_name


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
