"""
Observe optimizers' steps without torch's step hooks, on whose tables compiled code guards.

Torch runs each step inside a range named `Optimizer.step#...`. That range is enough to time a step, and shows every
optimizer, however old it is. A capture's step must end outside it, and compiled code leaves it out. So `profiler run`,
which is there before any optimizer, observes the `step` method of each class instead.

Observe the calls of a model, and find the model in a script that we cannot change.

Nothing is put on a module. Hooks would break TorchScript, CUDA graphs and the pickling of a quantised model, would turn
off the fused transformer layer, and would have compiled code compiled again.

Time Python's garbage collections, which torch does not record.

Every function that we wrap, but for those of module_calls.py, optimizer_steps.py and loader_workers.py.
"""

import contextlib
import functools
import gc
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from time import monotonic_ns
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
import torch.fx
from torch.autograd import profiler as autograd_profiler
from torch.autograd.profiler import record_function
from torch.optim import Optimizer
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from profiler.capture.guard import Guard, Undo
from profiler.capture.private.torch_state import is_compiling, never_compile, never_compile_below, run_while_compiling
from profiler.capture.probes.probe import (
    Call,
    Depth,
    MethodProbe,
    Observer,
    Probe,
    Site,
    observe_method,
    outermost,
    wrap,
)

# No release has a hook for a DataLoader's fetch, or for a backward pass.
LOADER_FETCH = Probe(lambda: _BaseDataLoaderIter, "__next__")
BACKWARD_PASS = Probe(lambda: torch.autograd, "_engine_run_backward")
# Nor for the start of an epoch, or for a save. torch.save itself is left alone, since pickle finds it by its name.
EPOCH_START = Probe(lambda: DataLoader, "__iter__")
SAVING = Probe(lambda: torch.serialization, "_save")
# Only for `profiler compare`: a worker's making of one batch, and the factor by which a loss is scaled.
WORKER_FETCHES = (
    Probe(lambda: fetch._MapDatasetFetcher, "fetch"),
    Probe(lambda: fetch._IterableDatasetFetcher, "fetch"),
)
LOSS_SCALING = Probe(lambda: torch.amp.GradScaler, "scale")

# Gloo's events name no peer, its flight recorder has no sends or receives, and neither shows when the program waits.
SEND = Probe(lambda: dist.ProcessGroup, "send")
RECEIVE = Probe(lambda: dist.ProcessGroup, "recv")
WORK_WAIT = Probe(lambda: dist.Work, "wait")

# Torch has one recorder for each process. A second profiler would take it from ours, which then crashes at export.
PROFILER_STARTS = (
    Probe(lambda: autograd_profiler.profile, "_prepare_trace"),
    Probe(lambda: autograd_profiler.emit_nvtx, "__enter__"),
    Probe(lambda: autograd_profiler.emit_itt, "__enter__"),
)

# The replay of a CUDA graph runs no Python of the step that it holds. And its capture must not be disturbed.
GRAPH_CAPTURE_BEGIN = Probe(lambda: torch.cuda.CUDAGraph, "capture_begin")
GRAPH_CAPTURE_END = Probe(lambda: torch.cuda.CUDAGraph, "capture_end")
GRAPH_REPLAY = Probe(lambda: torch.cuda.CUDAGraph, "replay")

# While it traces, torch.fx has a `Module.__call__` of its own in place of ours.
FX_PATCHES_END = Probe(lambda: torch.fx._symbolic_trace._Patcher, "__exit__")

# transformers' generate() has no hook that works without its caller's help.
GENERATION_MODULE = "transformers.generation.utils"
GENERATE = Probe(lambda: sys.modules[GENERATION_MODULE].GenerationMixin, "generate")
STOPPING_CRITERIA = Probe(lambda: sys.modules[GENERATION_MODULE].StoppingCriteriaList, "__call__")


_subscribers: list[tuple[Guard, Callable[[int, int], None]]] = []
_began = 0


def watch_collections(report: Callable[[int, int], None]) -> Undo:
    """Calls `report(nanoseconds, generation)` as each collection ends."""
    subscriber = (Guard("Timing garbage collections"), report)

    def undo() -> None:
        with contextlib.suppress(ValueError):
            _subscribers.remove(subscriber)
            if not _subscribers:
                gc.callbacks.remove(_on_phase)

    _subscribers.append(subscriber)
    if _on_phase not in gc.callbacks:
        gc.callbacks.append(_on_phase)
    return undo


@never_compile_below
def _on_phase(phase: str, info: dict[str, int]) -> None:
    global _began
    if phase == "start":
        _began = monotonic_ns()
    elif _began:
        duration = monotonic_ns() - _began
        _began = 0
        for guard, report in _subscribers:
            guard.run(report, duration, info["generation"])


ANY_MODULE_CALL = MethodProbe(lambda: torch.nn.Module, "__call__")
_SEARCH = "Looking for the model"


def observe_model(model: Any, activity: str, observer: Observer) -> Undo:
    """Other modules of the model's class are not observed, and the model is not kept alive."""
    reference = weakref.ref(model)
    return observe_method(type(model), "__call__", activity, observer, lambda module: module is reference())


