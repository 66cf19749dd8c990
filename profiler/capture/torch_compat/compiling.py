"""Keep our own code out of `torch.compile`'s graphs.

The public `torch.compiler.disable` imports all of dynamo, which takes seconds. Torch's private form puts that
off until its first call, so callers that can run in a job without dynamo ask `dynamo_callback` first. Every supported
release needs this.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from profiler.capture.torch_compat.native import release

is_compiling = torch.compiler.is_dynamo_compiling
# Returns None except below a compiled function. It must not be written in Python, which dynamo would compile.
dynamo_callback: Callable[[], object]
if release() >= (2, 8):
    dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
else:
    # There each call of torch's function drops a reference, and the job crashes. This is None until dynamo is loaded.
    dynamo_callback = functools.partial(sys.modules.get, "torch._dynamo")


@torch._disable_dynamo
def call_outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """From compiled code: one graph break. Below a compiled function: keeps dynamo from compiling our own code."""
    return function(*arguments)


def call_directly(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def eager_caller() -> Callable[..., Any]:
    """The one of those two that is needed here."""
    return call_outside_graph if is_compiling() or dynamo_callback() is not None else call_directly


def uncompiled(model: Any) -> Any:
    """The module that was given to `torch.compile`, or `model` itself."""
    return getattr(model, "_orig_mod", model)
