"""Keep our own code out of `torch.compile`'s graphs.

The public `torch.compiler.disable` imports all of dynamo, which takes seconds. Torch's private form puts that
off until its first call, so callers that can run in a job without dynamo ask `dynamo_callback` first. Every supported
release needs this.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._guards import TracingContext
from torch.fx import _symbolic_trace

from profiler.capture.torch_compat.native import release

F = TypeVar("F", bound=Callable[..., Any])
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


def never_compile(function: F) -> F:
    """Below a compiled function, this one runs as it is. What it calls is compiled just as it would be without it."""
    return _skip(function, skips_callees=False)


def never_compile_below(function: F) -> F:
    """The same, for a callback of Python's. From torch 2.7 on, what it calls is not compiled either."""
    return _skip(function, skips_callees=True)


def _skip(function: F, skips_callees: bool) -> F:
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if skips_callees else actions.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
    return function


def run_while_compiling(function: F) -> F:
    """Dynamo calls it once, as it compiles, and leaves it out of the graph. The public decorator imports dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_being_traced() -> bool:
    """Whether dynamo, torch.export, torch.jit.trace or torch.fx is making a graph of what this thread runs."""
    if TracingContext.try_get() is not None or torch._C._get_tracing_state() is not None:
        return True
    return bool(getattr(_symbolic_trace, "_is_fx_tracing_flag", False))


def uncompiled(model: Any) -> Any:
    """The module that was given to `torch.compile`, or `model` itself."""
    return getattr(model, "_orig_mod", model)
