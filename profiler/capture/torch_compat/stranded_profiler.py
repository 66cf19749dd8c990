"""Let go of a torch profiler that cannot be stopped: stopping it would crash or hang, and no release can drop one.

It may have been inherited by a fork or displaced by another profiler, or a collective may still be writing to it.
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


def abandon(profile: Any) -> None:
    """The thread just lets go of it."""
    profile.toggle_collection_dynamic(False, [torch.profiler.ProfilerActivity.CPU])
    profile.profiler.entered = False
    torch.autograd.profiler._run_on_profiler_stop()
    take_profiler_from_thread()
