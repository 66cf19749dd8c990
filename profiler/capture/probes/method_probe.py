"""A probe on a class that the job may compile, script or pickle by value, such as that of its model.

A plain wrapper would be traced by dynamo, compiled by TorchScript and copied by cloudpickle. So a descriptor stands in
the class instead, and hands out our wrapper only for an object that is observed and is really being run.
"""

import functools
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch

from profiler.capture.probes.probe import Call, Observer, Probe, Site, Subscription, wrap
from profiler.capture.process.import_hook import after_import
from profiler.capture.process.patch import Undo
from profiler.capture.torch_compat.compiling import call_outside_graph, dynamo_callback, is_being_traced, never_compile

# These look at a module's `__call__` before they trace, to see whether it is torch's own.
_COMPILERS = tuple(
    os.path.join(os.path.dirname(torch.__file__), folder, "")
    for folder in ("_dynamo", "_export", "export", "fx", "jit")
)
_TRACER_MODULE = "torch._dynamo.symbolic_convert"
_DYNAMO_TRACES = Probe(lambda: sys.modules[_TRACER_MODULE].InstructionTranslator, "run")
_probes: weakref.WeakSet["MethodProbe"] = weakref.WeakSet()
_probes_of_classes: dict[tuple[type, str], "MethodProbe"] = {}


class MethodProbe(Probe):
    def observe(self, activity: str, observer: Observer, applies_to: Callable[[Any], bool] | None = None) -> Undo:
        _stand_aside_for_dynamo()
        _probes.add(self)
        return super().observe(activity, observer, applies_to)

    def _make_wrapper(self, owner: Any, site: Site) -> Any:
        site.successors = self._successors
        return _ObservedMethod(owner, self._name, site)

    def _successors(self, call: Call) -> tuple[Subscription, ...]:
        """The job may have kept a method, as generate() keeps `model.__call__`, that another probe now observes."""
        successor = _probes_of_classes.get((type(call.args[0]), self._name))
        return successor.subscriptions if successor else ()


def observe_method(kind: type, name: str, activity: str, observer: Observer, applies_to: Callable[[Any], bool]) -> Undo:
    """On one of the job's own classes. A method that is not a plain function is left alone."""
    definition = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if not isinstance(definition, FunctionType | _ObservedMethod):
        return lambda: None
    probe = _probes_of_classes.setdefault((kind, name), MethodProbe(lambda: kind, name))
    stop_observing = probe.observe(activity, observer, applies_to)

    def undo() -> None:
        stop_observing()
        if not probe.subscriptions:
            _probes_of_classes.pop((kind, name), None)

    return undo


class _ObservedMethod:
    """Whoever asks the class gets the original, and so do the tracers and the guards of compiled code."""

    def __init__(self, owner: type, name: str, site: Site) -> None:
        self._owner = owner
        self._name = name
        self._site = site
        self._own_method = vars(owner).get(name)
        self._wrapped = (site.original, wrap(site.original, site))

    @never_compile
    def __get__(self, instance: Any, kind: Any = None) -> Any:
        method = self._own_method
        # An inherited method is looked up each time, since torch.fx or another probe may have replaced it for now.
        if instance is None:
            return method or getattr(super(self._owner, kind), self._name)
        asker = sys._getframe(1).f_code
        # A compiled module's own `__call__` is running the model, and not looking at it.
        if asker.co_filename.startswith(_COMPILERS) and asker.co_name != "__call__":
            return MethodType(method or getattr(super(self._owner, type(instance)), self._name), instance)
        if method is None:
            inherited = getattr(super(self._owner, instance), self._name)
            if not isinstance(inherited, MethodType):
                return inherited
            method = inherited.__func__
        if dynamo_callback() is None:
            return MethodType(self._choose(method, instance), instance)
        return MethodType(call_outside_graph(self._choose, method, instance), instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle and dill copy a script's classes whole. The copy gets the original method."""
        return operator.getitem, ((self._site.original,), 0)

    def _choose(self, method: Callable[..., Any], instance: Any) -> Callable[..., Any]:
        for _, guard, applies_to in self._site.subscriptions:
            try:
                if guard.is_on and (applies_to is None or applies_to(instance)):
                    return method if is_being_traced() else self._wrapper_of(method)
            except Exception as error:
                guard.turn_off(error)
        return method

    def _wrapper_of(self, method: Callable[..., Any]) -> Callable[..., Any]:
        wrapped, wrapper = self._wrapped
        if wrapped is not method:
            wrapper = wrap(method, self._site)
            self._wrapped = (method, wrapper)
        return wrapper


@functools.cache
def _stand_aside_for_dynamo() -> None:
    """Dynamo reads a class's own table, where it cannot trace a descriptor. So it finds none there while it traces."""

    def stand_aside(_: Call) -> Iterator[None]:
        probes = list(_probes)
        for probe in probes:
            probe.take_off()
        try:
            yield
        finally:
            for probe in probes:
                probe.install_again()

    after_import(_TRACER_MODULE, lambda: _DYNAMO_TRACES.observe("Standing aside for torch.compile", stand_aside))
