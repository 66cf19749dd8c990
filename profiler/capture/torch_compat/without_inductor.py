"""Make a `torch.profiler.profile` that does not import torch's compiler.

To learn whether CUDA graphs are on, torch imports the compiler's config, and with it 800 modules. That takes seconds,
and many more beside busy threads. If the job has not imported the compiler, they are off. So this one object gets a
copy of `prepare_trace` for which an attribute that torch would import on demand is absent. Nothing global changes.
"""

import sys
import types
from typing import Any

import torch


def new_profile(**options: Any) -> Any:
    kind = torch.profiler.profile
    prepare = getattr(kind, "prepare_trace", None)
    if not isinstance(kind, type) or not isinstance(prepare, types.FunctionType):
        return kind(**options)
    names = {**prepare.__globals__, "hasattr": _has_without_importing}
    copy = types.FunctionType(prepare.__code__, names, None, prepare.__defaults__, prepare.__closure__)
    profile: Any = object.__new__(kind)
    profile.prepare_trace = types.MethodType(copy, profile)
    profile.__init__(**options)
    return profile


def _has_without_importing(owner: object, name: str) -> bool:
    return "torch._inductor" in sys.modules if owner is torch and name == "_inductor" else hasattr(owner, name)
