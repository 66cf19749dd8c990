"""Ask autograd whether a backward pass is running, and when it ends. No release has a public way."""

from collections.abc import Callable

import torch


def in_backward() -> bool:
    """Autograd restores the thread's profiler when it returns, so none may start or stop below it."""
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
