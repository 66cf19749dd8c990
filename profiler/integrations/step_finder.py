"""Find the steps of a script that knows nothing of the profiler.

A step ends at the last optimizer step of an iteration, else at a backward pass, else at a top-level call of a model or
of `generate()`. The best kind that the job has shown so far is counted, so the count may have to begin again. Where a
step runs no Python, a backward pass or the replay of a CUDA graph stands for it. `profiler run` and `profiler compare
--command` both find their steps this way. Any thread of the script may be in here.
"""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from torch.utils.data import get_worker_info

from profiler.capture.devices import is_capturing_graph
from profiler.capture.private.exit_and_fork import reset_in_forked_child
from profiler.capture.private.torch_state import in_backward, uncompiled
from profiler.capture.probes.models import (
    EnclosingCall,
    Method,
    TopLevelCalls,
    count_weights,
    find_enclosing_call,
    is_called_by_a_method,
    is_torch_layer,
)
from profiler.capture.probes.probe import Call, CallDepth, outermost
from profiler.capture.probes.torch_calls import (
    BACKWARD_PASS,
    GRAPH_CAPTURE_END,
    GRAPH_REPLAY,
    LOADER_FETCH,
    compiled_steps,
    observe_new_optimizers,
)
from profiler.integrations.model_steps import WARM_UP_CALLS, Model, ModelStepEnd, ModelSteps
from profiler.records.step_on import StepChoice, StepEnd

# A round is a backward pass and the optimizer step after it. If an iteration seems to have more rounds than this, the
# script makes new optimizers each time.
_MAX_ROUNDS = 8
# A kind of step with a higher number is the better one.
_MERIT: dict[StepEnd, int] = {"forward": 0, "generate": 0, "backward": 1, "optimizer": 2}
# A job that has made an optimizer will most likely step it. So other calls only count once there have been this many,
# over this long. Their numbers differ since few jobs accumulate more gradients than that.
_CALLS_BESIDE_IDLE_OPTIMIZER: dict[StepEnd, int] = {"forward": 8, "generate": 8, "backward": 128}
_SECONDS_BESIDE_IDLE_OPTIMIZER = 1.5
# One step of L-BFGS can be a whole training. From this many backward passes in one step on, each of them is a step.
_MAX_PASSES_IN_A_CLOSURE = 256
# The stack is searched for a call that encloses a model's in this many of its first calls.
_CALLS_SEARCHED_FOR_ENCLOSING = 16
# Only this many optimizers or models are listed for `--only`.
_MAX_LISTED_CANDIDATES = 16
# The place of `create_graph` among the arguments with which torch runs a backward pass.
_CREATE_GRAPH_ARGUMENT = 3


class Recount(NamedTuple):
    """News that the steps are of another kind, or have another number, than was thought."""

    kind: StepEnd
    earlier_steps: int
    """How many steps the job had made before the one that is ending."""


