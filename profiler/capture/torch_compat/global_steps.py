"""Drive a `profile` with a `schedule` through one window. Torch and torch_npu share this interface.

Both count steps from 0. Setting their undocumented `step_num` makes the marks in a trace carry global step numbers.
"""

import warnings
from collections.abc import Callable
from typing import Any

from profiler.schedule import Window


def window_schedule(schedule: Callable[..., Any], window: Window, step: int) -> Callable[[int], Any]:
    """The vendor's schedule in global steps. It stays on its last action, so that we decide when the window ends."""
    warmup = max(window.start - step, 0)
    active = max(window.end - step - warmup, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns when there is no room for warm-up.
        action_at = schedule(wait=0, warmup=warmup, active=active, repeat=1)
    return lambda global_step: action_at(min(max(global_step - step, 0), warmup + active - 1))


def start_at(profile: Any, step: int) -> None:
    profile.step_num = step
    profile.start()


def step_to(profile: Any, step: int) -> None:
    # Steps that other threads made are jumped over.
    profile.step_num = step - 1
    profile.step()
