"""Observe the calls of a model, and find the model in a script that we cannot change.

Nothing is put on a module. Hooks would break TorchScript, CUDA graphs and the pickling of a quantised model, would turn
off the fused transformer layer, and would have compiled code compiled again.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from profiler.capture.probes.method_probe import MethodProbe, observe_method
from profiler.capture.probes.places import FX_PATCHES_END
from profiler.capture.probes.probe import Call, Depth, Observer
from profiler.capture.process.patch import Undo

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
