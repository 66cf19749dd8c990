"""Leaving a torch profiler that cannot be stopped: one inherited by a fork, or stranded on a thread."""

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
        take_profiler_from_thread()


def take_profiler_from_thread() -> None:
    """Allocations are reported to whatever profiler the thread has, and Python has no call to take it away."""
    with contextlib.suppress(OSError, AttributeError):
        c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
        current, set_state = c10[_CURRENT_STATE], c10[_SET_STATE]
        current.restype, set_state.restype = _SharedPointer, None
        current()  # A reference that is never dropped, so that the profiler's destructor does not run.
        set_state(ctypes.byref(_SharedPointer()))


def skip_native_destructors_at_exit() -> None:
    """Exit with the same status once Python has shut down, without running C++ destructors.

    In a forked child, torch's would wait for ever for a thread that only the parent has. With a recording that
    could not be stopped, they crash. Needs glibc's on_exit, which passes the status to its handler.
    """
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)
