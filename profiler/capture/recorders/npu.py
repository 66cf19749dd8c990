"""Record a window on Ascend with torch_npu.profiler, which writes its own output. This has not been run on hardware."""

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
    advance_profile_to,
    npu_experimental_config,
    start_profile_at,
    window_schedule,
)
from profiler.capture.recorders.base import EndConditions, Recorder
from profiler.common.errors import ConfigError
from profiler.records.schedule import Window
from profiler.storage.layout import RankFiles

_NO_OUTPUT = (
    "torch_npu wrote nothing. It raises no errors, so look for its own in the job's log. It also records nothing in a "
    "job that runs under msprof"
)


def npu_is_present() -> bool:
    """Return whether torch_npu works here. If it is installed, this imports it."""
    if "torch_npu" in sys.modules:
        return True
    try:
        if importlib.util.find_spec("torch_npu") is None:
            return False
        importlib.import_module("torch_npu")
    except (ImportError, OSError):  # It is installed, but CANN is not.
        return False
    return True


class NpuRecorder(Recorder):
    def __init__(self) -> None:
        try:
            self._npu_profiler = importlib.import_module("torch_npu").profiler
        except (ImportError, OSError) as error:
            raise ConfigError(
                f"engine is 'npu', but torch_npu cannot be imported ({error}). Install it and CANN, or set "
                "engine: torch."
            ) from None
        self._profile: Any = None
        self._files = RankFiles(Path(), 0)
        self._why_no_output: str | None = None

    def begin(self, window: Window, step: int, files: RankFiles) -> None:
        npu = self._npu_profiler
        options = window.options
        self._files = files
        set_children_would_hang(True)
        activities = []
        if options.with_cpu:
            activities.append(npu.ProfilerActivity.CPU)
        activities.append(npu.ProfilerActivity.NPU)
        self._profile = npu.profile(
            activities=activities,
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
        start_profile_at(self._profile, step)

    def step(self, step: int) -> None:
        advance_profile_to(self._profile, step)

    def annotate(self, name: str) -> AbstractContextManager[object]:
        return torch.profiler.record_function(name)

    def end(self, conditions: EndConditions) -> list[Path]:
        profile = self._profile
        self._profile = None
        if not conditions.device_has_finished:
            abandon_npu_profile(profile)
            self._why_no_output = "torch_npu cannot stop without the device"
            return []
        profile.stop()
        folder = self._files.folder
        outputs = [output for output in sorted(folder.glob(f"{self._files.stem}_*")) if _holds_a_file(output)]
        self._why_no_output = None if outputs else _NO_OUTPUT
        # Ascend's offline analysis, which MindSpeed calls on save_path, looks only one folder down.
        moved = [output.rename(folder.parent / output.name) for output in outputs]
        with contextlib.suppress(OSError):
            folder.rmdir()
        return moved

    def why_nothing_was_written(self) -> str | None:
        return self._why_no_output


def _holds_a_file(folder: Path) -> bool:
    return any(path.is_file() for path in folder.rglob("*"))
