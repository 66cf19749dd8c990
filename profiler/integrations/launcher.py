"""`profiler run`: run a script as Python would, with steps counted from its optimizer or its model.

The script runs in this very process. Once it has imported torch, a `Stepper` finds its steps and profiles them. The
Python processes that it starts do the same for themselves (see `run_orders.py`). When the script ends, the launcher
gives one closing message and one answer for all of them.
"""

import contextlib
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from profiler.capture.guard import Guard
from profiler.capture.private.child_signals import note_signals_to_children
from profiler.capture.private.exit_and_fork import (
    at_exit_after_children,
    ended_note,
    forget_script_exit,
    is_exit_of_argument_parser,
    note_script_exit,
)
from profiler.capture.private.imports import after_import, first_import_folder, importing_our_modules, run_as_main
from profiler.capture.private.roles import name_script
from profiler.capture.probes.helper_answers import follow_whole_job
from profiler.common.errors import ProfilerError
from profiler.common.helper_process import arguments_to_call_main
from profiler.common.logs import log, log_closing_message
from profiler.common.stacks import claim_package, claim_program
from profiler.common.urls import is_url
from profiler.config.schema import ProfilerConfig
from profiler.integrations.child_notes import ChildNote, await_last_records, count_captures, finish_exports, read_notes
from profiler.integrations.run_orders import (
    COMPARE_VARIABLE,
    FIRST_STEP,
    SCRIPT_FOLDER_VARIABLE,
    RunOrders,
    pass_on_to_children,
)
from profiler.records.script import SCRIPT_VARIABLE, Script, ScriptFile, ScriptStatus
from profiler.records.step_on import STEP_ENDS, StepChoice
from profiler.storage import file_systems
from profiler.storage.file_systems import require_could_be_written
from profiler.storage.layout import new_run_name

if TYPE_CHECKING:
    from profiler.integrations.stepper import Stepper

# The closing answer reads only this many of the children's latest runs, so that a long sweep still ends promptly.
_MAX_ANSWERED_RUNS = 200


