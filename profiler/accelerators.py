"""The kinds of accelerator that torch can drive."""

from collections.abc import Iterator
from typing import Any

# Each is `torch.<name>`. The number is its c10::DeviceType, which traces use. Ascend takes torch's private slot.
ACCELERATORS = {"cuda": 1, "npu": 20, "xpu": 12, "mtia": 19, "hpu": 15, "mps": 13, "hip": 6}


def available_accelerators(torch: Any) -> Iterator[tuple[str, Any]]:
    """The name and the module of each that this machine has. The caller passes torch, which analysis never loads."""
    for name in ACCELERATORS:
        module = getattr(torch, name, None)
        if module is not None and module.is_available():
            yield name, module
