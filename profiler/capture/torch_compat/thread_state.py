"""Change which threads can still reach a profiler's state. No release has a call for this.

Torch keeps that state in a node of `c10::ThreadLocalDebugInfo`. Work that a thread hands on, such as a collective,
carries a reference to the same node.
"""

import ctypes
import time

from profiler.capture.torch_compat.native import SharedPointer, native_function, release
from profiler.capture.torch_compat.process_groups import gloo_groups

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
