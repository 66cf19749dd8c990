"""Make a user's script the main program of this process, as `python` would. Only `profiler run` does this.

`__main__`, `sys.argv` and `sys.path` stay the script's until the process ends, since its exit handlers may read them.
The public `runpy` functions would put them back too early, so we call the private one that `python -m` itself calls.
"""

import builtins
import importlib.machinery
import itertools
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType, TracebackType

from profiler.capture.process.own_imports import make_way_for_script
from profiler.user_code import OUR_FOLDER


def first_import_folder(program: str, is_module: bool) -> str:
    """What Python puts at the front of `sys.path`."""
    if is_module:
        return os.getcwd()
    return os.path.abspath(program) if _is_package(program) else os.path.dirname(os.path.realpath(program))


def run_as_main(program: list[str], is_module: bool) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.argv = list(program)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = first_import_folder(program[0], is_module)
        # A module moves to the end of sys.modules as its import ends, and Python's own start ends with `site`.
        imported_by_python = itertools.takewhile(lambda name: name != "site", list(sys.modules))
        make_way_for_script(sys.path[:1], ["site", *imported_by_python])
    try:
        _execute(program[0], is_module, main)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            _hide_our_frames()
        raise


def _is_package(program: str) -> bool:
    return os.path.isdir(program) or program.endswith((".zip", ".pyz"))


def _execute(target: str, is_module: bool, main: ModuleType) -> None:
    run_module = vars(runpy)["_run_module_as_main"]
    if is_module:
        run_module(target)
    elif _is_package(target):
        run_module("__main__", alter_argv=False)
    else:
        main.__file__ = path = os.path.abspath(target)
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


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
