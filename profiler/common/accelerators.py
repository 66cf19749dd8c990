"""The kinds of accelerator that torch can drive.

The functions take the `torch` module as an argument, since the analysis imports this file too and never loads torch.
"""

from collections.abc import Iterator
from types import ModuleType

# Each name is that of a module `torch.<name>`. The number is its c10::DeviceType, which traces use. Ascend's `npu`
# takes torch's private slot.
ACCELERATORS = {"cuda": 1, "npu": 20, "xpu": 12, "mtia": 19, "hpu": 15, "mps": 13, "hip": 6}


def available_accelerators(torch: ModuleType) -> Iterator[tuple[str, ModuleType]]:
    """Yield the name and the module of each accelerator that this machine has."""
    for name, module in _device_modules(torch):
        if name == "cuda" and torch.backends.cuda.is_built():
            # `is_available` would start CUDA's driver, which a forked child could then not use. Counting does not.
            is_available = bool(module.device_count())
        else:
            is_available = module.is_available()
        if is_available:
            yield name, module


def used_accelerators(torch: ModuleType) -> Iterator[tuple[str, ModuleType]]:
    """Yield the name and the module of each accelerator that this process has initialised."""
    for name, module in _device_modules(torch):
        if hasattr(module, "is_initialized") and module.is_initialized():
            yield name, module


def _device_modules(torch: ModuleType) -> Iterator[tuple[str, ModuleType]]:
    # Ascend comes first, since `transfer_to_npu` makes `torch.cuda` stand for it in all but its native functions.
    for name in sorted(ACCELERATORS, key=lambda name: name != "npu"):
        module = getattr(torch, name, None)
        if module is not None:
            yield name, module
