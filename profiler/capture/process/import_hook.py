"""Act as soon as a module has been imported."""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from profiler.capture.process.guard import Guard
from profiler.capture.process.own_imports import own_imports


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
