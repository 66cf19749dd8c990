"""Find the steps of a script that knows nothing of the profiler.

A step ends at the last optimizer step of an iteration or, with `--step-on forward`, at a top-level forward pass. Where
these run no Python, a backward pass or the replay of a CUDA graph stands for them. `profiler run` and `profiler compare
--command` both find their steps this way. Any thread of the script may be in here.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator

import torch

from profiler.capture.devices import is_capturing_graph
from profiler.capture.private.exit_and_fork import reset_in_forked_child
from profiler.capture.private.torch_state import in_backward, uncompiled
from profiler.capture.probes.probe import Call, CallDepth, outermost
from profiler.capture.probes.torch_calls import (
    BACKWARD_PASS,
    GRAPH_CAPTURE_END,
    GRAPH_REPLAY,
    LOADER_FETCH,
    ModelSearch,
    compiled_steps,
    observe_new_optimizers,
)

# A round is a backward pass and the optimizer step after it. If an iteration seems to have more rounds than this, the
# script makes new optimizers each time.
_MAX_ROUNDS = 8


class StepFinder:
    """Watches torch's optimizers, models and CUDA graphs until `unwatch()`, and calls `on_step` as each step ends."""

    def __init__(
        self,
        on_forward: bool,
        only: str | None,
        on_step: Callable[[], None],
        before_work: Callable[[], None] = lambda: None,
        on_model: Callable[[torch.nn.Module], None] | None = None,
        on_optimizer: Callable[[torch.optim.Optimizer], None] = lambda _: None,
    ) -> None:
        """Begin to watch.

        `only` limits the counting to one optimizer or model, by its class or by its place in the order of first use.
        `before_work` is called at each optimizer, each batch and the first forward pass. `on_model` is given the model
        once it is found, and `on_optimizer` is given the optimizer after each of its steps.
        """
        self.candidates: list[str] = []
        """The place and class of each optimizer or model that has been seen, which is what `only` can name."""
        self._on_forward = on_forward
        self._only = only
        self._on_step = on_step
        self._before_work = before_work
        self._on_model = on_model
        self._on_optimizer = on_optimizer
        self._forward_depth = CallDepth()
        # The keys are ids, since the job's class may have its own idea of equality.
        self._is_counted_by_id: dict[int, bool] = {}
        self._model_search: ModelSearch | None = None
        self._begin_process()
        reset_in_forked_child(self._begin_process)
        self._graphs = GraphReplays(self._after_replay)

        self._subscriptions = contextlib.ExitStack()
        undo_later = self._subscriptions.callback
        undo_later(self._graphs.unwatch)
        undo_later(LOADER_FETCH.observe("Noticing the first batch", lambda _: before_work()))
        undo_later(observe_new_optimizers("Counting the optimizer's steps", before_work, self._on_optimizer_step))
        if not on_forward:
            undo_later(BACKWARD_PASS.observe("Noticing backward passes", outermost(self._on_backward)))
        if on_forward or on_model:
            self._model_search = ModelSearch(self._take_model, self._on_model_call if on_forward else None)
            undo_later(self._model_search.close)

    def unwatch(self) -> None:
        self._subscriptions.close()

    def _begin_process(self) -> None:
        """Start with nothing known of the loop. A forked child does this again, since it has a loop of its own."""
        self._lock = threading.RLock()
        self._iterations = Iterations()
        self._step_ends_with_backward = False
        if self._model_search:
            self._model_search.renew_lock()

    def _on_backward(self, call: Call) -> Iterator[None]:
        # On a GPU, a pass inside another runs on autograd's own thread, and counts as outermost there.
        if in_backward():
            return
        self._iterations.note_work()
        yield
        if not call.has_returned:
            return
        # An optimizer that is wholly inside a compiled graph runs no Python, so its backward pass stands for it.
        has_only_compiled_optimizer = not self.candidates and bool(compiled_steps)
        if self._step_ends_with_backward or has_only_compiled_optimizer:
            self._step_ends_with_backward = False
            self._on_step()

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
            # The optimizer steps in a gradient hook. No capture can begin or end before the backward pass is over.
            self._step_ends_with_backward = True
        else:
            with self._lock:
                ends_iteration = self._iterations.is_ended_by(_key_of_step(optimizer))
            if ends_iteration:
                self._on_step()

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
            self._on_step()

    def _after_replay(self, holds_step: bool) -> None:
        # A model from make_graphed_callables replays its graph inside its own call, which counts already.
        if holds_step and not self._forward_depth.value:
            self._on_step()
        else:
            self._iterations.note_work()  # The graph may hold the backward pass for an optimizer that runs eagerly.

    def _take_model(self, model: torch.nn.Module) -> bool:
        """Return whether this top-level model, whose call is beginning, is the job's. That ends the search."""
        if self._on_forward and not self._is_counted(model):
            return False
        self._before_work()
        if self._on_model:
            self._on_model(model)
        return True

    def _is_counted(self, candidate: torch.optim.Optimizer | torch.nn.Module) -> bool:
        """Return whether `only` lets the calls of this optimizer or model count as steps."""
        with self._lock:
            if id(candidate) not in self._is_counted_by_id:
                class_name = type(uncompiled(candidate)).__name__
                place = len(self.candidates)
                self._is_counted_by_id[id(candidate)] = self._only in (None, class_name, str(place))
                self.candidates.append(f"{place} ({class_name})")
                # A later object may get the same id.
                finalizer = weakref.finalize(candidate, self._is_counted_by_id.pop, id(candidate), None)
                finalizer.atexit = False
            return self._is_counted_by_id[id(candidate)]


