"""Make a user's script the main program of this process, as `python` would. Only `profiler run` does this.

`__main__`, `sys.argv` and `sys.path` stay the script's until the process ends, since its exit handlers may read them.
The public `runpy` functions would put them back too early, so we call the private one that `python -m` itself calls.
"""

import builtins
import importlib.machinery
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType, TracebackType

from profiler.user_code import OUR_FOLDER


def run_as_main(program: list[str], is_module: bool) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.argv = list(program)
    try:
        _execute(program[0], is_module, main)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            _hide_our_frames()
        raise


def _execute(target: str, is_module: bool, main: ModuleType) -> None:
    run_module = vars(runpy)["_run_module_as_main"]
    if is_module:
        _set_first_path(os.getcwd())
        run_module(target)
    elif os.path.isdir(target) or target.endswith((".zip", ".pyz")):
        _set_first_path(os.path.abspath(target))
        run_module("__main__", alter_argv=False)
    else:
        _set_first_path(os.path.dirname(os.path.realpath(target)))
        main.__file__ = path = os.path.abspath(target)
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _set_first_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def _hide_our_frames() -> None:
    show = sys.excepthook

    def from_the_script_on(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        while traceback and traceback.tb_frame.f_code is not _execute.__code__:
            traceback = traceback.tb_next
        while traceback and traceback.tb_frame.f_code.co_filename.startswith(OUR_FOLDER):
            traceback = traceback.tb_next
        sys.excepthook = show
        show(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = from_the_script_on
