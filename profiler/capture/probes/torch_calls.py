"""The calls in a job that we observe: torch's functions, the model, the optimizer's steps and garbage collections.

To observe another function of torch, add a `Probe` to the list below, and say why no public hook will do. The hooks
for a DataLoader's workers and other children are in helper_answers.py, and the search for a script's models is in
models.py.
"""

import contextlib
import functools
import gc
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from time import monotonic_ns
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler as autograd_profiler
from torch.autograd.profiler import record_function
from torch.optim import Optimizer
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from profiler.capture.guard import Guard, Undo
from profiler.capture.private.torch_state import is_compiling, never_compile, never_compile_below, run_while_compiling
from profiler.capture.probes.probe import (
    Call,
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

# No release has a hook for the start of an epoch, or for a save. torch.save itself is left alone, since pickle finds
# it by its name.
EPOCH_START = Probe(lambda: DataLoader, "__iter__")
TORCH_SAVE = Probe(lambda: torch.serialization, "_save")

# Only `profiler compare` observes these: a worker's making of one batch, and the factor by which a loss is scaled.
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

# The replay of a CUDA graph runs none of the Python of the step that it holds, and its capture must not be disturbed.
GRAPH_CAPTURE_BEGIN = Probe(lambda: torch.cuda.CUDAGraph, "capture_begin")
GRAPH_CAPTURE_END = Probe(lambda: torch.cuda.CUDAGraph, "capture_end")
GRAPH_REPLAY = Probe(lambda: torch.cuda.CUDAGraph, "replay")

# transformers' generate() has no hook that works without its caller's help.
GENERATION_MODULE = "transformers.generation.utils"
GENERATE = Probe(lambda: sys.modules[GENERATION_MODULE].GenerationMixin, "generate")
STOPPING_CRITERIA = Probe(lambda: sys.modules[GENERATION_MODULE].StoppingCriteriaList, "__call__")

# Hooks on modules would break TorchScript, CUDA graphs and the pickling of a quantised model, would turn off the fused
# transformer layer, and would have compiled code compiled again. So nothing is put on a module.
ANY_MODULE_CALL = MethodProbe(lambda: torch.nn.Module, "__call__")

# Only `profiler run` observes these, to get ready before the first step. No release has a hook for either. Torch asks
# that private function when it has made a process group, whereas the job may have its own reference to the public one.
EVAL_MODE = MethodProbe(lambda: torch.nn.Module, "eval")
PROCESS_GROUP_MADE = Probe(lambda: dist.distributed_c10d, "_is_barrier_after_init")

# Compiled code guards on the tables of torch's hooks for optimizer steps, so we use none of those hooks.
_RANGE_BEGINS = MethodProbe(lambda: record_function, "__enter__")
_RANGE_ENDS = MethodProbe(lambda: record_function, "__exit__")
_NEW_OPTIMIZER = Probe(lambda: Optimizer, "_patch_step_function")

_OPTIMIZER_RANGE_PREFIX = "Optimizer.step#"
_OPTIMIZER_FILE = Optimizer.__init__.__code__.co_filename

compiled_steps: list[bool] = []
"""It is not empty once dynamo has met an optimizer's step. A step that is wholly inside a graph is not observed."""
_gc_subscribers: list[tuple[Guard, Callable[[int, int], None]]] = []
_gc_start_ns = 0
"""When the running garbage collection began, or 0 if none is being timed."""


# The model


def observe_model(model: torch.nn.Module, activity: str, observer: Observer) -> Undo:
    """Observe the calls of one model, without keeping it alive. Other modules of its class are not observed."""
    model_reference = weakref.ref(model)
    return observe_method(type(model), "__call__", activity, observer, lambda module: module is model_reference())


def modules_of(model: object) -> Iterator[torch.nn.Module]:
    """Yield a model and all modules below it, each once, outermost first.

    This reads torch's private tables, since a model may have given `modules` or `parameters` another meaning.
    """
    seen_ids = set()
    unvisited = [model]
    while unvisited:
        module = unvisited.pop()
        if isinstance(module, torch.nn.Module) and id(module) not in seen_ids:
            seen_ids.add(id(module))
            yield module
            unvisited += reversed(_table_values(module, "_modules"))


def parameters_of(model: object) -> Iterator[torch.Tensor]:
    """Yield the parameters of a model and its submodules. One that several modules share comes several times."""
    for module in modules_of(model):
        yield from _table_values(module, "_parameters")


def buffers_of(model: object) -> Iterator[torch.Tensor]:
    """Yield the buffers of a model and its submodules. One that several modules share comes several times."""
    for module in modules_of(model):
        yield from _table_values(module, "_buffers")


def _table_values(module: torch.nn.Module, table_name: str) -> list[Any]:
    """Return what one of a module's private tables holds, leaving out the entries that are set to None."""
    entries = list(getattr(module, table_name, {}).items())
    return [value for _, value in entries if value is not None]


# The optimizer's steps


def before_each_optimizer_step(activity: str, observer: Observer) -> Undo:
    """Call `observer` as each optimizer's step begins.

    Torch runs each step inside a range named `Optimizer.step#...`, and this observes that range. It is enough to time a
    step, and shows every optimizer, however old it is.
    """
    return _RANGE_BEGINS.observe(activity, observer, _is_optimizer_range)


def after_each_optimizer_step(activity: str, observer: Observer) -> Undo:
    """Call `observer` as the range around each optimizer's step ends."""
    return _RANGE_ENDS.observe(activity, observer, _is_optimizer_range)


def stepping_optimizer() -> Any:
    """Return the optimizer whose step is beginning. Call this from an observer of `before_each_optimizer_step`.

    The result is None if other code has opened a range of that name.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != _OPTIMIZER_FILE:
        frame = frame.f_back
    if frame is None:
        return None
    optimizer = frame.f_locals.get("self")
    return optimizer if isinstance(optimizer, Optimizer) else None


def observe_new_optimizers(activity: str, on_new: Callable[[], None], observer: Observer) -> Undo:
    """Call `on_new` for each optimizer that is made from here on, and have `observer` see its outermost steps.

    A capture's step must end outside torch's range around the optimizer's step, and compiled code leaves that range
    out. So `profiler run`, which is there before any optimizer, observes the `step` method of each class instead.
    """
    subscriptions = contextlib.ExitStack()
    observed_classes: set[type] = set()
    observe_outermost = outermost(observer)

    def observe_its_class(call: Call) -> Iterator[None]:
        yield
        optimizer_class = type(call.args[0])
        if call.has_returned and optimizer_class not in observed_classes:
            observed_classes.add(optimizer_class)
            probe = _StepProbe(lambda: optimizer_class, "step")
            subscriptions.callback(probe.observe(activity, observe_outermost))
        on_new()

    subscriptions.callback(_NEW_OPTIMIZER.observe("Noticing new optimizers", observe_its_class))
    return subscriptions.close


def _is_optimizer_range(named_range: record_function) -> bool:
    name = vars(named_range).get("name")
    return isinstance(name, str) and name.startswith(_OPTIMIZER_RANGE_PREFIX)


class _StepProbe(Probe):
    """A probe on the `step` method of an optimizer's class.

    Its wrapper is a plain function, which every release of dynamo can trace, and which stays until the job ends.
    cloudpickle and dill copy a script's own optimizer class whole, with that function. So the function refers to
    nothing of ours but one object, which is pickled as the original method.
    """

    def _make_wrapper(self, owner: Any, site: Site) -> Any:
        original = site.original
        observed = _PickledAsOriginal(wrap(original, site))
        observed.original = original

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
                # The job's traceback is as it would be without this frame.
                if error.__traceback__:
                    error.__traceback__ = error.__traceback__.tb_next
                raise

        return step


class _PickledAsOriginal(functools.partial[Any]):
    """Calls our wrapper, but turns into `original` when it is pickled."""

    original: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.original,), 0)


# Garbage collections


def watch_garbage_collections(report: Callable[[int, int], None]) -> Undo:
    """Call `report(nanoseconds, generation)` as each of Python's garbage collections ends. Torch records none."""
    subscriber = (Guard("Timing garbage collections"), report)

    def undo() -> None:
        with contextlib.suppress(ValueError):
            _gc_subscribers.remove(subscriber)
            if not _gc_subscribers:
                gc.callbacks.remove(_on_gc_phase)

    _gc_subscribers.append(subscriber)
    if _on_gc_phase not in gc.callbacks:
        gc.callbacks.append(_on_gc_phase)
    return undo


@never_compile_below
def _on_gc_phase(phase: str, info: dict[str, int]) -> None:
    global _gc_start_ns
    if phase == "start":
        _gc_start_ns = monotonic_ns()
    elif _gc_start_ns:
        duration_ns = monotonic_ns() - _gc_start_ns
        _gc_start_ns = 0
        for guard, report in _gc_subscribers:
            guard.run(report, duration_ns, info["generation"])
