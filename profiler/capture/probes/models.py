"""Observe the models of a script that we cannot change: their top-level calls, and the models that replace them."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Literal, NamedTuple

import torch
import torch.fx

from profiler.capture.guard import Undo
from profiler.capture.private.imports import after_import
from profiler.capture.private.threads import self_of
from profiler.capture.probes.probe import Call, CallDepth, Observer, Probe, observe_method
from profiler.capture.probes.torch_calls import ANY_MODULE_CALL, GENERATE, GENERATION_MODULE, modules_of, parameters_of
from profiler.common.stacks import OUR_FOLDER

Method = Literal["__call__", "forward", "generate"]
"""The methods through which a job runs a model."""

# While it traces, torch.fx has a `Module.__call__` of its own in place of ours.
_FX_PATCHES_END = Probe(lambda: torch.fx._symbolic_trace._Patcher, "__exit__")

_ACTIVITY = "Counting the models' calls"
_ENCLOSING_METHODS: dict[str, Method] = {"forward": "forward", "generate": "generate"}
# A job that makes a new class for each model would otherwise get a probe for each.
_MAX_CLASSES = 16


class EnclosingCall(NamedTuple):
    """A call such as `model.forward(x)`, which does not go through `Module.__call__`."""

    model: torch.nn.Module
    method: Method


class TopLevelCalls:
    """Shows observers the calls of models that no other model has made.

    An observer is a generator. If it yields, the module is a model, and the calls below it are not shown.
    """

    def __init__(self) -> None:
        self._depth = CallDepth()
        self._observed_methods: set[tuple[type, Method]] = set()
        self._is_closed = False
        self._subscriptions = contextlib.ExitStack()

    @property
    def is_in_a_call(self) -> bool:
        return bool(self._depth.value)

    def observe_modules(self, observer: Observer) -> None:
        """Observe the calls of all modules."""
        undo_later = self._subscriptions.callback
        undo_later(ANY_MODULE_CALL.observe_unless(self._depth, _ACTIVITY, self._at_top_level(observer)))
        undo_later(_FX_PATCHES_END.observe(_ACTIVITY, self._on_fx_patches_end))

    def observe_generation(self, observer: Observer) -> None:
        """Observe transformers' `generate()`, once the job has imported it."""

        def subscribe() -> None:
            if not self._is_closed and hasattr(sys.modules[GENERATION_MODULE], "GenerationMixin"):
                self._subscriptions.callback(GENERATE.observe(_ACTIVITY, self._at_top_level(observer)))

        after_import(GENERATION_MODULE, subscribe)

    def observe_enclosing(self, enclosing: EnclosingCall, observer: Observer) -> bool:
        """Observe the later calls of this method, on all models of the class. Return False if that is nothing new."""
        model_class = type(enclosing.model)
        key = (model_class, enclosing.method)
        if self._is_closed or key in self._observed_methods or len(self._observed_methods) >= _MAX_CLASSES:
            return False
        self._observed_methods.add(key)
        self._subscriptions.callback(
            observe_method(
                model_class, enclosing.method, _ACTIVITY, self._at_top_level(observer), lambda _: not self._depth.value
            )
        )
        return True

    def close(self) -> None:
        self._is_closed = True
        self._subscriptions.close()

    def _at_top_level(self, observer: Observer) -> Observer:
        def observe(call: Call) -> Iterator[None]:
            if self._depth.value:
                return
            for _ in observer(call) or ():
                try:
                    self._depth.value = 1
                    yield
                finally:
                    self._depth.value = 0

        return observe

    def _on_fx_patches_end(self, _: Call) -> Iterator[None]:
        """Install our probe again after torch.fx has traced a model, and has put back the original of `__call__`."""
        yield
        ANY_MODULE_CALL.install_again()


class FollowedModels:
    """Observes some models. Once all of a class are gone, the next of that class to be called takes their place."""

    def __init__(self) -> None:
        self._families: dict[tuple[type, Method], _Family] = {}
        self._subscriptions = contextlib.ExitStack()

    def observe(self, method: Method, model: torch.nn.Module, activity: str, observer: Observer) -> Undo:
        """Observe one more model, and return `close`. The first observer of a class serves all of its models."""
        key = (type(model), method)
        if key in self._families:
            self._families[key].add(model)
        elif len(self._families) < _MAX_CLASSES:
            family = _Family(model)
            self._families[key] = family
            self._subscriptions.callback(observe_method(type(model), method, activity, observer, family.adopts))
        return self.close

    def close(self) -> None:
        self._subscriptions.close()
        self._families.clear()


class _Family:
    """The followed models of one class."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._members = weakref.WeakValueDictionary({id(model): model})
        self._child_count = len(model._modules)
        # One of torch's own layers, such as a Linear, is far more likely to be a part of some other model.
        self._takes_successors = bool(self._child_count) or not is_torch_layer(type(model))

    def add(self, model: torch.nn.Module) -> None:
        self._members[id(model)] = model

    def adopts(self, module: torch.nn.Module) -> bool:
        """Return whether the module is a member, or has just become one because the others are gone."""
        if id(module) in self._members:
            return True
        if self._members or not self._takes_successors or len(module._modules) != self._child_count:
            return False
        self.add(module)
        return True


def count_weights(module: torch.nn.Module) -> int:
    """Return the number of a model's weights, at least 1. It is 0 for a module that is no model, such as a loss."""
    parameters = list(parameters_of(module))
    if parameters:
        return max(sum(weight.numel() for weight in parameters if not torch.nn.parameter.is_lazy(weight)), 1)
    return int(any(map(_hides_its_weights, modules_of(module))))


def is_torch_layer(module_class: type) -> bool:
    """Return whether this is one of torch's own classes, of which unrelated models are made."""
    return module_class.__module__.startswith("torch.")


def find_enclosing_call() -> EnclosingCall | None:
    """Return the outermost call of a model's `forward` or `generate` that this thread is in."""
    enclosing = None
    for frame in _frames_of_the_job():
        method = _ENCLOSING_METHODS.get(frame.f_code.co_name)
        if method and _is_method(frame):
            owner = self_of(frame)
            if issubclass(type(owner), torch.nn.Module):
                enclosing = EnclosingCall(owner, method)
    return enclosing


def is_called_by_a_method() -> bool:
    """Return whether the observed call comes from a method, as a model or a pipeline calls its parts."""
    for frame in _frames_of_the_job():
        if not frame.f_code.co_name.endswith(("comp>", "<genexpr>")):
            return _is_method(frame)
    return False


def _frames_of_the_job() -> Iterator[FrameType]:
    """Yield this thread's frames without ours, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(OUR_FOLDER):
            yield frame
        frame = frame.f_back


def _is_method(frame: FrameType) -> bool:
    return frame.f_code.co_varnames[:1] == ("self",)


def _hides_its_weights(module: torch.nn.Module) -> bool:
    """Return whether a module keeps its weights outside its parameters, as a quantised or a frozen one does."""
    if isinstance(module, torch.jit.ScriptModule):
        return not hasattr(module, "training")  # Freezing removes that attribute.
    return type(module).__module__.startswith("torch.ao.nn.") and ".quantized." in type(module).__module__
