"""Share Python's import system with the user's script: run it as `__main__`, keep our modules apart, and hook imports.

Under `profiler run` we share `sys.modules` with a script that may have its own resource.py or profiler.py. What we have
imported under such a name is set aside, so that the script gets its own. It comes back while we import more.

Every Python process below `profiler run` loads this file as it starts, so it must import little, and nothing from
outside the standard library.
"""

import builtins
import contextlib
import importlib.util
import itertools
import os
import runpy
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FrameType, ModuleType, TracebackType
from typing import Any

from profiler.capture.guard import Guard, Undo
from profiler.common.logs import keep_out_of_the_scripts_log

# This is `OUR_FOLDER` of common/stacks.py, which is too heavy to import here.
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep

_set_aside: dict[str, ModuleType] = {}
"""The modules that we have imported under names for which the script has its own."""
_path_without_script: list[str] = []
"""The import path without the script's folder. It is empty until a script is about to start."""
_imported_by_python: set[str] = set()
"""What Python imports as it starts. These come before the script's modules under plain Python too."""


# Running the script


def run_as_main(program: list[str], is_module: bool) -> None:
    """Make a user's script the main program of this process, as `python` would. Only `profiler run` does this.

    `program` is the script or module with its arguments. `__main__`, `sys.argv` and `sys.path` stay the script's until
    the process ends, since its exit handlers may read them.
    """
    main = ModuleType("__main__")
    sys.modules["__main__"] = main
    vars(main)["__builtins__"] = builtins
    sys.argv = list(program)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = first_import_folder(program[0], is_module)
        # A module moves to the end of sys.modules as its import ends, and Python's own start ends with `site`.
        imported_before_site = itertools.takewhile(lambda name: name != "site", list(sys.modules))
        make_way_for_script(sys.path[:1], ["site", *imported_before_site])
    try:
        _execute(program[0], is_module, main)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            _hide_our_frames()
        raise


def first_import_folder(program: str, is_module: bool) -> str:
    """Return the folder that Python would put at the front of `sys.path` for this program."""
    if is_module:
        return os.getcwd()
    if _is_folder_or_archive(program):
        return os.path.abspath(program)
    return os.path.dirname(os.path.realpath(program))


def _is_folder_or_archive(program: str) -> bool:
    return os.path.isdir(program) or program.endswith((".zip", ".pyz"))


def _execute(program: str, is_module: bool, main: ModuleType) -> None:
    """Run the program's code in the module `main`.

    The public `runpy` functions would put `__main__` and `sys.argv` back too early, so we call the private one that
    `python -m` itself calls.
    """
    run_module = vars(runpy)["_run_module_as_main"]
    if is_module:
        run_module(program)
    elif _is_folder_or_archive(program):
        run_module("__main__", alter_argv=False)
    else:
        path = os.path.abspath(program)
        main.__file__ = path
        main.__loader__ = SourceFileLoader("__main__", path)
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(main))


