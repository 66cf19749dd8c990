"""
A probe on a class that the job may compile, script or pickle by value, such as that of its model.

A plain wrapper would be traced by dynamo, compiled by TorchScript and copied by cloudpickle. So a descriptor stands in
the class instead, and hands out our wrapper only for an object that is observed and is really being run.

A probe is our one wrapper around a function of torch. It is there for as long as it has observers.

Observers never call the function themselves. The wrapper does, exactly once, whatever they do or raise. Compiled code
never runs them.
"""

import functools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from profiler.capture.guard import Guard, Undo, patch
from profiler.capture.private.exit_and_fork import forget_in_child
from profiler.capture.private.imports import after_import
from profiler.capture.private.torch_state import (
    call_outside_graph,
    dynamo_callback,
    is_being_traced,
    is_compiling,
    never_compile,
)


class Call:
    """One call of the function. For a method, `args` begins with its object."""

    __slots__ = ("args", "has_returned", "kwargs", "result")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        self.has_returned = False
        """It stays False if the function raises."""
        self.result: Any = None


Observer = Callable[[Call], Iterator[None] | None]
"""It runs before the function, on the caller's thread. A generator goes on from its `yield` after the function."""


class Subscription(NamedTuple):
    observer: Observer
    guard: Guard
    applies_to: Callable[[Any], bool] | None


class Site:
    """Where one wrapper finds its observers. Another tool that has wrapped ours may keep it alive after we are done."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.subscriptions: tuple[Subscription, ...] = ()
        self.successors: Callable[[Call], tuple[Subscription, ...]] = lambda _: ()
        """Who observes a call that still comes here once this site has no observers."""
        self.wrapper: Any = None
        self.put_back: Undo = lambda: None

    def begin(self, call: Call) -> list[tuple[Iterator[None], Guard]]:
        """Returns the observers that wait for the end of the call."""
        waiting = []
        for observer, guard, applies_to in self.subscriptions or self._after_retiring(call):
            try:
                if guard.is_on and (applies_to is None or applies_to(call.args[0])):
                    rest = observer(call)
                    if rest is not None:
                        next(rest, None)
                        waiting.append((rest, guard))
            except Exception as error:
                guard.turn_off(error)
        return waiting

    def _after_retiring(self, call: Call) -> tuple[Subscription, ...]:
        self.put_back()  # A tool that had wrapped ours may have gone, and left ours on top.
        return self.successors(call)


def _end(waiting: list[tuple[Iterator[None], Guard]]) -> None:
    for rest, guard in reversed(waiting):
        try:
            next(rest, None)
        except Exception as error:
            guard.turn_off(error)


def wrap(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    @functools.wraps(function)
    @never_compile
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        if dynamo_callback() is None:
            call = Call(args, kwargs)
            waiting = site.begin(call)
        else:
            call = call_outside_graph(Call, args, kwargs)
            waiting = call_outside_graph(site.begin, call)
        try:
            call.result = function(*args, **kwargs)
            call.has_returned = True
            return call.result
        except BaseException as error:
            # The job's traceback is as it would be without this frame.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            if waiting and dynamo_callback() is None:
                _end(waiting)
            elif waiting:
                call_outside_graph(_end, waiting)

    return wrapper


class Probe:
    def __init__(self, find_owner: Callable[[], Any], name: str) -> None:
        """The owner, a class or a module, is only looked for when the first observer comes."""
        self._find_owner = find_owner
        self._name = name
        self.subscriptions: tuple[Subscription, ...] = ()
        self._site: Site | None = None

    def observe(self, activity: str, observer: Observer, applies_to: Callable[[Any], bool] | None = None) -> Undo:
        """`activity` names the observer in the log, should it fail. `applies_to` is given a method's object."""
        subscription = Subscription(observer, Guard(activity), applies_to)
        with _lock:
            self._install()
            self._set_subscriptions((*self.subscriptions, subscription))

        def undo() -> None:
            with _lock:
                self._set_subscriptions(tuple(other for other in self.subscriptions if other is not subscription))

        return undo

    def take_off(self) -> None:
        """Until `install_again`. The observers stay."""
        with _lock:
            if self._site:
                self._site.put_back()

    def install_again(self) -> None:
        """After `take_off`, or after another tool has put torch's own function back in place of ours."""
        with _lock:
            if self.subscriptions:
                self._install()

    def _make_wrapper(self, owner: Any, site: Site) -> Any:
        return wrap(site.original, site)

    def _install(self) -> None:
        """Install a new wrapper, unless ours is still the outermost."""
        owner = self._find_owner()
        if self._site and vars(owner).get(self._name) is self._site.wrapper:
            return
        site = Site(getattr(owner, self._name))
        site.subscriptions = self.subscriptions
        site.wrapper = self._make_wrapper(owner, site)
        site.put_back = patch(owner, self._name, site.wrapper)
        if self._site:
            self._site.subscriptions = ()
        self._site = site

    def _set_subscriptions(self, subscriptions: tuple[Subscription, ...]) -> None:
        self.subscriptions = subscriptions
        if self._site:
            self._site.subscriptions = subscriptions
            if not subscriptions:
                self._site.put_back()


class Depth(threading.local):
    value = 0


def outermost(observer: Observer) -> Observer:
    """The same observer, for a thread's outermost call alone, since one optimizer or loader may call another."""
    depth = Depth()

    def observe_outermost(call: Call) -> Iterator[None]:
        if depth.value:
            return
        depth.value = 1
        try:
            yield from observer(call) or (None,)
        finally:
            depth.value = 0

    return observe_outermost


_lock = threading.RLock()


def _renew_lock() -> None:
    """A fork may have copied it while another thread held it."""
    global _lock
    _lock = threading.RLock()


forget_in_child(_renew_lock)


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
