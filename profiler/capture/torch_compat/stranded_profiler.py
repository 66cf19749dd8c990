"""Let go of a torch profiler that cannot be stopped: one inherited by a fork, or one that another profiler displaced.

Stopping either would crash or hang, and no release has a way to drop one. The symbols are from torch for Linux.
"""

import contextlib
import ctypes
import sys
from pathlib import Path
from typing import Any

import torch

_CURRENT_STATE = "_ZN3c1020ThreadLocalDebugInfo7currentEv"
_SET_STATE = "_ZN3c1020ThreadLocalDebugInfo22_forceCurrentDebugInfoESt10shared_ptrIS0_E"


class _SharedPointer(ctypes.Structure):
    # Larger than a std::shared_ptr, so that ctypes too has it returned through memory.
    _fields_ = [("words", ctypes.c_void_p * 4)]


def stop_recording_in_child(profile: Any) -> None:
    """A child would record for ever. Stopping the profiler is no option: that calls the device driver."""
    if not torch.autograd._profiler_enabled():
        return
    torch.autograd._enable_record_function(False)
    torch.autograd.profiler._run_on_profiler_stop()
    if profile.with_stack:
        sys.setprofile(None)
    if profile.profile_memory:
        _take_profiler_from_thread()


def abandon_displaced(profile: Any) -> None:
    """Stopping would crash on the trace that the other profiler took away, so the thread just lets go of it."""
    profile.toggle_collection_dynamic(False, [torch.profiler.ProfilerActivity.CPU])
    profile.profiler.entered = False
    torch.autograd.profiler._run_on_profiler_stop()
    _take_profiler_from_thread()


def _take_profiler_from_thread() -> None:
    """Allocations are reported to whatever profiler the thread has, and Python has no call to take it away."""
    with contextlib.suppress(OSError, AttributeError):
        c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
        current, set_state = c10[_CURRENT_STATE], c10[_SET_STATE]
        current.restype, set_state.restype = _SharedPointer, None
        current()  # A reference that is never dropped, so that the profiler's destructor does not run.
        set_state(ctypes.byref(_SharedPointer()))
