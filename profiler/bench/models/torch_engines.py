"""PyTorch as an engine: eager, and compiled."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from profiler.bench.inspecting import trace_calls
from profiler.bench.models.subject import Inputs


class Engine(Protocol):
    takes_any_shape: bool
    """Whether another shape is free to try, so that it can be checked on several."""

    def bind(self, inputs: Inputs) -> Callable[[], Sequence[Any]]:
        """The call to time. Whatever can be done once, such as moving the inputs, is done here."""

    def trace(self, inputs: Inputs, folder: Path) -> str: ...


class Eager:
    takes_any_shape = True

    def __init__(self, module: Any, device: Any) -> None:
        self._module = module
        self._device = device

    def bind(self, inputs: Inputs) -> Callable[[], Sequence[Any]]:
        tensors = [tensor.to(self._device) for tensor in inputs.values()]
        module = self._module_for(tensors[0].shape)

        def call() -> Sequence[Any]:
            with torch.inference_mode():
                return module(*tensors)

        return call

    def trace(self, inputs: Inputs, folder: Path) -> str:
        return trace_calls(self.bind(inputs), folder)

    def _module_for(self, shape: Any) -> Any:
        return self._module


class Compiled(Eager):
    takes_any_shape = False
    _shape: Any = None

    def _module_for(self, shape: Any) -> Any:
        if shape != self._shape:
            # Past its limit of recompilations, dynamo would run eagerly without a word.
            torch.compiler.reset()
            self._shape, self._compiled = shape, torch.compile(self._module, dynamic=False)
        return self._compiled
