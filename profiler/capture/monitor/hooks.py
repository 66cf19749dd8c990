"""`attach`: host time of forward, backward and optimizer, from hooks that change no value."""

from collections.abc import Callable, Mapping
from time import perf_counter_ns
from typing import Any

import torch

from profiler.capture.torch_compat.backward import after_backward
from profiler.capture.torch_compat.compiling import is_compiling
from profiler.capture.torch_compat.eager_hook import EagerHook, hide_from_copies
from profiler.errors import ProfilerError

# Timing a step's phases costs about 0.1 ms, so after a job's first steps only a sample of short ones is timed.
_ALWAYS_TIMED_STEPS = 100
_TIME_EVERY_NS = 200_000_000


class PhaseHooks:
    def __init__(
        self, model: Any, optimizer: Any, add_timing: Callable[[str, int], None], current_step: Callable[[], int]
    ) -> None:
        # Lightning and Accelerate wrap the optimizer that has the hooks.
        while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            optimizer = optimizer.optimizer
        if not isinstance(model, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer | None):
            raise ProfilerError(
                "attach(model, optimizer) takes a torch.nn.Module and, if you have one, a torch.optim.Optimizer."
            )
        self.model = model
        self._optimizer = optimizer
        self._add_timing = add_timing
        self._removers: list[Callable[[], None]] = []
        self._began: dict[str, int] = {}
        self._inside_optimizer = 0
        self._current_step = current_step
        self._step = -1
        self._is_timed = False
        self._next_timed_at = self._timed_steps = 0

    def register(self) -> None:
        # A ScriptModule refuses its own methods, but runs hooks when Python calls it.
        handles = [
            torch.nn.Module.register_forward_pre_hook(self.model, EagerHook(self._before_forward)),
            torch.nn.Module.register_forward_hook(self.model, EagerHook(self._after_forward)),
        ]
        if self._optimizer is not None:
            handles += [
                self._optimizer.register_step_pre_hook(EagerHook(self._before_optimizer)),
                self._optimizer.register_step_post_hook(EagerHook(self._after_optimizer)),
            ]
        self._removers += map(hide_from_copies, handles)

    def remove(self) -> None:
        while self._removers:
            self._removers.pop()()

    def _begin(self, phase: str) -> None:
        if (step := self._current_step()) != self._step:
            now = perf_counter_ns()
            self._step, self._is_timed = step, now >= self._next_timed_at
            self._timed_steps += self._is_timed
            if self._is_timed and self._timed_steps >= _ALWAYS_TIMED_STEPS:
                self._next_timed_at = now + _TIME_EVERY_NS
        if self._is_timed:
            self._began[phase] = perf_counter_ns()

    def _before_forward(self, *_: Any) -> None:
        self._begin("forward")

    def _after_forward(self, _module: Any, _inputs: Any, output: Any) -> None:
        if not self._is_timed:
            return
        self._inside_optimizer += self._end("forward")
        if (tensor := _differentiable_tensor(output)) is not None:
            tensor.register_hook(self._on_gradient)

    def _on_gradient(self, _gradient: Any) -> None:
        if not is_compiling():
            self._began["backward"] = perf_counter_ns()
            after_backward(self._after_backward)

    def _after_backward(self) -> None:
        self._inside_optimizer += self._end("backward")

    def _before_optimizer(self, *_: Any) -> None:
        self._inside_optimizer = 0
        self._begin("optimizer")

    def _after_optimizer(self, *_: Any) -> None:
        # With a closure, forward and backward run inside the optimizer's step.
        if self._is_timed:
            self._end("optimizer", less=self._inside_optimizer)

    def _end(self, phase: str, less: int = 0) -> int:
        began = self._began.pop(phase, None)
        if began is None:
            return 0
        elapsed = max(perf_counter_ns() - began - less, 0)
        self._add_timing(phase, elapsed)
        return elapsed


def _differentiable_tensor(output: Any, depth: int = 2) -> Any:
    if isinstance(output, torch.Tensor):
        return output if output.grad_fn is not None else None
    if depth and isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            if (tensor := _differentiable_tensor(item, depth - 1)) is not None:
                return tensor
    return None
