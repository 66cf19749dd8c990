"""Notice optimizer steps, DataLoader waits and top-level forwards in a script that we cannot change."""

import functools
import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.utils.data.dataloader import _BaseDataLoaderIter

from profiler.capture.engines.runtime import call_outside_graph, dynamo_callback, is_compiling


class _Depth(threading.local):
    value = 0


def _around_outermost(
    function: Callable[..., Any], depth: _Depth, before: Callable[[], None], after: Callable[[Any, int], None]
) -> Callable[..., Any]:
    """One optimizer or loader may wrap another. Only the outer one counts."""

    def enter() -> int:
        if depth.value == 0:
            before()
        depth.value += 1
        return perf_counter_ns()

    def leave(owner: Any, began: int, has_finished: bool) -> None:
        depth.value -= 1
        if depth.value == 0 and has_finished:
            after(owner, perf_counter_ns() - began)

    @functools.wraps(function)
    def wrapper(owner: Any, *args: Any, **kwargs: Any) -> Any:
        began, has_finished = call_outside_graph(enter), False
        try:
            result = function(owner, *args, **kwargs)
            has_finished = True
            return result
        finally:
            call_outside_graph(leave, owner, began, has_finished)

    return wrapper


def watch_optimizers(on_first_use: Callable[[], None], after_step: Callable[[Any, int], None]) -> None:
    """Torch's own step hooks run inside its `Optimizer.step` range, where a step must not end."""
    add_range, depth = torch.optim.Optimizer.profile_hook_step, _Depth()

    def add_range_and_watch(step: Callable[..., Any]) -> Callable[..., Any]:
        on_first_use()
        return _around_outermost(add_range(step), depth, on_first_use, after_step)

    torch.optim.Optimizer.profile_hook_step = staticmethod(add_range_and_watch)


def watch_loaders(before_fetch: Callable[[], None], after_fetch: Callable[[int], None]) -> None:
    _BaseDataLoaderIter.__next__ = _around_outermost(
        _BaseDataLoaderIter.__next__, _Depth(), before_fetch, lambda _, waited: after_fetch(waited)
    )


def watch_models(consider: Callable[[Any], bool]) -> None:
    """Offers each top-level module that has parameters, until one is taken. Then the global hooks come off."""
    depth = _Depth()

    def enter(module: Any) -> None:
        if next(module.parameters(), None) is None:
            return
        depth.value += 1
        if depth.value == 1 and consider(module):
            for handle in handles:
                handle.remove()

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


def after_each_forward(model: Any, action: Callable[[], None]) -> None:
    # A ScriptModule refuses its own method, but runs hooks when Python calls it.
    torch.nn.Module.register_forward_hook(model, EagerHook(lambda *_: action()))


class EagerHook:
    """A module or optimizer hook that does nothing in compiled code, nor in a copy or a pickle of the model."""

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self._action = action

    def __call__(self, *arguments: Any) -> None:
        if is_compiling() or not self._action:
            return
        if dynamo_callback() is None:  # Switching dynamo off costs more than the hook does.
            self._action(*arguments)
        else:
            call_outside_graph(self._action, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return EagerHook, ()
