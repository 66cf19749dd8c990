"""What we need of `torch.profiler.profile` beyond its public interface. Each function has its reason."""

from typing import Any

import torch


def is_profiling_this_thread() -> bool:
    return bool(torch.autograd._profiler_enabled())


def experimental_config(**wanted: bool) -> Any:
    """Turns on those of the wanted options that this release has. The class is private, though `profile` takes one."""
    config = torch._C._profiler._ExperimentalConfig
    signature = config.__init__.__doc__ or ""
    return config(**{name: True for name, is_wanted in wanted.items() if is_wanted and name in signature})


def npu_experimental_config(npu_profiler: Any, **options: Any) -> Any:
    """torch_npu documents this class, though its name is private."""
    return npu_profiler._ExperimentalConfig(**options)


def abandon_npu_profile(profile: Any) -> None:
    """Its finaliser would stop it, and so wait for the device, at some later garbage collection."""
    profile.stopped = True


def device_type_of(activity: Any) -> str:
    """Other vendors' devices share one activity, whose name says nothing."""
    return torch._C._get_privateuse1_backend_name() if activity.name == "PrivateUse1" else activity.name.lower()


def is_inner_profiler(profile: Any, inner: Any) -> bool:
    return inner is getattr(profile, "profiler", None)


def was_taken_over(profile: Any) -> bool:
    """Whether another profiler took the result. Exporting it would crash."""
    return profile.profiler.kineto_results.trace_start_ns() == 0


def is_running(profile: Any) -> bool:
    inner = profile.profiler
    return inner is not None and inner.kineto_results is None and is_profiling_this_thread()


def stop_if_running(profile: Any) -> None:
    """A fault may have left it running, and torch crashes at exit if it stays so."""
    if is_running(profile):
        torch.autograd._disable_profiler()
        torch.autograd.profiler._run_on_profiler_stop()


def drop_events(profile: Any) -> None:
    """`profile` is in a reference cycle, so its events would stay until Python next collects garbage."""
    profile.profiler = None


def leave_the_device_to_us(profile: Any) -> None:
    """Once it is prepared, torch uses the device's name for two things, which we do better.

    It synchronises at the stop: on the current device only, for good if a peer has died, and raising after a device
    error, which loses the trace. And when CUPTI's buffers are full, it stops in the middle of `step()` without a sign.
    """
    profile.use_device = None
    if profile.profiler is not None:
        profile.profiler.use_device = None


def leave_step_marks_to_us(profile: Any) -> None:
    """With a schedule, torch always marks the steps."""
    profile.record_steps = False


def device_buffers_are_full() -> bool:
    """Releases that lack this call go on recording."""
    return bool(getattr(torch.autograd, "_is_kineto_stopped", bool)())
