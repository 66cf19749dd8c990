"""Act as soon as a module has been imported. Only `profiler run` does this, for torch."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> None:
    """The finder that this puts on `sys.meta_path` takes itself off again."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._is_finding = False

    def find_spec(self, fullname: str, *_: Any) -> Any:
        if fullname != self._name or self._is_finding:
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
                del spec.loader.exec_module
                sys.meta_path.remove(self)
                self._action()

            spec.loader.exec_module = load_and_act
        return spec
