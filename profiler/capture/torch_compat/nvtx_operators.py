"""Torch's `emit_nvtx`, without its waits for the device. Those have no deadline, and we have waited already."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from profiler.capture.process.patch import patch


@contextlib.contextmanager
def marking_operators(with_shapes: bool) -> Iterator[None]:
    marks = torch.autograd.profiler.emit_nvtx(record_shapes=with_shapes)
    with _without_waits():
        marks.__enter__()
    try:
        yield
    finally:
        with _without_waits():
            marks.__exit__(None, None, None)


@contextlib.contextmanager
def _without_waits() -> Iterator[None]:
    synchronize, caller = torch.cuda.synchronize, threading.get_ident()
    undo = patch(torch.cuda, "synchronize", lambda device=None: threading.get_ident() == caller or synchronize(device))
    try:
        yield
    finally:
        undo()