class StepFinder:
    """Watches torch's optimizers, models and CUDA graphs until `unwatch()`, and calls `on_step` as each step ends."""

    def __init__(
        self,
        step_on: StepChoice,
        only: str | None,
        on_step: Callable[[], None],
        on_recount: Callable[[Recount], None] = lambda _: None,
        before_work: Callable[[], None] = lambda: None,
        on_model: Callable[[torch.nn.Module, Method], None] | None = None,
        on_optimizer: Callable[[torch.optim.Optimizer], None] = lambda _: None,
        optimizer_seconds: float = _SECONDS_BESIDE_IDLE_OPTIMIZER,
    ) -> None:
        """Begin to watch.

        `only` limits the counting to one optimizer or model, by its class or by its place in the order of first use.
        `on_recount` comes before `on_step`, at the first step and whenever the count does not just go on. `before_work`
        is called at each optimizer, each batch and each new model. `on_model` is given the models to be timed,
        and `on_optimizer` the optimizer after each of its steps. `optimizer_seconds` is how long an optimizer that
        has been made is given for its first step.
        """
        self._step_on = step_on
        self._only = only
        self._on_step = on_step
        self._on_recount = on_recount
        self._before_work = before_work
        self._on_model = on_model
        self._on_optimizer = on_optimizer
        self._optimizer_seconds = optimizer_seconds
        self._optimizers = Candidates(only)
        self._models = Candidates(only)
        self._optimizer_depth = CallDepth()
        self._top_level_calls: TopLevelCalls | None = None
        self.has_optimizer = False
        """Whether the job has made an optimizer."""
        self._is_watching = True
        self._begin_process()
        reset_in_forked_child(self._begin_process)
        self._graphs = GraphReplays(self._after_replay)

        self._subscriptions = contextlib.ExitStack()
        undo_later = self._subscriptions.callback
        undo_later(self._graphs.unwatch)
        undo_later(self._unwatch_models)
        undo_later(LOADER_FETCH.observe("Noticing the first batch", lambda _: before_work()))
        undo_later(
            observe_new_optimizers("Counting the optimizer's steps", self._on_new_optimizer, self._on_optimizer_step)
        )
        if self._may_count("optimizer") or self._may_count("backward"):
            undo_later(BACKWARD_PASS.observe("Noticing backward passes", outermost(self._on_backward)))

    @property
    def candidates(self) -> list[str]:
        """The place and class of each optimizer and model that has been seen, which is what `only` can name."""
        return [*self._optimizers.names, *self._models.names]

    def unwatch(self) -> None:
        self._is_watching = False
        self._subscriptions.close()

    def _begin_process(self) -> None:
        """Start with nothing known of the loop. A forked child does this again, since it has a loop of its own."""
        self._lock = threading.RLock()
        self.kind: StepEnd | None = None
        """What ends the steps that are being counted."""
        self._step_count = 0
        self._optimizer_steps = 0
        self._backward_passes = 0
        self._first_call_at: dict[StepEnd, float] = {}
        self._iterations = Iterations()
        self._step_ends_with_backward = False
        self._passes_in_closure = 0
        self._counts_closures = False
        self._model_steps = ModelSteps()
        # The keys have ids, since the job's class may have its own idea of equality.
        self._known_models: dict[tuple[int, ModelStepEnd], Model] = {}
        self._has_trainable_model = False
        if self._is_watching and self._top_level_calls is None:
            self._watch_models()

    # Choosing among the kinds of step

    def _may_count(self, kind: StepEnd) -> bool:
        """Return whether the user's flags allow this kind of step."""
        if self._step_on != "auto":
            return kind == self._step_on
        if self._only is None or kind == "optimizer":
            return True
        # A number names an optimizer, if the job has one.
        return kind != "backward" and not (self._only.isdecimal() and self.has_optimizer)

    def _accept(self, kind: StepEnd, count: int) -> bool:
        """Return whether this call, the latest of `count` of its kind, ends a step. The caller holds the lock."""
        if kind != self.kind and not self._takes_over(kind, count):
            return False
        is_recount = kind != self.kind or count != self._step_count + 1
        self.kind = kind
        self._step_count = count
        if is_recount:
            self._unwatch_models_if_done()
            self._on_recount(Recount(kind, count - 1))
        return True

    def _takes_over(self, kind: StepEnd, count: int) -> bool:
        if self.kind is None:
            return not self._waits_for_optimizer(kind, count)
        if _MERIT[kind] <= _MERIT[self.kind]:
            return _MERIT[kind] == _MERIT[self.kind]
        # One backward pass, as for a saliency map, does not outweigh a long run of inference.
        is_repeated = count > 1 or self._step_count <= WARM_UP_CALLS
        return is_repeated and not self._waits_for_optimizer(kind, count)

    def _waits_for_optimizer(self, kind: StepEnd, count: int) -> bool:
        if kind == "optimizer" or self._counts_closures:
            return False
        if not self.has_optimizer or self._step_on != "auto" or self._only:
            return False
        now = time.monotonic()
        has_waited = now - self._first_call_at.setdefault(kind, now) >= self._optimizer_seconds
        # Only at a power of two, so that ranks whose clocks differ a little still begin at the same step.
        return not (has_waited and count >= _CALLS_BESIDE_IDLE_OPTIMIZER[kind] and math.log2(count).is_integer())

    def _end_step(self, kind: StepEnd) -> None:
        """Count an iteration's last optimizer step, or a backward pass."""
        with self._lock:
            if kind == "optimizer":
                self._optimizer_steps += 1
                is_step = self._accept(kind, self._optimizer_steps)
            else:
                self._backward_passes += 1
                is_step = self._accept(kind, self._backward_passes)
        if is_step:
            self._on_step()

    def _after_replay(self, kind: StepEnd | None) -> None:
        if kind != "optimizer":
            self._iterations.note_work()  # The graph may hold the backward pass for an optimizer that runs eagerly.
        # A model from make_graphed_callables replays its graphs inside its own call and its backward pass.
        is_in_model = self._top_level_calls is not None and self._top_level_calls.is_in_a_call
        if kind is None or is_in_model or in_backward():
            return
        if kind in ("optimizer", "backward"):
            self._end_step(kind)
        elif leader := self._model_steps.calls["forward"].leader:
            self._end_model_call(leader, "forward", 0)

    # Training

    def _on_new_optimizer(self) -> None:
        self.has_optimizer = True
        self._before_work()

    def _on_backward(self, call: Call) -> Iterator[None]:
        # On a GPU, a pass inside another runs on autograd's own thread, and counts as outermost there.
        if in_backward():
            return
        self._iterations.note_work()
        yield
        if not call.has_returned:
            return
        # An optimizer that is wholly inside a compiled graph runs no Python, so its backward pass stands for it.
        has_only_compiled_optimizer = not self._optimizers.names and bool(compiled_steps)
        if self._may_count("optimizer") and (self._step_ends_with_backward or has_only_compiled_optimizer):
            self._step_ends_with_backward = False
            self._end_step("optimizer")
        elif self._may_count("backward") and not _makes_a_graph(call):
            if self._is_in_counted_optimizer:
                self._count_pass_in_closure()
            elif is_capturing_graph():
                self._graphs.note_step("backward")
            else:
                self._end_step("backward")

    def _count_pass_in_closure(self) -> None:
        """Have a closure's passes end the steps from now on, if one step of its optimizer has had very many."""
        with self._lock:
            self._passes_in_closure += 1
            if not self._counts_closures and self._passes_in_closure >= _MAX_PASSES_IN_A_CLOSURE:
                self._counts_closures = True
                self._backward_passes += self._passes_in_closure - 1
        if self._counts_closures:
            # After another optimizer, the count of that one's steps goes on.
            self._end_step("optimizer" if self.kind == "optimizer" else "backward")

    @property
    def _is_in_counted_optimizer(self) -> bool:
        """Whether this thread runs a closure, whose passes are a part of the optimizer's step."""
        return bool(self._optimizer_depth.value) and self._step_on == "auto"

    def _on_optimizer_step(self, call: Call) -> Iterator[None]:
        self._before_work()
        self._passes_in_closure = 0
        try:
            self._optimizer_depth.value = 1
            yield
        finally:
            self._optimizer_depth.value = 0
        if not call.has_returned:
            return
        optimizer = call.args[0]
        self._on_optimizer(optimizer)
        if self._counts_closures and self._passes_in_closure:
            return
        with self._lock:
            if not self._may_count("optimizer") or not self._optimizers.is_counted(optimizer):
                return
        if is_capturing_graph():
            self._graphs.note_step("optimizer")
        elif in_backward():
            # The optimizer steps in a gradient hook. No capture can begin or end before the backward pass is over.
            self._step_ends_with_backward = True
        else:
            with self._lock:
                ends_iteration = self._iterations.is_ended_by(_key_of_step(optimizer))
            if ends_iteration:
                self._end_step("optimizer")

    # Models

    @property
    def _counts_models(self) -> bool:
        """Whether calls of models are, or may yet become, the steps."""
        is_training = self.kind is not None and _MERIT[self.kind] > _MERIT["forward"]
        return self._step_on in ("auto", "forward", "generate") and not is_training

    def _watch_models(self) -> None:
        if not self._counts_models and not self._on_model:
            return
        self._top_level_calls = TopLevelCalls()
        self._top_level_calls.observe_modules(functools.partial(self._on_model_call, "__call__"))
        if self._step_on in ("auto", "generate"):
            self._top_level_calls.observe_generation(functools.partial(self._on_model_call, "generate"))

    def _unwatch_models_if_done(self) -> None:
        """Stop observing every module's calls, once those are no steps and a model has been found for timing."""
        if not self._counts_models and (self._known_models or self.kind or not self._on_model):
            self._unwatch_models()

    def _unwatch_models(self) -> None:
        top_level_calls = self._top_level_calls
        self._top_level_calls = None
        if top_level_calls:
            top_level_calls.close()

    def _on_model_call(self, method: Method, call: Call) -> Iterator[None]:
        module = call.args[0]
        kind: ModelStepEnd = "generate" if method == "generate" else "forward"
        # Activation checkpointing calls modules again in the backward pass.
        if in_backward():
            return
        model = self._known_models.get((id(module), kind)) or self._meet_model(module, method, kind)
        if model is None:
            return
        # A model that has been warmed up may come to be called by its own generate().
        if 0 < model.calls < _CALLS_SEARCHED_FOR_ENCLOSING:
            with self._lock:
                self._look_for_enclosing_call()
        began_ns = time.monotonic_ns()
        yield
        is_named = self._only is None or self._models.is_counted(module)
        if call.has_returned and is_named and self._may_count(kind) and not self._is_in_counted_optimizer:
            self._end_model_call(model, kind, time.monotonic_ns() - began_ns, method)
        model.calls += 1

    def _meet_model(self, module: torch.nn.Module, method: Method, kind: ModelStepEnd) -> Model | None:
        """Get to know a module whose first top-level call is beginning. Return None if it is no model."""
        if get_worker_info() is not None:
            self._unwatch_models()  # A DataLoader's worker makes no steps, and its transforms are modules too.
            return None
        weights = count_weights(module)
        if not weights:
            return None
        self._before_work()
        key = (id(module), kind)
        with self._lock:
            known_models = self._known_models
            if key in known_models:
                return known_models[key]  # Several threads can be in their first calls at once.
            is_first = not known_models
            may_be_a_part = is_torch_layer(type(uncompiled(module))) or is_called_by_a_method()
            # A later object may get the same id.
            reference = weakref.ref(module, lambda _: known_models.pop(key, None))
            model = Model(reference, type(uncompiled(module)), weights, may_be_a_part)
            known_models[key] = model
            is_counted = self._only is None or self._models.is_counted(module) or not self._may_count(kind)
            self._look_for_enclosing_call()
            is_training = torch.is_grad_enabled() and bool(getattr(module, "training", False))
            is_first_trainable = is_training and not self._has_trainable_model
            self._has_trainable_model |= is_first_trainable
            if (is_first or is_first_trainable) and is_counted:
                self._offer_for_timing(module, method)
            self._unwatch_models_if_done()
        return model

    def _look_for_enclosing_call(self) -> None:
        """If this is only a part of a call such as `model.forward(x)`, observe that method from its next call on."""
        enclosing = self._enclosing_call()
        if enclosing is None or self._top_level_calls is None:
            return
        kind: ModelStepEnd = "generate" if enclosing.method == "generate" else "forward"
        observer = functools.partial(self._on_model_call, enclosing.method)
        if self._may_count(kind) and self._top_level_calls.observe_enclosing(enclosing, observer):
            self._model_steps.expect(type(enclosing.model), kind)

    def _offer_for_timing(self, module: torch.nn.Module, method: Method) -> None:
        """Hand a model to `on_model`, unless it is only a part of one. A generation's passes are timed one by one."""
        enclosing = self._enclosing_call()
        is_part = enclosing is not None and enclosing.method == "forward"
        if self._on_model and not is_part:
            self._on_model(module, "forward" if method == "forward" else "__call__")

    def _enclosing_call(self) -> EnclosingCall | None:
        """Return the call of a model that this thread is in, if such calls could be the steps."""
        if self.has_optimizer or self._only or not self._counts_models:
            return None
        return find_enclosing_call()

    def _end_model_call(self, model: Model, kind: ModelStepEnd, nanoseconds: int, method: Method = "__call__") -> None:
        with self._lock:
            calls = self._model_steps.calls[kind]
            if is_capturing_graph():
                calls.leader = calls.leader or model
                self._graphs.note_step("forward")
                return
            is_step = self._model_steps.add(model, kind, nanoseconds) and self._accept(kind, calls.count)
            if is_step and not model.is_timed and (module := model.reference()) is not None:
                model.is_timed = True
                self._offer_for_timing(module, method)
        if is_step:
            self._on_step()