class Iterations:
    """Decides which optimizer step ends an iteration, where there are several in each.

    The optimizers' steps come round in a cycle, and a key tells them apart. At the start, the first step of the cycle
    is taken to end the iteration. Once the second cycle has shown which step is the last, that one ends it.
    """

    def __init__(self) -> None:
        self._ending_key: Hashable = None
        self._keys_since_ending: dict[Hashable, None] = {}
        """The keys of the steps since the last iteration ended, in their order."""
        self._iteration_count = 0
        self._rounds_since_ending = 0
        self._has_new_work = False
        self._has_ever_worked = False
        self._knows_last_key = False
        self._keys_keep_changing = False

    def note_work(self) -> None:
        """Note that a backward pass has run, or a CUDA graph that may hold one."""
        self._has_new_work = True
        self._has_ever_worked = True

    def is_ended_by(self, key: Hashable) -> bool:
        """Note an optimizer step, and return whether it ends an iteration."""
        if self._has_new_work:
            self._has_new_work = False
            self._rounds_since_ending += 1
        if self._rounds_since_ending > _MAX_ROUNDS:
            self._keys_keep_changing = True

        if self._iteration_count:
            # If another key comes a second time first, the ending one has gone or is rare, and that key takes over.
            is_new_in_cycle = key != self._ending_key and key not in self._keys_since_ending
            if is_new_in_cycle and not self._keys_keep_changing:
                self._keys_since_ending[key] = None
                return False
            if self._has_ever_worked and not self._rounds_since_ending:
                return False  # No backward pass has run since the last iteration ended.
            begins_second_cycle = self._iteration_count == 1 and key == self._ending_key
            if begins_second_cycle and self._keys_since_ending and not self._knows_last_key:
                self._knows_last_key = True
                self._ending_key = next(reversed(self._keys_since_ending))
                self._keys_since_ending = {key: None}
                return False

        self._ending_key = key
        self._keys_since_ending = {}
        self._rounds_since_ending = 0
        self._iteration_count += 1
        return True


class GraphReplays:
    """Notices the replays of CUDA graphs, since a graph that holds a step runs none of that step's Python."""

    def __init__(self, after_replay: Callable[[bool], None]) -> None:
        """Begin to watch. `after_replay` is told whether the replayed graph holds a step."""
        self._after_replay = after_replay
        self._graphs_with_step: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._new_graph_holds_step = False
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(GRAPH_CAPTURE_END.observe("Noticing new CUDA graphs", self._on_capture_end))
        self._subscriptions.callback(GRAPH_REPLAY.observe("Counting replays of CUDA graphs", self._on_replay))

    def note_step(self) -> None:
        """Note that the graph which is being captured holds a step."""
        self._new_graph_holds_step = True

    def unwatch(self) -> None:
        self._subscriptions.close()

    def _on_capture_end(self, call: Call) -> Iterator[None]:
        yield
        graph = call.args[0]
        if call.has_returned and self._new_graph_holds_step:
            self._graphs_with_step.add(graph)
        else:
            self._graphs_with_step.discard(graph)
        self._new_graph_holds_step = False

    def _on_replay(self, call: Call) -> Iterator[None]:
        yield
        if call.has_returned:
            graph = call.args[0]
            self._after_replay(graph in self._graphs_with_step)


def _key_of_step(optimizer: torch.optim.Optimizer) -> Hashable:
    """Return what tells this optimizer step from the others of an iteration.

    DeepSpeed steps one optimizer once for each parameter group, and shows it only that group each time.
    """
    group_ids = [id(group) for group in optimizer.param_groups if group.get("params")]
    return (id(optimizer), *group_ids)
