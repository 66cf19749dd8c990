"""The losses of a script's first steps: the values on which it calls backward()."""

import contextlib
from typing import Any

from profiler.capture.devices import is_capturing_graph
from profiler.capture.probes.places import BACKWARD_PASS, LOSS_SCALING
from profiler.capture.probes.probe import Call
from profiler.capture.torch_compat.backward import in_backward
from profiler.store.turns import LOSS_STEPS


class FirstLosses:
    def __init__(self) -> None:
        self.values: list[float | None] = []
        """For each step, the sum over its backward passes."""
        self._sum: float | None = None
        self._scaler: Any = None
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(BACKWARD_PASS.observe("Reading the first losses", self._on_backward))
        self._subscriptions.callback(LOSS_SCALING.observe("Reading the loss's scale", self._on_scaling))

    def end_step(self) -> None:
        if len(self.values) < LOSS_STEPS:
            self.values.append(self._sum)
            self._sum = None
        else:
            self._subscriptions.close()

    def _on_scaling(self, call: Call) -> None:
        self._scaler = call.args[0]

    def _on_backward(self, call: Call) -> None:
        # torch.autograd.grad() comes through here too, and accumulates nothing.
        if not call.kwargs.get("accumulate_grad", True):
            return
        if len(self.values) < LOSS_STEPS and not in_backward() and not is_capturing_graph():
            with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError):  # It is no plain number.
                (loss,) = call.args[0]
                scale = self._scaler.get_scale() if self._scaler else 1.0
                self._sum, self._scaler = (self._sum or 0.0) + float(loss.detach()) / scale, None
