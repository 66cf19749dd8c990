"""The two exceptions that users see."""

from importlib import import_module
from types import ModuleType


class ProfilerError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


class ConfigError(ProfilerError, ValueError):
    """A config that cannot be used as written."""


def describe(error: BaseException) -> str:
    """One line for a log or a manifest."""
    text = " ".join(str(error).split())
    return text if isinstance(error, ProfilerError) else f"{type(error).__name__}: {text}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ProfilerError(
            f"This needs {module}, which could not be imported ({error}). Install step-profiler[{extra}]: "
            f'in a clone of the project, run pip install ".[{extra}]"'
        ) from error
