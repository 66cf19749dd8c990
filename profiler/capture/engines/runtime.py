"""Questions to torch about where the current code is running."""

import functools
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


def in_backward() -> bool:
    """Autograd restores the thread's profiler when it returns, so none may start or stop below it."""
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accelerator() -> Any:
    """`torch.cuda` or its like, or None."""
    modules = (getattr(torch, name, None) for name in ("cuda", "npu", "xpu"))
    return next((module for module in modules if module is not None and module.is_available()), None)


def device_memory_reader() -> Callable[[], int | None]:
    """Reads allocated bytes from the allocator's counters: no synchronisation, and no new device context."""
    return functools.partial(_allocated, accelerator())


def _allocated(device: Any) -> int | None:
    if device is None or not device.is_initialized():
        return None
    return sum(device.memory_allocated(index) for index in range(device.device_count()))
