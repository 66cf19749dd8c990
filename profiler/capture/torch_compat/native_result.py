"""Export and free a finished recording without the GIL, so that another thread can do it.

Torch's Python wrappers hold the lock throughout. The C++ functions below them need none. We call those only where we
can tell that it is sound: on releases that were tested, with the expected symbols, and once the object's first field
has been read back.
"""

import ctypes
import os
from pathlib import Path
from typing import Any

import torch

from profiler.capture.torch_compat.native import native_function, release

_TESTED_RELEASES = ((2, 13), (2, 16))
_CLASS = "_ZN5torch8autograd8profiler14ProfilerResult"
# The name also says that strings have the layout of `_String`.
_save = native_function(f"{_CLASS}4saveERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE")
_destroy, _construct_empty = native_function(f"{_CLASS}D1Ev"), native_function(f"{_CLASS}C1Ev")


class _String(ctypes.Structure):
    _fields_ = [("text", ctypes.c_char_p), ("length", ctypes.c_size_t), ("capacity", ctypes.c_size_t * 2)]


class NativeResult:
    """Use `find_native_result` to get one. Call `save` at most once, and then `free`."""

    def __init__(self, result: Any, address: int) -> None:
        self._result, self._address = result, ctypes.c_void_p(address)
        # A child that is forked meanwhile must never destroy its copy, which may be half freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(result))

    def save(self, path: str | Path) -> None:
        text = os.fsencode(path)
        _save(self._address, ctypes.byref(_String(text, len(text), (len(text), 0))))

    def free(self) -> None:
        # Python will destroy the object too, so an empty one takes its place.
        _destroy(self._address)
        _construct_empty(self._address)
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._result))


def find_native_result(profile: Any) -> NativeResult | None:
    if not (_TESTED_RELEASES[0] <= release() <= _TESTED_RELEASES[1] and _save and _destroy and _construct_empty):
        return None
    if not all(_is_torchs_own(owner.export_chrome_trace) for owner in (profile, profile.profiler)):
        return None
    result = profile.profiler.kineto_results
    if not isinstance(result, torch._C._autograd._ProfilerResult):
        return None
    # pybind11 keeps the pointer to the C++ object right after Python's own header.
    address = ctypes.c_void_p.from_address(id(result) + object.__basicsize__).value
    if not address or ctypes.c_uint64.from_address(address).value != result.trace_start_ns():
        return None
    return NativeResult(result, address)


def _is_torchs_own(method: Any) -> bool:
    """Other code may have replaced the export, and going around it would lose what it adds."""
    code = getattr(method, "__code__", None)
    return code is not None and code.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep)
