"""A hook that is safe on a model that is compiled, copied or saved."""

from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType
from typing import Any

from profiler.capture.torch_compat.compiling import call_outside_graph, dynamo_callback, is_compiling


class EagerHook:
    """A module or optimizer hook that does nothing in compiled code, nor out of a checkpoint that holds one."""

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


def mark_as_ours(hook: Callable[..., None]) -> Callable[..., None]:
    vars(hook)["is_the_profilers"] = True
    return hook


def _is_ours(hook: object) -> bool:
    return isinstance(hook, EagerHook) or (isinstance(hook, FunctionType) and "is_the_profilers" in vars(hook))


def hide_from_copies(handle: Any) -> Callable[[], None]:
    """Leave our hooks out of every pickle and deep copy of the dict that `handle` points into.

    A saved model would otherwise need this package to load. Returns what removes the hook and undoes this.
    """
    hooks = handle.hooks_dict_ref()

    def reduce_without_ours(_protocol: int) -> tuple[Any, ...]:
        return type(hooks), (), None, None, (pair for pair in list(hooks.items()) if not _is_ours(pair[1]))

    def remove() -> None:
        handle.remove()
        if not any(map(_is_ours, hooks.values())):
            vars(hooks).pop("__reduce_ex__", None)

    # Pickle and copy look for this on the instance. A dict of another class would break the user's own handles.
    if isinstance(hooks, OrderedDict):
        vars(hooks)["__reduce_ex__"] = reduce_without_ours
    return remove
