"""
Find the steps of a script that knows nothing of the profiler. Any thread of the script may be in here.

Notice replays of a CUDA graph that holds a step, since they run no Python of it. Only `profiler run` does this.

Which of a script's optimizer steps ends an iteration, where there are several in each.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from profiler.capture.devices import is_capturing_graph
from profiler.capture.private.exit_and_fork import forget_in_child
from profiler.capture.private.torch_state import in_backward, uncompiled
from profiler.capture.probes.probe import Call, Depth, outermost
from profiler.capture.probes.torch_calls import (
    BACKWARD_PASS,
    GRAPH_CAPTURE_END,
    GRAPH_REPLAY,
    LOADER_FETCH,
    ModelSearch,
    compiled_steps,
    observe_new_optimizers,
)

# An iteration has no more rounds of a backward pass and an optimizer than this. More are new optimizers each time.
_MAX_ROUNDS = 8


def call_key(optimizer: Any) -> Hashable:
    """DeepSpeed steps one optimizer once for each parameter group, and shows it only that group each time."""
    return id(optimizer), *(id(group) for group in optimizer.param_groups if group.get("params"))


class Iterations:
    """Calls come round in a cycle, and one of them ends it: the first, until the second cycle shows the last."""

    def __init__(self) -> None:
        self._ending: Hashable = None
        self._since_ending: dict[Hashable, None] = {}
        self._count = self._rounds = 0
        self._has_new_work = self._ever_worked = self._knows_last = self._keys_change = False

    def note_work(self) -> None:
        """A backward pass has run, or a graph that may hold one."""
        self._has_new_work = self._ever_worked = True

    def is_ended_by(self, key: Hashable) -> bool:
        self._rounds, self._has_new_work = self._rounds + self._has_new_work, False
        self._keys_change |= self._rounds > _MAX_ROUNDS
        if self._count:
            # A call that comes again first shows that the one which used to end the cycle has gone, or is rare.
            if key != self._ending and key not in self._since_ending and not self._keys_change:
                self._since_ending[key] = None
                return False
            if self._ever_worked and not self._rounds:
                return False
            if self._count == 1 and self._since_ending and key == self._ending and not self._knows_last:
                self._knows_last = True
                self._ending, self._since_ending = next(reversed(self._since_ending)), {key: None}
                return False
        self._ending, self._since_ending, self._rounds = key, {}, 0
        self._count += 1
        return True


class GraphReplays:
    def __init__(self, after_replay: Callable[[bool], None]) -> None:
        """`after_replay` is told whether the graph holds a step."""
        self._after_replay = after_replay
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._holds_step = False
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(GRAPH_CAPTURE_END.observe("Noticing new CUDA graphs", self._on_capture_end))
        self._subscriptions.callback(GRAPH_REPLAY.observe("Counting replays of CUDA graphs", self._on_replay))

    def note_step(self) -> None:
        """The graph that is being captured holds one."""
        self._holds_step = True

    def unwatch(self) -> None:
        self._subscriptions.close()

    def _on_capture_end(self, call: Call) -> Iterator[None]:
        yield
        if call.has_returned and self._holds_step:
            self._graphs.add(call.args[0])
        else:
            self._graphs.discard(call.args[0])
        self._holds_step = False

    def _on_replay(self, call: Call) -> Iterator[None]:
        yield
        if call.has_returned:
            self._after_replay(call.args[0] in self._graphs)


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
        self._on_forward = on_forward
        self._only = only
        self._step = on_step
        self._before_work = before_work
        self._on_model = on_model
        self._on_optimizer = on_optimizer
        self._forward_depth = Depth()
        # By id, since the job's class may have its own idea of equality.
        self._is_counted_by_id: dict[int, bool] = {}
        self._search: ModelSearch | None = None
        self._begin_process()
        forget_in_child(self._begin_process)
        self._graphs = GraphReplays(self._after_replay)
        undo = self._subscriptions = contextlib.ExitStack()
        undo.callback(self._graphs.unwatch)
        undo.callback(LOADER_FETCH.observe("Noticing the first batch", lambda _: before_work()))
        undo.callback(observe_new_optimizers("Counting the optimizer's steps", before_work, self._on_optimizer_step))
        if not on_forward:
            undo.callback(BACKWARD_PASS.observe("Noticing backward passes", outermost(self._on_backward)))
        if on_forward or on_model:
            self._search = ModelSearch(self._take_model, self._on_model_call if on_forward else None)
            undo.callback(self._search.close)

    def unwatch(self) -> None:
        self._subscriptions.close()

    def _begin_process(self) -> None:
        """A forked child has a loop of its own."""
        self._lock = threading.RLock()
        self._iterations = Iterations()
        self._step_is_due = False
        if self._search:
            self._search.begin_again()

    def _on_backward(self, call: Call) -> Iterator[None]:
        # On a GPU, a pass inside another runs on autograd's own thread, and counts as outermost there.
        if in_backward():
            return
        self._iterations.note_work()
        yield
        # An optimizer that is wholly inside a compiled graph runs no Python, so its backward pass stands for it.
        if call.has_returned and (self._step_is_due or (not self.seen and compiled_steps)):
            self._step_is_due = False
            self._step()

    def _on_optimizer_step(self, call: Call) -> Iterator[None]:
        self._before_work()
        yield
        if not call.has_returned:
            return
        optimizer = call.args[0]
        self._on_optimizer(optimizer)
        if self._on_forward or not self._is_counted(optimizer):
            return
        if is_capturing_graph():
            self._graphs.note_step()
        elif in_backward():
            self._step_is_due = True  # Optimizers in gradient hooks. No window can open or end before the pass does.
        else:
            with self._lock:
                ends_iteration = self._iterations.is_ended_by(call_key(optimizer))
            if ends_iteration:
                self._step()

    def _on_model_call(self, call: Call) -> Iterator[None]:
        self._forward_depth.value += 1
        try:
            yield
        finally:
            self._forward_depth.value -= 1
        if self._forward_depth.value or not call.has_returned:
            return
        if is_capturing_graph():
            self._graphs.note_step()
        else:
            self._step()

    def _after_replay(self, holds_step: bool) -> None:
        # A model from make_graphed_callables replays its graph inside its own call, which counts already.
        if holds_step and not self._forward_depth.value:
            self._step()
        else:
            self._iterations.note_work()  # It may hold the backward pass for an optimizer that runs eagerly.

    def _take_model(self, model: Any) -> bool:
        """Called as a top-level model begins. True ends the search."""
        if self._on_forward and not self._is_counted(model):
            return False
        self._before_work()
        if self._on_model:
            self._on_model(model)
        return True

    def _is_counted(self, source: Any) -> bool:
        with self._lock:
            if id(source) not in self._is_counted_by_id:
                name = type(uncompiled(source)).__name__
                self._is_counted_by_id[id(source)] = self._only in (None, name, str(len(self.seen)))
                self.seen.append(f"{len(self.seen)} ({name})")
                weakref.finalize(source, self._is_counted_by_id.pop, id(source), None).atexit = False
            return self._is_counted_by_id[id(source)]
