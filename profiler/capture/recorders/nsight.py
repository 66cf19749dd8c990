"""Open and close the CUDA profiler range for Nsight Systems, with NVTX marks for steps, spans and operators.

The job must run under `nsys`, which records the range and writes the output. This has not been run on hardware.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from profiler.capture.private.torch_profiler import marking_operators_with_nvtx
from profiler.capture.recorders.base import EndConditions, Recorder
from profiler.common.accelerators import available_accelerators
from profiler.common.errors import ConfigError, ProfilerError
from profiler.records.schedule import Window
from profiler.storage.layout import RankFiles
from profiler.trace.classify import STEP_PREFIX

_VARIABLES_SET_BY_NSYS = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH")


class NsightRecorder(Recorder):
    def __init__(self) -> None:
        if "cuda" not in dict(available_accelerators(torch)):
            raise ConfigError("engine is 'nsight', but this machine has no CUDA device. Set engine: auto.")
        self._window: Window | None = None
        self._profiler_range: contextlib.ExitStack | None = None
        self._step_mark = contextlib.ExitStack()

    def begin(self, window: Window, step: int, files: RankFiles) -> None:
        self._window = window
        self.step(step)

    def step(self, step: int) -> None:
        if self._window is None or step < self._window.start:
            return
        if self._profiler_range is None:
            self._open_profiler_range(self._window)
        self._step_mark.close()
        self._step_mark.enter_context(self.annotate(f"{STEP_PREFIX}{step}"))

    @contextlib.contextmanager
    def annotate(self, name: str) -> Iterator[None]:
        # NVTX's push and pop would not do, since a span may cross the end of a step.
        mark = torch.cuda.nvtx.range_start(name)
        try:
            yield
        finally:
            torch.cuda.nvtx.range_end(mark)

    def end_last_step(self) -> None:
        self._step_mark.close()

    def end(self, conditions: EndConditions) -> list[Path]:
        profiler_range = self._profiler_range
        self._profiler_range = None
        self._step_mark.close()
        if profiler_range:
            profiler_range.close()
        return []

    def why_nothing_was_written(self) -> str | None:
        if any(name in os.environ for name in _VARIABLES_SET_BY_NSYS):
            return None
        return (
            "no nsys is attached to this process. Start it with: nsys profile --capture-range=cudaProfilerApi "
            "--capture-range-end=repeat"
        )

    def release(self) -> None:
        self.end(EndConditions())

    def _open_profiler_range(self, window: Window) -> None:
        if torch.backends.cuda.is_built() and not torch.cuda.is_initialized():
            raise ProfilerError("the job has not used CUDA yet, and the range would open a context for it")
        self._profiler_range = contextlib.ExitStack()
        torch.cuda.profiler.start()
        self._profiler_range.callback(torch.cuda.profiler.stop)
        self._profiler_range.enter_context(marking_operators_with_nvtx(window.options.shapes))
