"""Run a script as Python would, with steps counted from its optimizer or its model."""

import atexit
import builtins
import importlib.abc
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

import profiler
from profiler.config.schema import ProfilerConfig
from profiler.config.values import is_url
from profiler.errors import ProfilerError
from profiler.logs import log
from profiler.store.files import require_writable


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
            _after_import("torch", self._install)
            atexit.register(self._say_if_no_step, os.getpid())
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        sys.argv = list(self._program)
        try:
            self._execute(main)
        except BaseException as error:
            if not isinstance(error, SystemExit):
                _hide_our_frames()
            raise

    def _execute(self, main: ModuleType) -> None:
        target = self._program[0]
        run_as_main = vars(runpy)["_run_module_as_main"]  # What `python -m` itself calls.
        if self._is_module:
            _set_first_path(os.getcwd())
            run_as_main(target)
        elif os.path.isdir(target) or target.endswith((".zip", ".pyz")):
            _set_first_path(os.path.abspath(target))
            run_as_main("__main__", alter_argv=False)
        else:
            _set_first_path(os.path.dirname(os.path.realpath(target)))
            main.__file__ = path = os.path.abspath(target)
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))

    def _install(self) -> None:
        from profiler.integrations.stepper import Stepper

        self._stepper = Stepper(self._config, self._on_forward, self._only)

    def _say_if_no_step(self, pid: int) -> None:
        if pid != os.getpid() or (self._stepper and self._stepper.has_stepped):
            return
        if self._only and self._stepper and self._stepper.seen:
            remedy = f"--only {self._only} matches none of: {', '.join(self._stepper.seen)}."
        elif self._on_forward:
            remedy = "No model with parameters was called in this process."
        else:
            remedy = "No optimizer stepped in this process. For inference, use --step-on forward."
        log.warning("No step was ever seen. %s", remedy)


def _set_first_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def _hide_our_frames() -> None:
    show = sys.excepthook
    ours = os.path.dirname(profiler.__file__) + os.sep

    def from_the_script_on(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        while traceback and traceback.tb_frame.f_code is not Launcher._execute.__code__:
            traceback = traceback.tb_next
        while traceback and traceback.tb_frame.f_code.co_filename.startswith(ours):
            traceback = traceback.tb_next
        show(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = from_the_script_on


def _after_import(name: str, action: Callable[[], None]) -> None:
    class Finder(importlib.abc.MetaPathFinder):
        is_finding = False

        def find_spec(self, fullname: str, *_: Any) -> Any:
            if fullname != name or self.is_finding:
                return None
            self.is_finding = True
            try:
                spec: Any = importlib.util.find_spec(name)
            finally:
                self.is_finding = False
            if spec and spec.loader:
                load = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (load(module), sys.meta_path.remove(self), action())  # type: ignore[func-returns-value]
            return spec

    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, Finder())
