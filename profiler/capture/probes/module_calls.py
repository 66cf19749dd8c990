"""Find the model in a script that we cannot change, with torch's global module hooks. Only `profiler run` does this."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as modules

from profiler.capture.probes.outermost_call import Depth
from profiler.capture.process.patch import Undo
from profiler.capture.torch_compat.compiling import call_outside_graph, is_compiling
from profiler.capture.torch_compat.eager_hook import EagerHook, hide_from_copies
from profiler.capture.torch_compat.global_hooks import hide_from_warning


def watch_models(consider: Callable[[Any], bool]) -> Undo:
    """Offers each top-level module that has parameters, until one is taken. Then the global hooks come off."""
    depth = Depth()

    def enter(module: Any) -> None:
        if next(module.parameters(), None) is None:
            return
        depth.value += 1
        if depth.value == 1 and consider(module):
            undo()

    def undo() -> None:
        for handle in handles:
            handle.remove()
        show_again()

    def leave(module: Any) -> None:
        depth.value -= next(module.parameters(), None) is not None

    handles = [
        modules.register_module_forward_pre_hook(
            lambda module, _: None if is_compiling() else call_outside_graph(enter, module)
        ),
        modules.register_module_forward_hook(
            lambda module, *_: None if is_compiling() else call_outside_graph(leave, module), always_call=True
        ),
    ]
    show_again = hide_from_warning(handles)
    return undo


def around_each_forward(model: Any, before: Callable[[], None], after: Callable[[], None]) -> Undo:
    # A ScriptModule refuses its own methods, but runs hooks when Python calls it.
    hooks = contextlib.ExitStack()
    hooks.callback(hide_from_copies(torch.nn.Module.register_forward_pre_hook(model, EagerHook(lambda *_: before()))))
    hooks.callback(hide_from_copies(torch.nn.Module.register_forward_hook(model, EagerHook(lambda *_: after()))))
    return hooks.close
