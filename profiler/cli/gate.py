"""The exit status of a command that CI relies on. Status 2 is a wrong call, as everywhere."""

import enum
from typing import NoReturn

import typer

from profiler.cli.shared import tell
from profiler.errors import ProfilerError


class Gate(enum.IntEnum):
    PASSES = 0
    FAILS = 1
    CANNOT_TELL = 3


def require_percent(option: str, percent: float | None) -> None:
    if percent is not None and not 0 <= percent < float("inf"):
        raise ProfilerError(f"{option} cannot be {percent}: use a percentage, 0 or more.")


def leave(status: Gate, reason: str) -> NoReturn:
    tell(reason)
    raise typer.Exit(int(status))
