"""
Make a user's script the main program of this process, as `python` would. Only `profiler run` does this.

`__main__`, `sys.argv` and `sys.path` stay the script's until the process ends, since its exit handlers may read them.
The public `runpy` functions would put them back too early, so we call the private one that `python -m` itself calls.

Act as soon as a module has been imported.

Keep our imports and a script's own modules apart, where they have the same names.

Under `profiler run` we share `sys.modules` with a script that may have its own resource.py or profiler.py. What we have
imported under such a name is set aside, so that the script gets its own. It comes back while we import more.
"""

import builtins
import contextlib
import importlib.machinery
import importlib.util
import itertools
import os
import runpy
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from profiler.capture.guard import Guard
from profiler.common.logs import keep_out_of_the_scripts_log
from profiler.common.stacks import OUR_FOLDER

_set_aside: dict[str, ModuleType] = {}
_python_path: list[str] = []
"""The import path without the script's folder."""
_imported_by_python: set[str] = set()
"""These come before the script's modules under plain Python too."""


def make_way_for_script(folders: list[str], imported_by_python: Iterable[str]) -> None:
    """Before the script starts. `folders` will come first on its import path."""
    _python_path[:] = sys.path[1:] if sys.path[:1] == folders else sys.path
    _imported_by_python.update(imported_by_python)
    _set_aside.update(_remove(name for name in _names_in(folders) if _is_another_file(name, folders)))
    keep_out_of_the_scripts_log()


@contextlib.contextmanager
def own_imports() -> Iterator[None]:
    """Around what we import once the script is running."""
    folders = list(itertools.takewhile(lambda entry: entry not in _python_path, sys.path)) if _python_path else []
    names = (_names_in(folders) & sys.stdlib_module_names) | {name.partition(".")[0] for name in _set_aside}
    if not names:
        yield
        return
    # The script may have added a folder to its path after the module of that name had been imported.
    names -= {name for name in names if name not in _set_aside and _is_another_file(name, folders)}
    scripts_modules = _remove(names)
    sys.modules.update(_set_aside)
    finder = _PastTheScript(names)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        _set_aside.update(_remove(names))
        sys.modules.update(scripts_modules)


class _PastTheScript:
    """For the thread that makes it, it finds these modules as if the script's folder were not there."""

    def __init__(self, names: set[str]) -> None:
        self._names = names
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._names and threading.get_ident() == self._thread:
            return PathFinder.find_spec(name, _python_path)
        return None


def _names_in(folders: list[str]) -> set[str]:
    """Of the modules and packages there that the script would get under plain Python, and that we may import too."""
    candidates = {name for name in sys.modules if "." not in name} | sys.stdlib_module_names
    candidates -= {*_imported_by_python, *sys.builtin_module_names}
    specs = (PathFinder.find_spec(name, folders) for name in candidates)
    return {spec.name for spec in specs if spec and spec.origin}


def _is_another_file(name: str, folders: list[str]) -> bool:
    """Whether the module that has been imported under this name is not the one in those folders."""
    imported = getattr(sys.modules.get(name), "__file__", None)
    spec = PathFinder.find_spec(name, folders)
    return bool(imported and spec and spec.origin and os.path.realpath(imported) != os.path.realpath(spec.origin))


def _remove(names: Iterable[str]) -> dict[str, ModuleType]:
    """With their submodules."""
    top_level = set(names)
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in top_level}


def after_import(name: str, action: Callable[[], object]) -> None:
    """The finder that this puts on `sys.meta_path` takes itself off again."""
    if name in sys.modules:
        _act(action)
        return
    finder = next((other for other in sys.meta_path if isinstance(other, _Finder) and other.name == name), None)
    if finder is None:
        finder = _Finder(name)
        sys.meta_path.insert(0, finder)
    finder.actions.append(action)


class _Finder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.actions: list[Callable[[], object]] = []
        self._is_finding = False

    def find_spec(self, fullname: str, *_: Any) -> Any:
        if fullname != self.name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                # One loader may serve all modules of an archive.
                if module.__name__ == self.name:
                    vars(spec.loader).pop("exec_module", None)
                    sys.meta_path[:] = [other for other in sys.meta_path if other is not self]
                    while self.actions:
                        _act(self.actions.pop(0))

            spec.loader.exec_module = load_and_act
        return spec


def _act(action: Callable[[], object]) -> None:
    with own_imports():
        Guard("Setting up the profiler").run(action)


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
