"""Call C++ functions that torch exports but Python does not wrap. The symbols are those of its builds for Linux.

They serve three purposes: to change which threads can still reach a profiler's state, to export and free a recording
without the GIL, and to end Kineto's config thread. A mistake here crashes the job, so each first checks that this
build of torch is as expected.
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from profiler.capture.private.distributed import host_backend_groups
from profiler.capture.private.threads import start_thread
from profiler.capture.private.torch_state import torch_release

# `_Node` has been checked against the header c10/util/ThreadLocalDebugInfo.h of each of these releases.
_CHECKED_RELEASES = {(2, minor) for minor in range(6, 17)}
# `NativeResult` has been tested on the releases from the first of these to the last.
_FIRST_NATIVE_EXPORT_RELEASE = (2, 13)
_LAST_NATIVE_EXPORT_RELEASE = (2, 16)
# Once a profiler's node is emptied, a thread that is writing an event at that very moment gets this long to finish.
_GRACE_SECONDS = 0.002
# How long the job waits, once, for Kineto's config thread to end.
_CONFIG_THREAD_SECONDS = 0.5

# How the mangled names of each C++ class's methods begin.
_DEBUG_INFO = "_ZN3c1020ThreadLocalDebugInfo"
_PROFILER_RESULT = "_ZN5torch8autograd8profiler14ProfilerResult"
_CONFIG_LOADER = "_ZN9libkineto12ConfigLoader"


@functools.cache
def _native_function(symbol: str, returns: type | None = None) -> Any:
    """Return a function of torch's libraries, or None if this build lacks it.

    A call releases the GIL, and a C++ exception in it ends the process.
    """
    try:
        function = ctypes.CDLL(torch._C.__file__)[symbol]
    except (OSError, AttributeError):
        return None
    function.restype = returns
    return function


# Which threads can reach a profiler's state
#
# Torch keeps that state in a node of `c10::ThreadLocalDebugInfo`. Work that a thread hands on, such as a collective,
# carries a reference to the same node. No release has a call to change that.


class _SharedPointer(ctypes.Structure):
    """A `std::shared_ptr`. This is larger than the real one, so that ctypes too has it returned through memory."""

    _fields_ = [("words", ctypes.c_void_p * 4)]


class _Node(ctypes.Structure):
    """The first fields of a `c10::ThreadLocalDebugInfo`."""

    _fields_ = [("state", ctypes.c_void_p), ("state_owner", ctypes.c_void_p), ("kind", ctypes.c_void_p)]


_current_node = _native_function(f"{_DEBUG_INFO}7currentEv", _SharedPointer)
_replace_node = _native_function(f"{_DEBUG_INFO}22_forceCurrentDebugInfoESt10shared_ptrIS0_E")
_get_state = _native_function(f"{_DEBUG_INFO}3getENS_13DebugInfoKindE", ctypes.c_void_p)
_pop_state = _native_function(f"{_DEBUG_INFO}4_popENS_13DebugInfoKindE", _SharedPointer)
_push_state = _native_function(f"{_DEBUG_INFO}5_pushENS_13DebugInfoKindESt10shared_ptrINS_13DebugInfoBaseEE")


def can_detach_pending_collectives() -> bool:
    """Return whether this build of torch lets us cut collectives in flight off from the profiler."""
    functions = (_current_node, _replace_node, _get_state, _pop_state, _push_state)
    return torch_release() in _CHECKED_RELEASES and all(functions)


def detach_pending_collectives() -> bool:
    """Cut collectives in flight off from this thread's profiler. Call this just before the profiler stops.

    A collective on gloo or MPI that ends after the stop would write its end time into freed memory. So this thread
    gets a new node, and the old one is emptied: the collective then finds no profiler, and writes nothing. That holds
    however it was begun, from Python, by DDP or as a functional collective.

    The result is False if work that is still in flight could crash the job after the stop.
    """
    if not host_backend_groups():
        return True
    return can_detach_pending_collectives() and _empty_the_node()


def take_profiler_from_thread() -> None:
    """Leave this thread without a profiler, since allocations are reported to whatever profiler the thread has."""
    if _current_node and _replace_node:
        _current_node()  # This reference is never dropped, so that the profiler's destructor does not run.
        _replace_node(ctypes.byref(_SharedPointer()))


def _empty_the_node() -> bool:
    """Move this thread's profiler to a new node, and empty the old one.

    The result is False if this build does not look as expected, and then nothing has been changed.
    """
    old = _current_node()
    node = _Node.from_address(old.words[0]) if old.words[0] else None
    is_as_expected = bool(node and node.state and _get_state(ctypes.c_void_p(node.kind)) == node.state)
    if node and is_as_expected:
        kind = ctypes.c_void_p(node.kind)
        _push_state(kind, ctypes.byref(_pop_state(kind)))
        node.state = None
        time.sleep(_GRACE_SECONDS)
    # Handing each reference back to torch is the only way to release it.
    new = _current_node()
    _replace_node(ctypes.byref(old))
    _replace_node(ctypes.byref(new))
    return is_as_expected


# Exporting without the GIL


class _String(ctypes.Structure):
    """A `std::string` of libstdc++."""

    _fields_ = [("text", ctypes.c_char_p), ("length", ctypes.c_size_t), ("capacity", ctypes.c_size_t * 2)]


# This symbol also says that strings have the layout of `_String`.
_save_result = _native_function(f"{_PROFILER_RESULT}4saveERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE")
_destroy_result = _native_function(f"{_PROFILER_RESULT}D1Ev")
_construct_empty_result = _native_function(f"{_PROFILER_RESULT}C1Ev")


class NativeResult:
    """A finished recording that can be exported and freed without the GIL, so that another thread can do it.

    Torch's Python wrappers hold the GIL throughout, though the C++ functions below them do not need it.
    Use `find_native_result` to get one. Call `save` at most once, and then `free`.
    """

    def __init__(self, result: object, address: int) -> None:
        self._result = result
        self._address = ctypes.c_void_p(address)
        # A child that is forked meanwhile must never destroy its copy, which may be half freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(result))

    def save(self, path: str | Path) -> None:
        """Write the recording as a Chrome trace."""
        text = os.fsencode(path)
        native_path = _String(text, len(text), (len(text), 0))
        _save_result(self._address, ctypes.byref(native_path))

    def free(self) -> None:
        """Free the recording's events."""
        _destroy_result(self._address)
        # Python will destroy the object too, so an empty one takes its place.
        _construct_empty_result(self._address)
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._result))


