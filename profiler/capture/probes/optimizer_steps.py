"""Notice optimizer steps in a script that we cannot change. Only `profiler run` does this.

Torch's public step hooks run inside its `Optimizer.step` range, where a step must not end. So we replace the function
with which torch adds that range to each optimizer class. Every supported release needs this.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from profiler.capture.probes.outermost_call import around_outermost
from profiler.capture.process.patch import Undo, patch


def watch_optimizers(on_first_use: Callable[[], None], after_step: Callable[[Any], None]) -> Undo:
    add_range, subscriber = Optimizer.profile_hook_step, around_outermost(on_first_use, after_step)
    without_watching: dict[object, Any] = {}

    def add_range_and_watch(step: Callable[..., Any]) -> Callable[..., Any]:
        on_first_use()
        in_range = add_range(step)

        @functools.wraps(in_range)
        def watched(*args: Any, **kwargs: Any) -> Any:
            return subscriber(in_range, *args, **kwargs)

        without_watching[watched] = in_range
        return watched

    def unwatch_classes() -> None:
        for kind in _with_subclasses(Optimizer):
            if in_range := without_watching.get(vars(kind).get("step")):
                in_range.hooked = True  # Torch's mark on a method that has its range already.
                kind.step = in_range

    undo = contextlib.ExitStack()
    undo.callback(unwatch_classes)
    undo.callback(patch(Optimizer, "profile_hook_step", staticmethod(add_range_and_watch)))
    return undo.close


def _with_subclasses(kind: Any) -> Iterator[Any]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
