"""A hook that is safe on a model that is compiled, copied or saved."""

from collections.abc import Callable
from typing import Any

from profiler.capture.torch_compat.compiling import call_outside_graph, dynamo_callback, is_compiling


class EagerHook:
    """A module or optimizer hook that does nothing in compiled code, nor in a copy or a pickle of the model."""

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self._action = action

    def __call__(self, *arguments: Any) -> None:
        if is_compiling() or not self._action:
            return
        if dynamo_callback() is None:  # Switching dynamo off costs more than the hook does.
            self._action(*arguments)
        else:
            call_outside_graph(self._action, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return EagerHook, ()
