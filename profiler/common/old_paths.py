"""Keep the module paths of earlier releases importable, since a checkpoint names each of our classes by its module.

When a class that users can pickle moves, add its old module here. That is any class that a public function returns.
"""

import sys
from importlib import import_module
from types import ModuleType

_MOVED: dict[str, str | None] = {
    "profiler.analysis.computation_summary": "profiler.analysis.rank_summary",
    "profiler.analysis.memory_summary": "profiler.analysis.rank_summary",
    "profiler.bench.model_time": "profiler.bench.inspecting",
    "profiler.bench.stats": "profiler.common.statistics",
    "profiler.capture.engines": None,
    "profiler.capture.engines.interception": __name__,
    "profiler.capture.publishing.ledger": "profiler.capture.ledger",
    "profiler.capture.torch_compat": None,
    "profiler.capture.torch_compat.eager_hook": __name__,
    "profiler.errors": "profiler.common.errors",
    "profiler.latency": "profiler.common.statistics",
    "profiler.store": None,
    "profiler.store.attempt": "profiler.records.attempt",
    "profiler.store.compile_history": "profiler.records.compile_history",
    "profiler.store.gpu_health": "profiler.records.monitor_record",
    "profiler.store.held_memory": "profiler.records.memory",
    "profiler.store.manifest": "profiler.records.capture_notes",
    "profiler.store.memory_history": "profiler.records.memory",
    "profiler.store.monitor_record": "profiler.records.monitor_record",
}
"""For each old module, the one that has its classes today. An old package has none."""


class EagerHook:
    """A model that an earlier release has saved can have this among its hooks. It does nothing."""

    def __call__(self, *_: object) -> None:
        pass


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        new_module = _MOVED[self.__name__]
        # Tools that look through all modules ask for names such as `__file__`, which must import nothing.
        is_class_name = name[:1].isupper()
        if new_module and is_class_name:
            return getattr(import_module(new_module), name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def register_old_paths() -> None:
    for name in _MOVED:
        sys.modules[name] = _OldModule(name)
