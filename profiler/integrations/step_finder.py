"""Find the steps of a script that knows nothing of the profiler."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from profiler.capture.devices import is_capturing_graph
from profiler.capture.probes.module_calls import around_each_forward, watch_models
from profiler.capture.probes.optimizer_steps import watch_optimizers
from profiler.capture.probes.outermost_call import around_outermost
from profiler.capture.probes.places import BACKWARD_PASS, LOADER_FETCH
from profiler.capture.torch_compat.backward import in_backward
from profiler.capture.torch_compat.compiling import uncompiled
from profiler.integrations.graph_replays import GraphReplays
from profiler.integrations.iterations import Iterations, call_key


class StepFinder:
    """`before_work` is called at each optimizer, batch or first forward, and `on_model` with the model once found."""

    def __init__(
        self,
        on_forward: bool,
        only: str | None,
        on_step: Callable[[], None],
        before_work: Callable[[], None] = lambda: None,
        on_model: Callable[[Any], None] | None = None,
        on_optimizer: Callable[[Any], None] = lambda _: None,
    ) -> None:
        self.seen: list[str] = []
        self._on_forward, self._only = on_forward, only
        self._step, self._before_work, self._on_model = on_step, before_work, on_model
        self._on_optimizer = on_optimizer
        self.begin_again()
        self._counts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(LOADER_FETCH.subscribe(around_outermost(before_work)))
        self._subscriptions.callback(watch_optimizers(before_work, self._after_optimizer))
        self._graphs = GraphReplays(self._after_replay)
        self._subscriptions.callback(self._graphs.unwatch)
        if not on_forward:
            around_backward = around_outermost(self._before_backward, self._after_backward)
            self._subscriptions.callback(BACKWARD_PASS.subscribe(around_backward))
        if on_forward or on_model:
            self._subscriptions.callback(watch_models(self._consider_model))

    def begin_again(self) -> None:
        """In a forked child, which has a loop of its own."""
        self._step_is_due = self._is_in_forward = False
        self._iterations = Iterations()

    def unwatch(self) -> None:
        self._subscriptions.close()

    def _before_backward(self) -> None:
        """Beside a device, a pass inside another runs on autograd's own thread, and counts as outermost there."""
        if not in_backward():
            self._iterations.note_work()

    def _after_backward(self, _: object) -> None:
        if self._step_is_due and not in_backward():
            self._step_is_due = False
            self._step()

    def _after_optimizer(self, optimizer: Any) -> None:
        self._on_optimizer(optimizer)
        if self._on_forward or not self._is_counted(optimizer):
            return
        if is_capturing_graph():
            self._graphs.note_step()
        elif in_backward():
            self._step_is_due = True  # Optimizers in gradient hooks. No window can open or end before the pass does.
        elif self._iterations.is_ended_by(call_key(optimizer)):
            self._step()

    def _before_forward(self) -> None:
        self._is_in_forward = True

    def _after_forward(self) -> None:
        self._is_in_forward = False
        self._graphs.note_step() if is_capturing_graph() else self._step()

    def _after_replay(self, holds_step: bool) -> None:
        """Any other graph may hold the backward pass for an optimizer that runs eagerly."""
        # A model from make_graphed_callables replays its graph inside its own call, which counts already.
        self._step() if holds_step and not self._is_in_forward else self._iterations.note_work()

    def _consider_model(self, model: Any) -> bool:
        """Called as a top-level model begins. True ends the search."""
        if self._on_forward and not self._is_counted(model):
            return False
        self._before_work()
        if self._on_model:
            self._on_model(model)
        if self._on_forward:
            self._subscriptions.callback(around_each_forward(model, self._before_forward, self._after_forward))
        return True

    def _is_counted(self, source: Any) -> bool:
        if source not in self._counts:
            name = type(uncompiled(source)).__name__
            self._counts[source] = self._only in (None, name, str(len(self.seen)))
            self.seen.append(f"{len(self.seen)} ({name})")
        return self._counts[source]
