"""Run a script as Python would, with steps counted from its optimizer or its model."""

import atexit
import contextlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from profiler.capture.guard import Guard
from profiler.capture.private.exit_and_fork import forget_script_exit, note_script_exit
from profiler.capture.private.imports import after_import, first_import_folder, own_imports, run_as_main
from profiler.common.errors import ProfilerError
from profiler.common.helper_process import calling_main
from profiler.common.logs import log, say_what_to_run
from profiler.common.urls import is_url
from profiler.config.schema import ProfilerConfig
from profiler.integrations.run_orders import (
    COMPARE_VARIABLE,
    FIRST_STEP,
    FOLDER_VARIABLE,
    ChildNote,
    RunOrders,
    count_captures,
    finish_exports,
    pass_on,
    read_notes,
)
from profiler.storage import file_systems
from profiler.storage.file_systems import require_could_be_written


class Launcher:
    def __init__(
        self,
        config: ProfilerConfig,
        program: list[str],
        is_module: bool,
        on_forward: bool,
        only: str | None,
        gives_answer: bool,
    ) -> None:
        self._config, self._program, self._is_module = config, program, is_module
        self._on_forward, self._only, self._gives_answer = on_forward, only, gives_answer
        self._stepper: Any = None
        if not is_module and not os.path.exists(program[0]):
            raise ProfilerError(f"{program[0]} does not exist. Give a script, or a module with -m.")
        self._save_path = file_systems.absolute(config.static_param.save_path)
        self._control = file_systems.absolute(config.dynamic_param.config_path)
        if config.enable and not is_url(self._save_path):
            # The profiler starts inside the script, which is too late to refuse.
            require_could_be_written(Path(self._save_path), "static_param.save_path")

    def run(self) -> None:
        config = self._config
        # Under `profiler compare`, nothing is recorded.
        if (config.enable or config.memory_profile.enable) and COMPARE_VARIABLE not in os.environ:
            notes = tempfile.mkdtemp(prefix="step-profiler-run-")
            pickled = pickle.dumps(_with_absolute_paths(config))
            is_early = (config.static_param.start_step, config.static_param.every) == (FIRST_STEP, None)
            has_default_window = self._gives_answer and config.profile_type == "static" and is_early
            orders = RunOrders(pickled, self._on_forward, self._only, config.monitor.enable, notes, has_default_window)
            pass_on(orders)
            os.environ[FOLDER_VARIABLE] = first_import_folder(self._program[0], self._is_module)
            # Not now: the script may set CUDA_VISIBLE_DEVICES or OMP_NUM_THREADS before it imports torch.
            after_import("torch", lambda: self._install(orders))
            atexit.register(self._at_exit, os.getpid(), notes)
        try:
            run_as_main(self._program, self._is_module)
        except SystemExit as error:
            note_script_exit(error)
            raise
        note_script_exit(SystemExit(0))

    def _install(self, orders: RunOrders) -> None:
        from profiler.integrations.stepper import Stepper

        self._stepper = Stepper(orders, self._config)

    def _at_exit(self, pid: int, notes_folder: str) -> None:
        forget_script_exit()
        with own_imports():
            Guard("Giving the answer").run(self._finish, pid, notes_folder)

    def _finish(self, pid: int, notes_folder: str) -> None:
        if self._stepper:
            self._stepper.close()
        if pid != os.getpid():
            return
        notes = read_notes(notes_folder)
        shutil.rmtree(notes_folder, ignore_errors=True)
        if notes:
            self._speak_for_children(notes)
        elif not (self._stepper and self._stepper.has_stepped):
            log.warning("No step was ever seen. %s", self._remedy())
            return
        own = self._stepper.run_to_answer_for if self._stepper and self._stepper.has_stepped else None
        run = own or min((note.run for note in notes if note.is_first_rank), default=None)
        if self._gives_answer and run:
            # Analysis stays out of the job's process, whose libraries may be half shut down by now.
            arguments = calling_main("profiler.cli.closing_answer", json.dumps([self._save_path, self._control, run]))
            with contextlib.suppress(OSError, ValueError, KeyboardInterrupt):
                sys.stdout.flush()
                subprocess.run([sys.executable, *arguments], stdin=subprocess.DEVNULL, check=False)

    def _speak_for_children(self, notes: list[ChildNote]) -> None:
        finish_exports(notes, self._config.stop_timeout)
        has_spoken = self._stepper and any(capture.paths for capture in self._stepper.captures)
        if not has_spoken and (count := count_captures(notes, self._save_path)):
            who = "One process" if len(notes) == 1 else f"{len(notes)} processes"
            what = "a capture" if count == 1 else f"{count} captures"
            say_what_to_run(f"{who} that the script started made {what}, in {self._save_path}", self._save_path)

    def _remedy(self) -> str:
        if self._only and self._stepper and self._stepper.finder.seen:
            return f"--only {self._only} matches none of: {', '.join(self._stepper.finder.seen)}."
        where = "in the script or in a Python process that it started on this host"
        if self._on_forward:
            return f"No model with parameters was called, {where}."
        return f"No optimizer stepped, {where}. For inference, use --step-on forward."


def _with_absolute_paths(config: ProfilerConfig) -> ProfilerConfig:
    """A process that the script starts may have another working folder."""
    static, dynamic, memory = config.static_param, config.dynamic_param, config.memory_profile
    return replace(
        config,
        static_param=replace(static, save_path=file_systems.absolute(static.save_path)),
        dynamic_param=replace(dynamic, config_path=file_systems.absolute(dynamic.config_path)),
        memory_profile=replace(memory, save_path=file_systems.absolute(memory.save_path)),
        staging_path=config.staging_path and file_systems.absolute(config.staging_path),
    )