class Candidates:
    """The optimizers, or the models, that `--only` can name."""

    def __init__(self, only: str | None) -> None:
        self.names: list[str] = []
        """The place and the class of the first few."""
        self._only = only
        self._count = 0
        # The keys are ids, since the job's class may have its own idea of equality.
        self._is_counted_by_id: dict[int, bool] = {}

    def is_counted(self, candidate: torch.optim.Optimizer | torch.nn.Module) -> bool:
        """Return whether `only` lets the calls of this optimizer or model count as steps."""
        if id(candidate) not in self._is_counted_by_id:
            class_name = type(uncompiled(candidate)).__name__
            place = self._count
            self._count += 1
            self._is_counted_by_id[id(candidate)] = self._only in (None, class_name, str(place))
            if place < _MAX_LISTED_CANDIDATES:
                self.names.append(f"{place} ({class_name})")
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

    def __init__(self, after_replay: Callable[[StepEnd | None], None]) -> None:
        """Begin to watch. `after_replay` is told the best kind of step that the replayed graph holds, if any."""
        self._after_replay = after_replay
        self._kinds: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, StepEnd | None] = weakref.WeakKeyDictionary()
        self._kind_in_new_graph: StepEnd | None = None
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(GRAPH_CAPTURE_END.observe("Noticing new CUDA graphs", self._on_capture_end))
        self._subscriptions.callback(GRAPH_REPLAY.observe("Counting replays of CUDA graphs", self._on_replay))

    def note_step(self, kind: StepEnd) -> None:
        """Note that the graph which is being captured holds a step of this kind."""
        if self._kind_in_new_graph is None or _MERIT[kind] > _MERIT[self._kind_in_new_graph]:
            self._kind_in_new_graph = kind

    def unwatch(self) -> None:
        self._subscriptions.close()

    def _on_capture_end(self, call: Call) -> Iterator[None]:
        yield
        graph = call.args[0]
        self._kinds[graph] = self._kind_in_new_graph if call.has_returned else None
        self._kind_in_new_graph = None

    def _on_replay(self, call: Call) -> Iterator[None]:
        yield
        if call.has_returned:
            graph = call.args[0]
            self._after_replay(self._kinds.get(graph))


def _makes_a_graph(backward_call: Call) -> bool:
    """Return whether a backward pass only computes a term of the loss, as for a gradient penalty."""
    arguments = backward_call.args
    return len(arguments) > _CREATE_GRAPH_ARGUMENT and bool(arguments[_CREATE_GRAPH_ARGUMENT])


def _key_of_step(optimizer: torch.optim.Optimizer) -> Hashable:
    """Return what tells this optimizer step from the others of an iteration.

    DeepSpeed steps one optimizer once for each parameter group, and shows it only that group each time.
    """
    group_ids = [id(group) for group in optimizer.param_groups if group.get("params")]
    return (id(optimizer), *group_ids)
