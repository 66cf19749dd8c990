"""`attach`: hooks that tell the monitor when a model's forward pass begins and ends, and change no value."""

from collections.abc import Callable
from typing import Any

import torch

from profiler.capture.torch_compat.eager_hook import EagerHook, hide_from_copies
from profiler.errors import ProfilerError


def require_model(model: Any, optimizer: Any) -> None:
    # Lightning and Accelerate wrap the optimizer.
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(model, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer | None):
        raise ProfilerError(
            "attach(model, optimizer) takes a torch.nn.Module and, if you have one, a torch.optim.Optimizer."
        )


class ForwardHooks:
    def __init__(self, model: Any, mark_phase: Callable[[str, bool], None]) -> None:
        self.model = model
        self._mark_phase = mark_phase
        self._removers: list[Callable[[], None]] = []

    def register(self) -> None:
        # A ScriptModule refuses its own methods, but runs hooks when Python calls it.
        module, mark = torch.nn.Module, self._mark_phase
        handles = [
            module.register_forward_pre_hook(self.model, EagerHook(lambda *_: mark("forward", True))),
            module.register_forward_hook(self.model, EagerHook(lambda *_: mark("forward", False))),
        ]
        self._removers += map(hide_from_copies, handles)

    def remove(self) -> None:
        while self._removers:
            self._removers.pop()()
