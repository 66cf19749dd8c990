"""Reach C++ functions that torch exports but Python does not wrap. The names are those of its builds for Linux."""

import ctypes
import functools
from typing import Any

import torch


class SharedPointer(ctypes.Structure):
    # Larger than a std::shared_ptr, so that ctypes too has it returned through memory.
    _fields_ = [("words", ctypes.c_void_p * 4)]


@functools.cache
def native_function(symbol: str, returns: Any = None) -> Any:
    """None if this build lacks it. A call releases the GIL, and a C++ exception in it ends the process."""
    try:
        function = ctypes.CDLL(torch._C.__file__)[symbol]
    except (OSError, AttributeError):
        return None
    function.restype = returns
    return function


def release() -> tuple[int, ...]:
    """Such as (2, 13)."""
    return tuple(map(int, torch.__version__.split(".")[:2]))
