"""A PyTorch profiler to leave in every job.

The public names load on first use, so importing this package does not import torch. A new one goes in three places:
the imports for type checkers, `__all__` and `_MODULE_OF_NAME`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from profiler.common.old_paths import register_old_paths

if TYPE_CHECKING:
    from profiler.analysis.loading.collect import analyse
    from profiler.bench.inspecting import profile_model_time
    from profiler.capture.profiler import Profiler
    from profiler.common.errors import ConfigError, ProfilerError
    from profiler.config.loading import load_config
    from profiler.config.schema import ProfilerConfig
    from profiler.recording import record

__version__ = "0.8.0"
__all__ = [
    "ConfigError",
    "Profiler",
    "ProfilerConfig",
    "ProfilerError",
    "analyse",
    "load_config",
    "profile_model_time",
    "record",
]

_MODULE_OF_NAME = {
    "ConfigError": "profiler.common.errors",
    "Profiler": "profiler.capture.profiler",
    "ProfilerConfig": "profiler.config.schema",
    "ProfilerError": "profiler.common.errors",
    "analyse": "profiler.analysis.loading.collect",
    "load_config": "profiler.config.loading",
    "profile_model_time": "profiler.bench.inspecting",
    "record": "profiler.recording",
}

# A checkpoint that an earlier release saved may name modules that have moved since.
register_old_paths()


def __getattr__(name: str) -> Any:
    """Import a public name, or the `bench` package, when it is first asked for."""
    if name == "bench":
        return import_module("profiler.bench")
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module 'profiler' has no attribute {name!r}")
    module = import_module(_MODULE_OF_NAME[name])
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
