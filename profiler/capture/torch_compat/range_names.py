"""Keep the names of `record_function` ranges whole through torch's export.

In every supported release, torch writes a name with non-ASCII text as `unknown`, and one with a quote as invalid JSON.
The quotes are reported in https://github.com/pytorch/kineto/pull/1459 .
"""

import contextlib
import sys
from typing import Any

from torch.autograd.profiler import record_function

from profiler.capture.process.patch import patch
from profiler.store.span_names import encode_name

_TORCH_GLOBALS = vars(sys.modules[record_function.__module__])


class RangeNames:
    """While a window is open this stands on the class as `name`, and encodes it for `__enter__` alone."""

    def __init__(self) -> None:
        self._patches = contextlib.ExitStack()

    def __get__(self, owner: Any, _class: type | None = None) -> Any:
        if owner is None:
            return self
        if "name" not in owner.__dict__:
            raise AttributeError("name")
        name = owner.__dict__["name"]
        caller = sys._getframe(1)
        is_for_torch = caller.f_code.co_name == "__enter__" and caller.f_globals is _TORCH_GLOBALS
        return encode_name(name) if is_for_torch and isinstance(name, str) else name

    def __set__(self, owner: Any, name: Any) -> None:
        owner.__dict__["name"] = name

    def watch(self) -> None:
        self._patches.callback(patch(record_function, "name", self))

    def unwatch(self) -> None:
        self._patches.close()
