"""Open and close the CUDA profiler range for Nsight Systems, with NVTX marks. Not run on hardware."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from profiler.capture.recorders.base import Recorder
from profiler.capture.schedule import Window
from profiler.errors import ConfigError
from profiler.store.layout import RankFiles
from profiler.trace.classify import STEP_PREFIX


class NsightRecorder(Recorder):
    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise ConfigError("engine is 'nsight', but this machine has no CUDA device. Set engine: auto.")
        self._window: Window | None = None
        self._capture: contextlib.ExitStack | None = None
        self._step_mark = contextlib.ExitStack()

    def begin(self, window: Window, step: int, files: RankFiles) -> None:
        self._window = window
        self.step(step)

    def step(self, step: int) -> None:
        if self._window is None or step < self._window.start:
            return
        if self._capture is None:
            self._capture = contextlib.ExitStack()
            torch.cuda.profiler.start()
            self._capture.callback(torch.cuda.profiler.stop)
            self._capture.enter_context(torch.autograd.profiler.emit_nvtx(record_shapes=self._window.options.shapes))
        self._step_mark.close()
        self._step_mark.enter_context(self.annotate(f"{STEP_PREFIX}{step}"))

    def end(self) -> list[Path]:
        capture, self._capture = self._capture, None
        self._step_mark.close()
        if capture:
            capture.close()
        return []

    def release(self) -> None:
        self.end()

    @contextlib.contextmanager
    def annotate(self, name: str) -> Iterator[None]:
        # Not push and pop: a span may cross the end of a step.
        mark = torch.cuda.nvtx.range_start(name)
        try:
            yield
        finally:
            torch.cuda.nvtx.range_end(mark)