class Launcher:
    """Runs one script, or one module, under the profiler."""

    def __init__(
        self,
        config: ProfilerConfig,
        program: list[str],
        is_module: bool,
        step_on: StepChoice,
        only: str | None,
        gives_answer: bool,
    ) -> None:
        """Raise ProfilerError if the script is missing, or if its captures could not be saved.

        `program` is the script with its arguments. With `gives_answer`, the analysis is printed when the job ends.
        """
        self._config = _with_absolute_paths(config)
        self._program = program
        self._is_module = is_module
        self._step_on = step_on
        self._only = only
        self._gives_answer = gives_answer
        self._stepper: Stepper | None = None
        self._script: Script | None = None
        self._last_status: ScriptStatus | None = None
        """How the script has ended, once it has."""
        if not is_module and not os.path.exists(program[0]):
            raise ProfilerError(f"{program[0]} does not exist. Give a script, or a module with -m.")
        self._save_path = self._config.static_param.save_path
        self._control_path = self._config.dynamic_param.config_path
        if config.enable and not is_url(self._save_path):
            # The profiler starts inside the script, which is too late to refuse.
            require_could_be_written(Path(self._save_path), "static_param.save_path")

    def run(self) -> None:
        """Run the script as this process's main program."""
        is_enabled = self._config.enable or self._config.memory_profile.enable
        # Under `profiler compare`, nothing is recorded.
        if is_enabled and COMPARE_VARIABLE not in os.environ:
            self._prepare_profiling()
        try:
            run_as_main(self._program, self._is_module)
        except BaseException as error:
            if isinstance(error, SystemExit):
                note_script_exit(error)
            Guard("Noting the script's end").run(self._note_end, error)
            raise
        note_script_exit(SystemExit(0))
        Guard("Noting the script's end").run(self._note_end, None)

    def _note_end(self, error: BaseException | None) -> None:
        """Keep how the script has ended, and tell its helpers' watchers unless it was interrupted."""
        script = self._script
        if script is None or not script.is_this_process:
            return
        ended = ended_note("the script ended", error, at=0, knows_exit_status=True)
        where = ended.failure.where if ended.failure else None
        self._last_status = ScriptStatus(script.role, ended.ending, ended.reason, where)
        if ended.ending != "killed":
            script.note_return()
        if self._stepper and not self._stepper.has_worked and is_exit_of_argument_parser(error):
            self._stepper.give_up()

    def _prepare_profiling(self) -> None:
        notes_folder = tempfile.mkdtemp(prefix="step-profiler-run-")
        orders = RunOrders(
            pickled_config=pickle.dumps(self._config),
            step_on=self._step_on,
            only=self._only,
            is_monitored=self._config.monitor.enable,
            notes_folder=notes_folder,
            has_default_window=self._has_default_window(),
        )
        pass_on_to_children(orders)
        if self._is_module:
            claim_package(self._program[0].partition(".")[0])
        else:
            claim_program(self._program[0])
        follow_whole_job()
        role = name_script(self._program[0])
        self._script = Script(new_run_name(), role, socket.gethostname(), os.getpid(), notes_folder, time.time())
        os.environ[SCRIPT_VARIABLE] = msgspec.json.encode(self._script).decode()
        note_signals_to_children()
        os.environ[SCRIPT_FOLDER_VARIABLE] = first_import_folder(self._program[0], self._is_module)
        # This comes first, so that it runs after the exit handler of a profiler which the stepper starts at once.
        launcher_pid = os.getpid()
        at_exit_after_children(lambda: self._at_exit(launcher_pid, notes_folder))
        # We must not import torch first: the script may set CUDA_VISIBLE_DEVICES or OMP_NUM_THREADS before it does.
        after_import("torch", lambda: self._install_stepper(orders))

    def _has_default_window(self) -> bool:
        """Return whether the user has left it to us which steps are captured."""
        if not self._gives_answer or self._config.profile_type != "static":
            return False
        schedule = self._config.static_param
        return schedule.start_step == FIRST_STEP and schedule.every is None

    def _install_stepper(self, orders: RunOrders) -> None:
        from profiler.integrations.stepper import Stepper

        self._stepper = Stepper(orders, self._config)

    def _at_exit(self, launcher_pid: int, notes_folder: str) -> None:
        forget_script_exit()
        with importing_our_modules():
            Guard("Giving the answer").run(self._finish, launcher_pid, notes_folder)

    def _finish(self, launcher_pid: int, notes_folder: str) -> None:
        if self._stepper:
            self._stepper.close()
        if launcher_pid != os.getpid():
            return  # A forked child has inherited the exit handler.
        notes = read_notes(notes_folder)
        try:
            await_last_records(notes, self._config.stop_timeout)
        finally:
            shutil.rmtree(notes_folder, ignore_errors=True)
        if self._script and self._last_status:
            with contextlib.suppress(OSError):
                ScriptFile(Path(self._control_path), self._script.id).end(self._last_status)
        if notes:
            finish_exports(notes, self._config.stop_timeout)
            self._announce_captures_of_children(notes)
        elif not (self._stepper and (self._stepper.has_stepped or self._stepper.has_given_up)):
            log.warning("No step was ever seen. %s", self._why_no_step())
        runs = self._runs_to_answer_for(notes)
        if self._gives_answer and runs:
            self._print_answer(runs)

    def _announce_captures_of_children(self, notes: list[ChildNote]) -> None:
        if self._stepper and any(capture.paths for capture in self._stepper.captures):
            return  # This process has given the closing message, for captures of its own.
        process_count, capture_count = count_captures(notes, self._save_path)
        if not capture_count:
            return
        processes = "One process" if process_count == 1 else f"{process_count} processes"
        captures = "a capture" if capture_count == 1 else f"{capture_count} captures"
        log_closing_message(
            f"{processes} that the script started made {captures}, in {self._save_path}", self._save_path
        )

    def _runs_to_answer_for(self, notes: list[ChildNote]) -> list[str]:
        """Return the runs of this process and of its children. Of several ranks, only the first answers."""
        stepper = self._stepper
        own_run = stepper.run_of_first_rank if stepper else None
        if stepper and stepper.has_loop and not own_run:
            return []
        runs = sorted({note.run for note in notes if note.is_first_rank})[-_MAX_ANSWERED_RUNS:]
        if own_run:
            runs.insert(0, own_run)
        return runs

    def _print_answer(self, runs: list[str]) -> None:
        """Have another process analyse the runs, since the job's libraries may be half shut down by now."""
        request = json.dumps([self._save_path, self._control_path, runs])
        arguments = arguments_to_call_main("profiler.cli.closing_answer", request)
        with contextlib.suppress(OSError, ValueError, KeyboardInterrupt):
            sys.stdout.flush()
            subprocess.run([sys.executable, *arguments], stdin=subprocess.DEVNULL, check=False)

    def _why_no_step(self) -> str:
        if self._only and self._stepper and self._stepper.finder.candidates:
            return f"--only {self._only} matches none of: {', '.join(self._stepper.finder.candidates)}."
        where = "in the script or in a Python process that it started on this host"
        if self._step_on == "auto" and self._stepper and self._stepper.finder.has_optimizer:
            return f"An optimizer was made, but none stepped, {where}. For inference, use --step-on forward."
        return f"That would be {STEP_ENDS[self._step_on]}, {where}."


def _with_absolute_paths(config: ProfilerConfig) -> ProfilerConfig:
    """Return the config with absolute paths, since the script and its children may change their working folder."""
    static = config.static_param
    dynamic = config.dynamic_param
    memory = config.memory_profile
    return replace(
        config,
        static_param=replace(static, save_path=file_systems.absolute(static.save_path)),
        dynamic_param=replace(dynamic, config_path=file_systems.absolute(dynamic.config_path)),
        memory_profile=replace(memory, save_path=file_systems.absolute(memory.save_path)),
        staging_path=config.staging_path and file_systems.absolute(config.staging_path),
    )