def find_native_result(profile: torch.profiler.profile) -> NativeResult | None:
    """Return the C++ result of a profile that has stopped, or None unless we can tell that using it is sound.

    That takes a release that was tested, the expected symbols, and reading the object's first field back.
    """
    if not _FIRST_NATIVE_EXPORT_RELEASE <= torch_release() <= _LAST_NATIVE_EXPORT_RELEASE:
        return None
    if not (_save_result and _destroy_result and _construct_empty_result):
        return None
    # Other code may have replaced the export, and going around it would lose what it adds.
    if not all(_is_defined_by_torch(owner.export_chrome_trace) for owner in (profile, profile.profiler)):
        return None
    result = profile.profiler.kineto_results
    if not isinstance(result, torch._C._autograd._ProfilerResult):
        return None
    # pybind11 keeps the pointer to the C++ object right after Python's own header.
    address = ctypes.c_void_p.from_address(id(result) + object.__basicsize__).value
    if not address or ctypes.c_uint64.from_address(address).value != result.trace_start_ns():
        return None
    return NativeResult(result, address)


def _is_defined_by_torch(method: Callable[..., object]) -> bool:
    code = getattr(method, "__code__", None)
    return code is not None and code.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep)


# Kineto's config thread

_get_config_loader = _native_function(f"{_CONFIG_LOADER}8instanceEv", ctypes.c_void_p)
_stop_config_thread = _native_function(f"{_CONFIG_LOADER}10stopThreadEv")


def end_kineto_config_thread() -> bool:
    """End the thread that Kineto starts to poll its own config file, and return whether it has ended.

    At exit Kineto waits for that thread. The child of a fork does not have it, and would wait for ever. Recording works
    without it. Every supported release needs this. The thread stays for users of Kineto's daemon or config file, whose
    requests it serves.
    """
    is_in_use = (
        "KINETO_USE_DAEMON" in os.environ or "KINETO_CONFIG" in os.environ or os.path.exists("/etc/libkineto.conf")
    )
    if is_in_use or not (_get_config_loader and _stop_config_thread):
        return False
    try:
        stopper = _start_stopper_thread(os.getpid())
    except RuntimeError:  # Python starts no thread while it is exiting.
        return False
    return not stopper.is_alive()


@functools.cache
def _start_stopper_thread(_pid: int) -> threading.Thread:
    """Start a thread that stops Kineto's, and wait a little for it. The cache makes that happen once in each process.

    Kineto's thread can miss the call to end, and then sleeps for minutes. So the job does not make the call itself.
    """
    stopper = start_thread("kineto-config", _stop_config_thread, ctypes.c_void_p(_get_config_loader()))
    stopper.join(_CONFIG_THREAD_SECONDS)
    return stopper
