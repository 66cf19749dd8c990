"""Latency, memory and comparisons. Names load on first use, since comparing whole jobs needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from profiler.bench.comparing import compare
    from profiler.bench.measuring import measure
    from profiler.common.statistics import latency_stats

__all__ = ["compare", "latency_stats", "measure"]

_MODULES = {
    "compare": "profiler.bench.comparing",
    "latency_stats": "profiler.common.statistics",
    "measure": "profiler.bench.measuring",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'profiler.bench' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
