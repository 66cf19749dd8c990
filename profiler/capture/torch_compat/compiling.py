"""Keep our own code out of `torch.compile`'s graphs.

The public `torch.compiler.disable` imports all of dynamo, which takes seconds. The private calls here do not.
Every supported release needs them.
"""

from collections.abc import Callable
from typing import Any

import torch

is_compiling = torch.compiler.is_dynamo_compiling
# Returns None except below a compiled function.
dynamo_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: "unknown")


@torch._disable_dynamo
def call_outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """From compiled code: one graph break. Below a compiled function: keeps dynamo from compiling our own code."""
    return function(*arguments)


def uncompiled(model: Any) -> Any:
    """The module that was given to `torch.compile`, or `model` itself."""
    return getattr(model, "_orig_mod", model)
