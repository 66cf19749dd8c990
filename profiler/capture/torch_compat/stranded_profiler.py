"""Let go of a torch profiler that cannot be stopped: one inherited by a fork, or one that another profiler displaced.

Stopping either would crash or hang, and no release has a way to drop one.
"""

import sys
from typing import Any

import torch

from profiler.capture.torch_compat.thread_state import take_profiler_from_thread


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


def abandon_displaced(profile: Any) -> None:
    """Stopping would crash on the trace that the other profiler took away, so the thread just lets go of it."""
    profile.toggle_collection_dynamic(False, [torch.profiler.ProfilerActivity.CPU])
    profile.profiler.entered = False
    torch.autograd.profiler._run_on_profiler_stop()
    take_profiler_from_thread()
