"""Whether a recording may end in the middle of a step. No release has a public way to see the dispatch modes."""

import os
import sys
from types import FrameType

import torch

from profiler.capture.torch_compat.compiling import dynamo_callback

_TORCH = os.path.dirname(torch.__file__) + os.sep
# Torch's Python that calls operators, and is never called while one writes its event. The last two wrap our own calls.
_ABOVE_OPERATORS = tuple(
    _TORCH + part
    for part in (
        "nn/",
        "optim/",
        "utils/data/",
        "utils/_contextlib",
        "utils/checkpoint.py",
        "autograd/function.py",
        "autograd/grad_mode.py",
        "distributions/",
        "functional.py",
        "multiprocessing/",
        "_compile.py",
        "_dynamo/eval_frame",
    )
)


def may_be_inside_an_operator() -> bool:
    """Torch asks tensor subclasses such as DTensor for their shapes while it writes an event. A stop there crashes."""
    frame: FrameType | None = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if frame.f_code.co_name == "__torch_dispatch__" or (
            path.startswith(_TORCH) and not path.startswith(_ABOVE_OPERATORS)
        ):
            return True
        frame = frame.f_back
    return False


def is_tracing() -> bool:
    """Stopping runs operators, which a tracer would put in its graph."""
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing())


def may_interrupt() -> bool:
    return not (is_tracing() or callable(dynamo_callback()) or may_be_inside_an_operator())
