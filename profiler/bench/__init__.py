"""Measure the latency and memory of functions and models, and compare functions or whole jobs.

The public names are imported on first use, since comparing whole jobs (`profiler.bench.jobs`) must not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from profiler.bench.comparing import compare
    from profiler.bench.measuring import measure
    from profiler.common.statistics import latency_stats

__all__ = ["compare", "latency_stats", "measure"]

_MODULE_OF_NAME = {
    "compare": "profiler.bench.comparing",
    "latency_stats": "profiler.common.statistics",
    "measure": "profiler.bench.measuring",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module 'profiler.bench' has no attribute {name!r}")
    module = import_module(_MODULE_OF_NAME[name])
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
