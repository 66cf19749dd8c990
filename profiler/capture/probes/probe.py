"""Observe the calls of a function without the job noticing.

A probe is our one wrapper around a function of torch. It is there for as long as it has observers. Observers never call
the function themselves. The wrapper does, exactly once, whatever they do or raise. Compiled code never runs them.

Use `Probe` for most functions, and `MethodProbe` for a method that the job may compile, script or pickle.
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
from profiler.capture.private.exit_and_fork import reset_in_forked_child
from profiler.capture.private.imports import after_import
from profiler.capture.private.torch_state import (
    call_outside_graph,
    dynamo_callback,
    is_being_traced,
    is_compiling,
    never_compile,
)

# The code in these folders looks at a module's `__call__` before it traces, to see whether it is torch's own.
_COMPILER_FOLDERS = tuple(
    os.path.join(os.path.dirname(torch.__file__), folder, "")
    for folder in ("_dynamo", "_export", "export", "fx", "jit")
)
# Jobs choose what to pass to these methods by their parameters.
_INSPECTED_METHODS = ("forward", "generate")
# Code that has one of these names may read a method's parameters in a way that does not see through a wrapper.
_NAMES_THAT_INSPECT = frozenset({"__code__", "__defaults__", "__kwdefaults__", "getfullargspec"})
_DYNAMO_TRACER_MODULE = "torch._dynamo.symbolic_convert"

_lock = threading.RLock()
"""It is held while any probe's wrapper or subscriptions change."""
_method_probes: weakref.WeakSet["MethodProbe"] = weakref.WeakSet()
"""Every `MethodProbe` that has had an observer."""
_probes_on_job_classes: dict[tuple[type, str], "MethodProbe"] = {}
"""The probes that `observe_method` has made, by class and method name."""


# Observers


class Call:
    """One call of the observed function. For a method, `args` begins with its object."""

    __slots__ = ("args", "has_returned", "kwargs", "result")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        self.has_returned = False
        """It stays False if the function raises."""
        self.result: Any = None


Observer = Callable[[Call], Iterator[None] | None]
"""It runs before the function, on the caller's thread. A generator goes on from its `yield` after the function."""
_SuspendedObservers = list[tuple[Iterator[None], Guard]]
"""The observers that stand at their `yield` until a call ends, each with its guard."""


class Subscription(NamedTuple):
    """One observer of a probe."""

    observer: Observer
    guard: Guard
    applies_to: Callable[[Any], bool] | None
    """It is given a method's object, and says whether to observe the call. With None, every call is observed."""


class CallDepth(threading.local):
    """How deep each thread is in nested calls of one kind."""

    value = 0


def outermost(observer: Observer) -> Observer:
    """Return an observer that sees a thread's outermost call alone, since one optimizer or loader may call another."""
    depth = CallDepth()

    def observe_outermost(call: Call) -> Iterator[None]:
        if depth.value:
            return
        depth.value = 1
        try:
            generator = observer(call)
            if generator is None:
                yield
            else:
                yield from generator
        finally:
            depth.value = 0

    return observe_outermost


# Probes on functions


class Site:
    """One installed wrapper, and the observers that it calls.

    Another tool that has wrapped our wrapper may keep it alive after we are done. So a probe can leave old sites
    behind, which have no observers.
    """

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.subscriptions: tuple[Subscription, ...] = ()
        self.find_successors: Callable[[Call], tuple[Subscription, ...]] = lambda _: ()
        """It returns who observes a call that still comes here once this site has no observers."""
        self.skipped_at: CallDepth | None = None
        """If it is set and above 0, the site's only observer wants nothing of this thread's calls."""
        self.wrapper: Any = None
        self.restore_original: Undo = lambda: None

    def start_observers(self, call: Call) -> _SuspendedObservers:
        """Run each observer as far as its `yield`, and return those that wait for the end of the call."""
        suspended = []
        for observer, guard, applies_to in self.subscriptions or self._retire(call):
            try:
                if guard.is_on and (applies_to is None or applies_to(call.args[0])):
                    generator = observer(call)
                    if generator is not None:
                        next(generator, None)
                        suspended.append((generator, guard))
            except Exception as error:
                guard.turn_off(error)
        return suspended

    def _retire(self, call: Call) -> tuple[Subscription, ...]:
        """Try again to remove a wrapper that has no observers, and return who observes this call instead."""
        self.restore_original()  # A tool that had wrapped ours may have gone, and left ours on top.
        return self.find_successors(call)


