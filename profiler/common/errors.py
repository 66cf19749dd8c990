"""The exceptions that users see."""

import sys
from importlib import import_module
from types import ModuleType


class ProfilerError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""

    is_for_the_job = False
    """No guard keeps it from the job's code, since the job has asked for it, as with `strict: true`."""


class ConfigError(ProfilerError, ValueError):
    """A config that cannot be used as written."""


class PlatformError(ProfilerError, ImportError):
    """This part of the package does not work on this operating system."""


class CannotTellError(ProfilerError):
    """The call is right, but its input cannot answer it. A gate then exits with status 3."""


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


def require_linux() -> None:
    if sys.platform != "linux":
        raise PlatformError(
            f"Recording a job needs Linux, and this is {sys.platform}. Record it there. `profiler analyse`, `report`, "
            "`diff`, `merge` and `view` read its traces on any system."
        )
