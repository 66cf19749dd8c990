"""
End the thread that Kineto starts to poll its own config file.

At exit Kineto waits for that thread. The child of a fork does not have it, and would wait for ever. Recording works
without it. Every supported release needs this.

Export and free a finished recording without the GIL, so that another thread can do it.

Torch's Python wrappers hold the lock throughout. The C++ functions below them need none. We call those only where we
can tell that it is sound: on releases that were tested, with the expected symbols, and once the object's first field
has been read back.

Change which threads can still reach a profiler's state. No release has a call for this.

Torch keeps that state in a node of `c10::ThreadLocalDebugInfo`. Work that a thread hands on, such as a collective,
carries a reference to the same node.

Reach C++ functions that torch exports but Python does not wrap. The names are those of its builds for Linux.
"""

import ctypes
import functools
import os
import threading
import time
from pathlib import Path
from typing import Any

import torch

from profiler.capture.private.distributed import gloo_groups
from profiler.capture.private.threads import start_thread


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


# `_Node` has been checked against the header c10/util/ThreadLocalDebugInfo.h of each of these releases.
_CHECKED_RELEASES = {(2, minor) for minor in range(6, 17)}
# For a thread that is writing an event at this very moment.
_GRACE_SECONDS = 0.002
_CLASS = "_ZN3c1020ThreadLocalDebugInfo"
_current = native_function(f"{_CLASS}7currentEv", SharedPointer)
_replace = native_function(f"{_CLASS}22_forceCurrentDebugInfoESt10shared_ptrIS0_E")
_get = native_function(f"{_CLASS}3getENS_13DebugInfoKindE", ctypes.c_void_p)
_pop = native_function(f"{_CLASS}4_popENS_13DebugInfoKindE", SharedPointer)
_push = native_function(f"{_CLASS}5_pushENS_13DebugInfoKindESt10shared_ptrINS_13DebugInfoBaseEE")


class _Node(ctypes.Structure):
    _fields_ = [("state", ctypes.c_void_p), ("state_owner", ctypes.c_void_p), ("kind", ctypes.c_void_p)]


def can_cut_off_work() -> bool:
    return release() in _CHECKED_RELEASES and all((_current, _replace, _get, _pop, _push))


def cut_off_handed_on_work() -> bool:
    """Call just before the profiler stops. False if work that is still in flight could then crash the job.

    A collective on gloo or MPI that ends after the stop would write its end time into freed memory. So this thread
    gets a new node, and the old one is emptied: the collective then finds no profiler, and writes nothing. That holds
    however it was begun, from Python, by DDP or as a functional collective.
    """
    return not gloo_groups() or (can_cut_off_work() and _empty_the_node())


def _empty_the_node() -> bool:
    """False if this build does not look as expected, and nothing was changed."""
    old = _current()
    node = _Node.from_address(old.words[0]) if old.words[0] else None
    is_as_expected = bool(node and node.state and _get(ctypes.c_void_p(node.kind)) == node.state)
    if node and is_as_expected:
        kind = ctypes.c_void_p(node.kind)
        _push(kind, ctypes.byref(_pop(kind)))
        node.state = None
        time.sleep(_GRACE_SECONDS)
    # Handing each reference back to torch is the only way to release it.
    new = _current()
    _replace(ctypes.byref(old))
    _replace(ctypes.byref(new))
    return is_as_expected


def take_profiler_from_thread() -> None:
    """Allocations are reported to whatever profiler the thread has."""
    if _current and _replace:
        _current()  # A reference that is never dropped, so that the profiler's destructor does not run.
        _replace(ctypes.byref(SharedPointer()))


_TESTED_RELEASES = ((2, 13), (2, 16))
_CLASS_OF_NATIVE_RESULT = "_ZN5torch8autograd8profiler14ProfilerResult"
# The name also says that strings have the layout of `_String`.
_save = native_function(f"{_CLASS_OF_NATIVE_RESULT}4saveERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE")
_destroy, _construct_empty = (
    native_function(f"{_CLASS_OF_NATIVE_RESULT}D1Ev"),
    native_function(f"{_CLASS_OF_NATIVE_RESULT}C1Ev"),
)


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


_loader = native_function("_ZN9libkineto12ConfigLoader8instanceEv", ctypes.c_void_p)
_stop_thread = native_function("_ZN9libkineto12ConfigLoader10stopThreadEv")


def end_config_thread() -> bool:
    """Whether it has ended. It stays for users of Kineto's daemon or config file, whose requests it serves."""
    is_in_use = {"KINETO_USE_DAEMON", "KINETO_CONFIG"} & os.environ.keys() or os.path.exists("/etc/libkineto.conf")
    if is_in_use or not (_loader and _stop_thread):
        return False
    try:
        ending = _start_ending(os.getpid())
    except RuntimeError:  # Python starts no thread while it is exiting.
        return False
    return not ending.is_alive()


@functools.cache
def _start_ending(_process: int) -> threading.Thread:
    # Kineto's thread can miss the call to end, and then sleeps for minutes. So the job does not make the call itself.
    ending = start_thread("kineto-config", _stop_thread, ctypes.c_void_p(_loader()))
    ending.join(0.5)
    return ending
