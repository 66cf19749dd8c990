"""The exceptions that users see, and the checks that raise them in many places.

Users' checkpoints can hold these classes as pickles, so the classes keep their names and their module.
"""

import sys
from importlib import import_module
from types import ModuleType


class ProfilerError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""

    is_for_the_job = False
    """If set, our guards let the error reach the job's code, because the job has asked for it, as with `strict`."""


class ConfigError(ProfilerError, ValueError):
    """A config that cannot be used as written."""


class PlatformError(ProfilerError, ImportError):
    """This part of the package does not work on this operating system."""


class CannotTellError(ProfilerError):
    """The call is right, but its input cannot answer it. A gate then exits with status 3."""


def describe(error: BaseException) -> str:
    """Return the error as one line for a log or a manifest. Unless it is ours, the line begins with its type."""
    text = " ".join(str(error).split())
    if isinstance(error, ProfilerError):
        return text
    return f"{type(error).__name__}: {text}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise ProfilerError that says to install the package's `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ProfilerError(
            f"This needs {module}, which could not be imported ({error}). Install step-profiler[{extra}]: "
            f'in a clone of the project, run pip install ".[{extra}]"'
        ) from error


def require_linux() -> None:
    """Raise PlatformError on any other system. Call this before importing what only Linux has."""
    if sys.platform != "linux":
        raise PlatformError(
            f"Recording a job needs Linux, and this is {sys.platform}. Record it there. `profiler analyse`, `report`, "
            "`diff`, `merge` and `view` read its traces on any system."
        )
