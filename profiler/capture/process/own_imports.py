"""Keep our imports and a script's own modules apart, where they have the same names.

Under `profiler run` we share `sys.modules` with a script that may have its own resource.py or profiler.py. What we have
imported under such a name is set aside, so that the script gets its own. It comes back while we import more.
"""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from profiler.logs import keep_out_of_the_scripts_log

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
