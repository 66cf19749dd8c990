"""Recording on Ascend with torch_npu.profiler. Not run on hardware."""

import contextlib
import importlib
import importlib.util
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from profiler.capture.private.exit_and_fork import set_children_would_hang
from profiler.capture.private.torch_profiler import (
    abandon_npu_profile,
    npu_experimental_config,
    start_at,
    step_to,
    window_schedule,
)
from profiler.capture.recorders.base import Ending, Recorder
from profiler.common.errors import ConfigError
from profiler.records.schedule import Window
from profiler.storage.layout import RankFiles

_NO_OUTPUT = (
    "torch_npu wrote nothing. It raises no errors, so look for its own in the job's log. It also records nothing in a "
    "job that runs under msprof"
)


def npu_is_present() -> bool:
    if "torch_npu" in sys.modules:
        return True
    try:
        return importlib.util.find_spec("torch_npu") is not None and bool(importlib.import_module("torch_npu"))
    except (ImportError, OSError):  # Installed, but without CANN.
        return False


class NpuRecorder(Recorder):
    def __init__(self) -> None:
        try:
            self._npu = importlib.import_module("torch_npu").profiler
        except (ImportError, OSError) as error:
            raise ConfigError(
                f"engine is 'npu', but torch_npu cannot be imported ({error}). Install it and CANN, or set "
                "engine: torch."
            ) from None
        self._profile: Any = None
        self._files = RankFiles(Path(), 0)
        self._why_nothing: str | None = None

    def begin(self, window: Window, step: int, files: RankFiles) -> None:
        npu, options = self._npu, window.options
        self._files = files
        set_children_would_hang(True)
        self._profile = npu.profile(
            activities=[*([npu.ProfilerActivity.CPU] if options.with_cpu else []), npu.ProfilerActivity.NPU],
            schedule=window_schedule(npu.schedule, window, step),
            on_trace_ready=npu.tensorboard_trace_handler(
                str(files.folder), worker_name=files.stem, analyse_flag=options.analyse_flag
            ),
            record_shapes=options.shapes,
            profile_memory=options.memory,
            with_stack=options.stacks,
            experimental_config=npu_experimental_config(
                npu,
                profiler_level=getattr(npu.ProfilerLevel, options.level.capitalize()),
                aic_metrics=getattr(npu.AiCMetrics, options.aic_metrics_type),
                data_simplification=options.data_simplification,
            ),
        )
        start_at(self._profile, step)

    def step(self, step: int) -> None:
        step_to(self._profile, step)

    def end(self, ending: Ending) -> list[Path]:
        profile, self._profile = self._profile, None
        if not ending.device_has_finished:
            abandon_npu_profile(profile)
            self._why_nothing = "torch_npu cannot stop without the device"
            return []
        profile.stop()
        folder = self._files.folder
        written = [
            one for one in sorted(folder.glob(f"{self._files.stem}_*")) if any(map(Path.is_file, one.rglob("*")))
        ]
        self._why_nothing = None if written else _NO_OUTPUT
        # Ascend's offline analysis, which MindSpeed calls on save_path, looks only one folder down.
        moved = [one.rename(folder.parent / one.name) for one in written]
        with contextlib.suppress(OSError):
            folder.rmdir()
        return moved

    def why_nothing_was_written(self) -> str | None:
        return self._why_nothing

    def annotate(self, name: str) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(name)