def modules_of(model: Any) -> Iterator[Any]:
    """It and all below it, outermost first. A model may have given `modules` or `parameters` another meaning."""
    seen = set()
    left = [model]
    while left:
        module = left.pop()
        if isinstance(module, torch.nn.Module) and id(module) not in seen:
            seen.add(id(module))
            yield module
            left += reversed(_entries(module, "_modules"))


def parameters_of(model: Any) -> Iterator[torch.Tensor]:
    return (parameter for module in modules_of(model) for parameter in _entries(module, "_parameters"))


def buffers_of(model: Any) -> Iterator[torch.Tensor]:
    return (buffer for module in modules_of(model) for buffer in _entries(module, "_buffers"))


def _entries(module: Any, table: str) -> list[Any]:
    return [entry for _, entry in list(getattr(module, table, {}).items()) if entry is not None]


class ModelSearch:
    """Offers each top-level module that has parameters to `take`, until that returns True.

    `observer` then sees the calls of that model, beginning with the one in which it was found.
    """

    def __init__(self, take: Callable[[Any], bool], observer: Observer | None) -> None:
        self._take = take
        self._observer = observer
        self._model: Callable[[], Any] | None = None
        self._depth = Depth()
        self._lock = threading.RLock()
        self._stop_observing: Undo = lambda: None
        self._search = contextlib.ExitStack()
        self._search.callback(ANY_MODULE_CALL.observe(_SEARCH, self._look_at))
        self._search.callback(FX_PATCHES_END.observe(_SEARCH, self._search_on))

    def close(self) -> None:
        self._search.close()
        self._stop_observing()

    def begin_again(self) -> None:
        """A fork may have copied the lock while another thread held it."""
        self._lock = threading.RLock()

    def _look_at(self, call: Call) -> Iterator[None]:
        module = call.args[0]
        if self._depth.value or next(parameters_of(module), None) is None:
            return
        self._depth.value = 1
        try:
            if self._is_the_model(module) and self._observer:
                yield from self._observer(call) or ()
            else:
                yield
        finally:
            self._depth.value = 0

    def _is_the_model(self, module: Any) -> bool:
        """Several threads can be in their first calls at once."""
        with self._lock:
            if self._model is None and self._take(module):
                self._model = weakref.ref(module)
                self._search.close()
                if self._observer:
                    self._stop_observing = observe_model(module, "Counting the model's calls", self._observer)
            return self._model is not None and self._model() is module

    def _search_on(self, _: Call) -> Iterator[None]:
        """When torch.fx has traced a model, it puts back the original of `Module.__call__`."""
        yield
        ANY_MODULE_CALL.install_again()


_RANGE_BEGINS = MethodProbe(lambda: record_function, "__enter__")
_RANGE_ENDS = MethodProbe(lambda: record_function, "__exit__")
_NEW_OPTIMIZER = Probe(lambda: Optimizer, "_patch_step_function")
_OPTIMIZER_FILE = Optimizer.__init__.__code__.co_filename
compiled_steps: list[bool] = []
"""Not empty once dynamo has met an optimizer's step. One that is wholly inside a graph is not seen."""


def before_each_step(activity: str, observer: Observer) -> Undo:
    return _RANGE_BEGINS.observe(activity, observer, _is_optimizer_step)


def after_each_step(activity: str, observer: Observer) -> Undo:
    return _RANGE_ENDS.observe(activity, observer, _is_optimizer_step)


def _is_optimizer_step(named_range: Any) -> bool:
    name = vars(named_range).get("name")
    return isinstance(name, str) and name.startswith("Optimizer.step#")


def stepping_optimizer() -> Any:
    """For an observer of `before_each_step`. None if other code has opened a range of that name."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != _OPTIMIZER_FILE:
        frame = frame.f_back
    optimizer = frame.f_locals.get("self") if frame else None
    return optimizer if isinstance(optimizer, Optimizer) else None


def observe_new_optimizers(activity: str, on_new: Callable[[], None], observer: Observer) -> Undo:
    """`observer` sees the outermost step of each optimizer that is made from now on."""
    subscriptions = contextlib.ExitStack()
    observed_classes: set[type] = set()
    observe_outermost = outermost(observer)

    def observe_its_class(call: Call) -> Iterator[None]:
        yield
        kind = type(call.args[0])
        if call.has_returned and kind not in observed_classes:
            observed_classes.add(kind)
            subscriptions.callback(_StepProbe(lambda: kind, "step").observe(activity, observe_outermost))
        on_new()

    subscriptions.callback(_NEW_OPTIMIZER.observe("Noticing new optimizers", observe_its_class))
    return subscriptions.close


class _StepProbe(Probe):
    """Its wrapper is a plain function, which every release of dynamo can trace, and which stays until the job ends.

    cloudpickle and dill copy a script's own optimizer class whole, with that function. So it refers to nothing of ours
    but one object, which is pickled as the original method.
    """

    def _make_wrapper(self, owner: Any, site: Site) -> Any:
        original = site.original
        observed = _PickledAs(wrap(original, site))
        observed.replacement = original

        @run_while_compiling
        def note_compiled() -> bool:
            compiled_steps.append(True)
            return True

        @functools.wraps(original)
        @never_compile
        def step(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                note_compiled()
                return original(*args, **kwargs)
            try:
                return observed(*args, **kwargs)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        return step


class _PickledAs(functools.partial[Any]):
    replacement: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.replacement,), 0)