def wrap(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    """Return a wrapper that calls `function` once, with the site's observers around it."""

    @functools.wraps(function)
    @never_compile
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        # Below a compiled function, dynamo would compile each function of ours that is called from here.
        if dynamo_callback() is None:
            call = Call(args, kwargs)
            suspended = site.start_observers(call)
        else:
            call = call_outside_graph(Call, args, kwargs)
            suspended = call_outside_graph(site.start_observers, call)
        try:
            call.result = function(*args, **kwargs)
            call.has_returned = True
            return call.result
        except BaseException as error:
            # The job's traceback is as it would be without this frame.
            if error.__traceback__:
                error.__traceback__ = error.__traceback__.tb_next
            raise
        finally:
            if suspended:
                if dynamo_callback() is None:
                    finish_observers(suspended)
                else:
                    call_outside_graph(finish_observers, suspended)

    return wrapper


def finish_observers(suspended: _SuspendedObservers) -> None:
    for generator, guard in reversed(suspended):
        try:
            next(generator, None)
        except Exception as error:
            guard.turn_off(error)


class Probe:
    """Wraps the function `name` of a class or a module, for as long as it has observers.

    `find_owner` returns that class or module. It is not called before the first observer comes.
    """

    def __init__(self, find_owner: Callable[[], Any], name: str) -> None:
        self._find_owner = find_owner
        self._name = name
        self.subscriptions: tuple[Subscription, ...] = ()
        self._site: Site | None = None

    def observe(self, activity: str, observer: Observer, applies_to: Callable[[Any], bool] | None = None) -> Undo:
        """Add an observer, and return a function that removes it.

        `activity` names the observer in the log, should it fail. `applies_to` is given a method's object, and says
        whether to observe the call.
        """
        subscription = Subscription(observer, Guard(activity), applies_to)
        with _lock:
            self._install()
            self._set_subscriptions((*self.subscriptions, subscription))

        def undo() -> None:
            with _lock:
                self._set_subscriptions(tuple(other for other in self.subscriptions if other is not subscription))

        return undo

    def take_off(self) -> None:
        """Remove the wrapper until `install_again` is called. The observers stay."""
        with _lock:
            if self._site:
                self._site.restore_original()

    def install_again(self) -> None:
        """Install the wrapper after `take_off`, or after another tool has put torch's own function back."""
        with _lock:
            if self.subscriptions:
                self._install()

    def _make_wrapper(self, owner: Any, site: Site) -> Any:
        """Return what takes the function's place. Subclasses override this."""
        return wrap(site.original, site)

    def _install(self) -> None:
        """Install a new wrapper, unless ours is still the outermost."""
        owner = self._find_owner()
        if self._site and vars(owner).get(self._name) is self._site.wrapper:
            return
        site = Site(getattr(owner, self._name))
        site.subscriptions = self.subscriptions
        site.wrapper = self._make_wrapper(owner, site)
        site.restore_original = patch(owner, self._name, site.wrapper)
        if self._site:
            self._site.subscriptions = ()  # The old wrapper may still be called, and must not observe a call twice.
        self._site = site

    def _set_subscriptions(self, subscriptions: tuple[Subscription, ...]) -> None:
        self.subscriptions = subscriptions
        if self._site:
            self._site.subscriptions = subscriptions
            if not subscriptions:
                self._site.restore_original()


def _renew_lock() -> None:
    """Replace the lock in the child of a fork, which may have copied it while another thread held it."""
    global _lock
    _lock = threading.RLock()


reset_in_forked_child(_renew_lock)


# Probes on methods that the job may compile, script or pickle


class MethodProbe(Probe):
    """A probe on a class that the job may compile, script or pickle by value, such as that of its model.

    A plain wrapper would be traced by dynamo, compiled by TorchScript and copied by cloudpickle. So a descriptor stands
    in the class instead, and hands out our wrapper only for an object that is observed and is really being run.
    """

    def observe(self, activity: str, observer: Observer, applies_to: Callable[[Any], bool] | None = None) -> Undo:
        _stand_aside_for_dynamo()
        _method_probes.add(self)
        return super().observe(activity, observer, applies_to)

    def observe_unless(self, depth: CallDepth, activity: str, observer: Observer) -> Undo:
        """Observe a thread's calls only while its `depth` is 0. The others cost next to nothing."""
        return self.observe(activity, observer, _AtDepthZero(depth))

    def _set_subscriptions(self, subscriptions: tuple[Subscription, ...]) -> None:
        super()._set_subscriptions(subscriptions)
        if self._site:
            self._site.skipped_at = _depth_that_skips(subscriptions)

    def _make_wrapper(self, owner: Any, site: Site) -> Any:
        site.skipped_at = _depth_that_skips(site.subscriptions)
        site.find_successors = self._find_successors
        return _ObservedMethod(owner, self._name, site)

    def _find_successors(self, call: Call) -> tuple[Subscription, ...]:
        """Return the observers of the probe that is on the object's class at this moment.

        The job may have kept a method of an earlier probe, as generate() keeps `model.__call__`.
        """
        successor = _probes_on_job_classes.get((type(call.args[0]), self._name))
        return successor.subscriptions if successor else ()


class _AtDepthZero:
    """The `applies_to` of `observe_unless`."""

    def __init__(self, depth: CallDepth) -> None:
        self.depth = depth

    def __call__(self, _: object) -> bool:
        return not self.depth.value


def _depth_that_skips(subscriptions: tuple[Subscription, ...]) -> CallDepth | None:
    if len(subscriptions) == 1 and isinstance(subscriptions[0].applies_to, _AtDepthZero):
        return subscriptions[0].applies_to.depth
    return None


def observe_method(
    job_class: type, name: str, activity: str, observer: Observer, applies_to: Callable[[Any], bool]
) -> Undo:
    """Observe a method of one of the job's own classes. A method that is not a plain function is left alone."""
    if not isinstance(_find_definition(job_class, name), FunctionType | _ObservedMethod):
        return lambda: None
    probe = _probes_on_job_classes.setdefault((job_class, name), MethodProbe(lambda: job_class, name))
    stop_observing = probe.observe(activity, observer, applies_to)

    def undo() -> None:
        stop_observing()
        if not probe.subscriptions:
            _probes_on_job_classes.pop((job_class, name), None)

    return undo


def _find_definition(job_class: type, name: str) -> object:
    """Return an attribute as it stands in the class or its bases, without running a descriptor, or None."""
    for base in job_class.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return None


class _ObservedMethod:
    """The descriptor that a `MethodProbe` puts in a class.

    Whoever asks the class gets the original method, and so do the tracers and the guards of compiled code.
    """

    def __init__(self, owner: type, name: str, site: Site) -> None:
        self._owner = owner
        self._name = name
        self._site = site
        self._own_method = vars(owner).get(name)
        """It is None if the class inherits the method."""
        self._method_and_wrapper = (site.original, wrap(site.original, site))

    @never_compile
    def __get__(self, instance: Any, instance_class: Any = None) -> Any:
        # Dynamo would compile a helper that this calls, so the cases are all written out here.
        method = self._own_method
        # An inherited method is looked up each time, since torch.fx or another probe may have replaced it for now.
        if instance is None:
            return method or getattr(super(self._owner, instance_class), self._name)
        skipped_at = self._site.skipped_at
        if skipped_at and skipped_at.value and method:
            return MethodType(method, instance)
        caller = sys._getframe(1).f_code
        # A compiled module's own `__call__` is running the model, and not looking at it.
        is_looking = caller.co_filename.startswith(_COMPILER_FOLDERS) and caller.co_name != "__call__"
        if is_looking or (self._name in _INSPECTED_METHODS and not _NAMES_THAT_INSPECT.isdisjoint(caller.co_names)):
            original = method or getattr(super(self._owner, type(instance)), self._name)
            return MethodType(original, instance)
        if method is None:
            inherited = getattr(super(self._owner, instance), self._name)
            if not isinstance(inherited, MethodType):
                return inherited
            method = inherited.__func__
        if dynamo_callback() is None:
            return MethodType(self._wrap_if_observed(method, instance), instance)
        return MethodType(call_outside_graph(self._wrap_if_observed, method, instance), instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle this as the original method, since cloudpickle and dill copy a script's classes whole."""
        return operator.getitem, ((self._site.original,), 0)

    def _wrap_if_observed(self, method: Callable[..., Any], instance: object) -> Callable[..., Any]:
        """Return our wrapper if the object has an observer and is not being traced, and otherwise `method` itself."""
        for _, guard, applies_to in self._site.subscriptions:
            try:
                if guard.is_on and (applies_to is None or applies_to(instance)):
                    return method if is_being_traced() else self._wrapper_of(method)
            except Exception as error:
                guard.turn_off(error)
        return method

    def _wrapper_of(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Return a wrapper around `method`. The latest is kept, since the method seldom changes."""
        wrapped_method, wrapper = self._method_and_wrapper
        if wrapped_method is not method:
            wrapper = wrap(method, self._site)
            self._method_and_wrapper = (method, wrapper)
        return wrapper


_DYNAMO_TRACES = Probe(lambda: sys.modules[_DYNAMO_TRACER_MODULE].InstructionTranslator, "run")


@functools.cache
def _stand_aside_for_dynamo() -> None:
    """Have every `MethodProbe` taken off while dynamo traces. The cache makes this happen once.

    Dynamo reads a class's own table, where it cannot trace a descriptor.
    """

    def stand_aside(_: Call) -> Iterator[None]:
        probes = list(_method_probes)
        for probe in probes:
            probe.take_off()
        try:
            yield
        finally:
            for probe in probes:
                probe.install_again()

    after_import(_DYNAMO_TRACER_MODULE, lambda: _DYNAMO_TRACES.observe("Standing aside for torch.compile", stand_aside))
