"""Checkpoints name our classes by module path. This keeps the paths of earlier releases importable."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# The old module, and where each of its classes is now.
_MOVED: dict[str, dict[str, str]] = {
    "profiler.capture.engines": {},
    "profiler.capture.engines.interception": {"EagerHook": __name__},
    "profiler.capture.torch_compat": {},
    "profiler.capture.torch_compat.eager_hook": {"EagerHook": __name__},
    "profiler.capture.publishing.ledger": {"Capture": "profiler.capture.ledger"},
}


class EagerHook:
    """A model that an earlier release has saved can have this among its hooks. It does nothing."""

    def __call__(self, *_: object) -> None:
        pass


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(name)
        return getattr(import_module(_MOVED[self.__name__][name]), name)


def register_old_paths() -> None:
    for name in _MOVED:
        sys.modules[name] = _OldModule(name)
