"""Ask autograd whether a backward pass is running. No release has a public way."""

import torch


def in_backward() -> bool:
    """Autograd restores the thread's profiler when it returns, so none may start or stop below it."""
    return torch._C._current_graph_task_id() != -1
