"""Make a `torch.profiler.profile` that does not import torch's compiler.

To learn whether CUDA graphs are on, torch imports the compiler's config, and with it 800 modules. That takes seconds,
and many more beside busy threads. If the job has not imported the compiler, they are off. So this one object gets
copies of the methods that ask, for which an attribute that torch would import on demand is absent. Nothing global
changes.
"""

import sys
import types
from typing import Any

import torch


def new_profile(**options: Any) -> Any:
    kind = torch.profiler.profile
    if not isinstance(kind, type):
        return kind(**options)
    profile: Any = object.__new__(kind)
    for name in ("prepare_trace", "start_trace"):
        if isinstance(method := getattr(kind, name, None), types.FunctionType):
            names = {**method.__globals__, "hasattr": _has_without_importing}
            copy = types.FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)
            setattr(profile, name, types.MethodType(copy, profile))
    profile.__init__(**options)
    return profile


def _has_without_importing(owner: object, name: str) -> bool:
    return "torch._inductor" in sys.modules if owner is torch and name == "_inductor" else hasattr(owner, name)