def _hide_our_frames() -> None:
    """Have the traceback that Python is about to print begin at the script, as it would without us."""
    original_hook = sys.excepthook

    def show_from_script(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        while traceback and traceback.tb_frame.f_code is not _execute.__code__:
            traceback = traceback.tb_next
        while traceback and traceback.tb_frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
            traceback = traceback.tb_next
        sys.excepthook = original_hook
        original_hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = show_from_script


# Keeping our modules and the script's apart


def make_way_for_script(folders: list[str], imported_by_python: Iterable[str]) -> None:
    """Set aside the modules that would hide the script's own. Call this before the script starts.

    `folders` will come first on the script's import path.
    """
    if sys.path[:1] == folders:
        _path_without_script[:] = sys.path[1:]
    else:
        _path_without_script[:] = sys.path
    _imported_by_python.update(imported_by_python)
    clashing_names = {name for name in _script_module_names(folders) if _is_imported_from_elsewhere(name, folders)}
    _set_aside.update(_pop_modules(clashing_names))
    keep_out_of_the_scripts_log()


@contextlib.contextmanager
def importing_our_modules() -> Iterator[None]:
    """Put our modules in the place of the script's for the block. Use it to import once the script is running."""
    folders = _script_folders()
    names = _script_module_names(folders) & sys.stdlib_module_names
    names |= {_top_level_name(name) for name in _set_aside}
    if not names:
        yield
        return
    # The script may have added a folder to its path after the module of that name had been imported.
    names -= {name for name in names if name not in _set_aside and _is_imported_from_elsewhere(name, folders)}
    script_modules = _pop_modules(names)
    sys.modules.update(_set_aside)
    finder = _FinderIgnoringScript(names)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        _set_aside.update(_pop_modules(names))
        sys.modules.update(script_modules)


def is_importing_ours() -> bool:
    """Return whether this thread is in the middle of importing one of our modules, which others may then not import."""
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_name == "<module>" and code.co_filename.startswith(_PACKAGE_FOLDER):
            spec = frame.f_globals.get("__spec__")
            if getattr(spec, "_initializing", False):
                return True
        frame = frame.f_back
    return False


class _FinderIgnoringScript:
    """Finds the named modules as if the script's folder were not there, but only for the thread that has made it."""

    def __init__(self, names: set[str]) -> None:
        self._names = names
        self._thread_id = threading.get_ident()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._names and threading.get_ident() == self._thread_id:
            return PathFinder.find_spec(name, _path_without_script)
        return None


def _script_folders() -> list[str]:
    """Return the folders that have been put at the front of the import path for the script, or by it."""
    if not _path_without_script:
        return []
    return list(itertools.takewhile(lambda folder: folder not in _path_without_script, sys.path))


def _script_module_names(folders: list[str]) -> set[str]:
    """Return the modules and packages in `folders` that plain Python would load, and whose names we may import too."""
    candidates = {name for name in sys.modules if "." not in name} | sys.stdlib_module_names
    candidates -= {*_imported_by_python, *sys.builtin_module_names}
    specs = (PathFinder.find_spec(name, folders) for name in candidates)
    return {spec.name for spec in specs if spec and spec.origin}


def _is_imported_from_elsewhere(name: str, folders: list[str]) -> bool:
    """Return whether the module that has been imported under this name is another than the one in `folders`."""
    imported_file = getattr(sys.modules.get(name), "__file__", None)
    spec = PathFinder.find_spec(name, folders)
    if not (imported_file and spec and spec.origin):
        return False
    return os.path.realpath(imported_file) != os.path.realpath(spec.origin)


def _pop_modules(names: set[str]) -> dict[str, ModuleType]:
    """Take these top-level modules and their submodules out of `sys.modules`, and return them."""
    modules = {}
    for name in list(sys.modules):
        if _top_level_name(name) in names:
            modules[name] = sys.modules.pop(name)
    return modules


def _top_level_name(module_name: str) -> str:
    return module_name.partition(".")[0]


# Acting after an import


def after_import(name: str, action: Callable[[], object]) -> Undo:
    """Run `action` as soon as the module has been imported, or at once if it has been already.

    The finder that this puts on `sys.meta_path` takes itself off again. Return what cancels the action.
    """
    if name in sys.modules:
        _run_action(action)
        return lambda: None
    hook = next((finder for finder in sys.meta_path if isinstance(finder, _ImportHook) and finder.name == name), None)
    if hook is None:
        hook = _ImportHook(name)
        sys.meta_path.insert(0, hook)
    hook.actions.append(action)
    return lambda: hook.cancel(action)


class _ImportHook:
    """A finder that lets the other finders find one module, and has its loader run our actions after loading it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.actions: list[Callable[[], object]] = []
        self._is_finding = False

    def find_spec(self, fullname: str, *_: object) -> ModuleSpec | None:
        if fullname != self.name or self._is_finding:
            return None
        self._is_finding = True  # The search below asks this finder too.
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            self._wrap_loader(spec)
        return spec

    def cancel(self, action: Callable[[], object]) -> None:
        self.actions = [other for other in self.actions if other is not action]
        if not self.actions:
            self._take_off()

    def _take_off(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def _wrap_loader(self, spec: Any) -> None:
        load = spec.loader.exec_module

        def load_and_act(module: ModuleType) -> None:
            load(module)
            # One loader may serve all modules of an archive.
            if module.__name__ == self.name:
                vars(spec.loader).pop("exec_module", None)
                self._take_off()
                while self.actions:
                    _run_action(self.actions.pop(0))

        spec.loader.exec_module = load_and_act


def _run_action(action: Callable[[], object]) -> None:
    with importing_our_modules():
        Guard("Setting up the profiler").run(action)
