"""Observe optimizers' steps without torch's step hooks, on whose tables compiled code guards.

Torch runs each step inside a range named `Optimizer.step#...`. That range is enough to time a step, and shows every
optimizer, however old it is. A capture's step must end outside it, and compiled code leaves it out. So `profiler run`,
which is there before any optimizer, observes the `step` method of each class instead.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch.autograd.profiler import record_function
from torch.optim import Optimizer

from profiler.capture.probes.method_probe import MethodProbe
from profiler.capture.probes.probe import Call, Observer, Probe, Site, outermost, wrap
from profiler.capture.process.patch import Undo
from profiler.capture.torch_compat.compiling import is_compiling, never_compile, run_while_compiling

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
