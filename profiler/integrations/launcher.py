"""Run a script as Python would, with steps counted from its optimizer or its model."""

import atexit
import os
from pathlib import Path
from typing import Any

from profiler.capture.process.import_hook import after_import
from profiler.capture.process.main_script import run_as_main
from profiler.config.schema import ProfilerConfig
from profiler.errors import ProfilerError
from profiler.logs import log
from profiler.store.files import require_writable
from profiler.urls import is_url


class Launcher:
    def __init__(
        self, config: ProfilerConfig, program: list[str], is_module: bool, on_forward: bool, only: str | None
    ) -> None:
        self._config, self._program, self._is_module, self._on_forward, self._only = (
            config,
            program,
            is_module,
            on_forward,
            only,
        )
        self._stepper: Any = None
        if not is_module and not os.path.exists(program[0]):
            raise ProfilerError(f"{program[0]} does not exist. Give a script, or a module with -m.")
        save_path = config.static_param.save_path
        if config.enable and not is_url(save_path):
            # The profiler starts inside the script, which is too late to refuse.
            nearest = next(
                folder
                for folder in (Path(save_path).absolute(), *Path(save_path).absolute().parents)
                if folder.exists()
            )
            require_writable(nearest, "static_param.save_path")

    def run(self) -> None:
        if self._config.enable or self._config.memory_profile.enable:
            # Not now: the script may set CUDA_VISIBLE_DEVICES or OMP_NUM_THREADS before it imports torch.
            after_import("torch", self._install)
            atexit.register(self._at_exit, os.getpid())
        run_as_main(self._program, self._is_module)

    def _install(self) -> None:
        from profiler.integrations.stepper import Stepper

        self._stepper = Stepper(self._config, self._on_forward, self._only)

    def _at_exit(self, pid: int) -> None:
        if self._stepper:
            self._stepper.unwatch()
        if pid != os.getpid() or (self._stepper and self._stepper.has_stepped):
            return
        if self._only and self._stepper and self._stepper.seen:
            remedy = f"--only {self._only} matches none of: {', '.join(self._stepper.seen)}."
        elif self._on_forward:
            remedy = "No model with parameters was called in this process."
        else:
            remedy = "No optimizer stepped in this process. For inference, use --step-on forward."
        log.warning("No step was ever seen. %s", remedy)
