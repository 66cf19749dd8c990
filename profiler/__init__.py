"""A PyTorch profiler to leave in every job. Names load on first use, so importing this does not import torch."""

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

__version__ = "0.7.0"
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

_MODULES = {
    "ConfigError": "common.errors",
    "Profiler": "capture.profiler",
    "ProfilerConfig": "config.schema",
    "ProfilerError": "common.errors",
    "analyse": "analysis.loading.collect",
    "load_config": "config.loading",
    "profile_model_time": "bench.inspecting",
    "record": "recording",
}

register_old_paths()


def __getattr__(name: str) -> Any:
    if name == "bench":
        return import_module("profiler.bench")
    if name not in _MODULES:
        raise AttributeError(f"module 'profiler' has no attribute {name!r}")
    return getattr(import_module(f"profiler.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
