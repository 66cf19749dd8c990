"""The kinds of accelerator that torch can drive."""

from collections.abc import Iterator
from typing import Any

# Each is `torch.<name>`. The number is its c10::DeviceType, which traces use. Ascend takes torch's private slot.
ACCELERATORS = {"cuda": 1, "npu": 20, "xpu": 12, "mtia": 19, "hpu": 15, "mps": 13, "hip": 6}


def available_accelerators(torch: Any) -> Iterator[tuple[str, Any]]:
    """The name and the module of each that this machine has. The caller passes torch, which analysis never loads."""
    for name, module in _modules(torch):
        # `is_available` would start CUDA's driver, which a forked child could then not use. Counting does not.
        is_cuda = name == "cuda" and torch.backends.cuda.is_built()
        if module.device_count() if is_cuda else module.is_available():
            yield name, module


def used_accelerators(torch: Any) -> Iterator[tuple[str, Any]]:
    """Those that this process has initialised."""
    return ((name, module) for name, module in _modules(torch) if getattr(module, "is_initialized", bool)())


def _modules(torch: Any) -> Iterator[tuple[str, Any]]:
    # Ascend comes first, since `transfer_to_npu` makes `torch.cuda` stand for it in all but its native functions.
    for name in sorted(ACCELERATORS, key=lambda name: name != "npu"):
        if (module := getattr(torch, name, None)) is not None:
            yield name, module
