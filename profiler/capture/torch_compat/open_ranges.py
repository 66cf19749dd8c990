"""Close the `record_function` ranges that are open when a capture ends.

If such a range closes during a later capture, torch writes to memory that the first one freed, and crashes. Closing
twice is harmless. Every supported release needs this.

While a window is open, an `OpenRanges` stands on the class as a descriptor, and so sees each `self.record = ...`.
Wrapping `__enter__` instead would break TorchScript, which compiles that method from its source.
"""

import contextlib
import sys
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.profiler import record_function

from profiler.capture.process.patch import patch


def note_recording_ends() -> None:
    """A compiled function holds a native range open, which we cannot close. So one call cannot be in two captures.

    Keeping its frame would keep the job's tensors alive, so the frame is marked, with a flag for debuggers.
    """
    for frame in _calls_of_compiled_functions():
        frame.f_trace_lines = False


def is_in_recorded_compiled_call() -> bool:
    """Whether a recording, of any Profiler, has ended inside a call of a compiled function that is still going on."""
    return any(not frame.f_trace_lines for frame in _calls_of_compiled_functions())


def _calls_of_compiled_functions() -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and "cleanups" in frame.f_code.co_varnames:
            yield frame


class OpenRanges:
    def __init__(self) -> None:
        self._ranges: weakref.WeakSet[Any] = weakref.WeakSet()
        self._patches = contextlib.ExitStack()

    def __set__(self, owner: Any, record: Any) -> None:
        owner.__dict__["record"] = record
        if record is not None:
            self._ranges.add(owner)

    def watch(self) -> None:
        self._patches.callback(patch(record_function, "record", self))

    def close_all(self) -> None:
        for open_range in self.forget():
            torch.ops.profiler._record_function_exit._RecordFunction(open_range.record)

    def forget(self) -> list[Any]:
        self._patches.close()
        ranges, self._ranges = list(self._ranges), weakref.WeakSet()
        return ranges
