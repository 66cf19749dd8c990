"""Arguments and output that several commands have in common."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated

import msgspec
import typer

from profiler.analysis.summary import CaptureSummary, Summary
from profiler.errors import ProfilerError

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TracePath = Annotated[
    str, typer.Argument(metavar="PATH", help="A trace file, a capture folder or a save_path; local, or an fsspec URL.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as static_param.level=level2. Repeatable."),
]
_QUIET_SECONDS = 1.0


def print_json(value: object) -> None:
    text = msgspec.json.format(msgspec.json.encode(value), indent=1 if sys.stdout.isatty() else -1)
    sys.stdout.flush()
    sys.stdout.buffer.write(text + b"\n")


def tell(message: str) -> None:
    """Progress and warnings go to standard error."""
    from profiler.report.console import harmless

    print(harmless(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_line(activity: str) -> Iterator[Callable[[float], None]]:
    """Silent for short work. On a terminal one line is rewritten; in a log there is one every few seconds."""
    is_terminal = sys.stderr.isatty()
    next_at, was_shown = time.monotonic() + _QUIET_SECONDS, False

    def show(fraction: float) -> None:
        nonlocal next_at, was_shown
        if time.monotonic() >= next_at:
            next_at, was_shown = time.monotonic() + (0.1 if is_terminal else 5), True
            print(f"{activity}: {fraction:.0%}", end="\r" if is_terminal else "\n", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if was_shown and is_terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)


def load_summary(path: str, processes: int | None = None, scheduler: str | None = None) -> Summary:
    from profiler.analysis.collect import collect_summary

    with progress_line("Reading traces") as progress:
        summary = collect_summary(path, processes, scheduler, progress)
    for text in summary.warnings:
        tell(f"warning: {text}")
    for capture in summary.captures:
        for text in capture.warnings:
            tell(f"warning: {capture.name}: {text}")
    return summary


def load_latest_capture(path: str) -> CaptureSummary:
    captures = [capture for capture in load_summary(path).captures if capture.ranks]
    if not captures:
        raise ProfilerError(f"{path} holds no trace. Give a trace file or a capture folder.")
    captures.sort(key=lambda capture: capture.ranks[0].origin_ns)
    if len(captures) > 1:
        tell(f"{path} holds {len(captures)} captures. Using the latest, {captures[-1].name}.")
    return captures[-1]
