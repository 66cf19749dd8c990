"""Keep torch from warning of our global module hooks.

A compiled module warns that such hooks fire once more than the user may expect, and a job may treat warnings as errors.
"""

from typing import Any

from torch.nn.modules import module as modules

from profiler.capture.process.patch import Undo, patch


def hide_from_warning(handles: list[Any]) -> Undo:
    original = getattr(modules, "_has_any_global_hook", None)
    if original is None:
        return lambda: None

    def has_any_other() -> bool:
        hooks = (modules._global_forward_pre_hooks, modules._global_forward_hooks)
        others = (modules._global_backward_pre_hooks, modules._global_backward_hooks)
        return any(others) or bool({key for own in hooks for key in own} - {handle.id for handle in handles})

    return patch(modules, "_has_any_global_hook", has_any_other)
