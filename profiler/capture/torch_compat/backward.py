"""Ask autograd whether a backward pass is running, and how large its graphs are. No release has a public way."""

import torch


def in_backward() -> bool:
    """Autograd restores the thread's profiler when it returns, so none may start or stop below it."""
    return torch._C._current_graph_task_id() != -1


def autograd_nodes_made() -> int:
    """By this thread, so far."""
    return int(torch._C._autograd._get_sequence_nr())
