"""Arguments and output that several commands have in common."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, BinaryIO

import msgspec
import typer

from profiler.analysis.summary import CaptureSummary, MonitoredRun, Summary
from profiler.errors import ProfilerError
from profiler.store import places
from profiler.store.outputs import OutputKind, is_stream, open_output
from profiler.urls import set_credentials_aside

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TracePath = Annotated[
    str,
    typer.Argument(
        metavar="PATH",
        callback=set_credentials_aside,
        help="A trace file, a capture folder or a save_path; local, or an fsspec URL.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as static_param.level=level2. Repeatable."),
]


def print_json(value: object, may_indent: bool = True) -> None:
    text = msgspec.json.format(msgspec.json.encode(value), indent=1 if may_indent and sys.stdout.isatty() else -1)
    sys.stdout.flush()
    sys.stdout.buffer.write(text + b"\n")


def tell(message: str) -> None:
    """Progress and warnings go to standard error."""
    from profiler.report.console import strip_control_codes

    print(strip_control_codes(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(activity: str) -> Iterator[Callable[[float], None] | None]:
    """On a terminal, yields what takes the fraction that is done."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.progress import Progress

    from profiler.report.console import new_console

    with Progress(console=new_console(sys.stderr), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(activity, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)


def analyse_and_warn(
    path: str, processes: int | None = None, scheduler: str | None = None, warns: bool = True
) -> Summary:
    from profiler.analysis.loading.collect import collect_summary

    with progress_bar("Reading traces") as progress:
        summary = collect_summary(path, processes, scheduler, progress)
    parts: list[CaptureSummary | MonitoredRun] = [*summary.captures, *summary.runs]
    for text in [*summary.warnings, *(f"{one.name}: {text}" for one in parts for text in one.warnings)] * warns:
        tell(f"warning: {text}")
    return summary


def warn_if_outdated(path: str, summary: Summary) -> None:
    from profiler.analysis.loading.latest import latest_at

    latest = latest_at(path, summary)
    # A latest run that has left either of the two is in the answer.
    if len(latest.outdated) == sum(map(bool, (latest.capture, latest.run))):
        for text in list(latest.outdated.values())[:1]:
            tell(f"warning: {text}")


def write_output(output: str, kind: OutputKind, inputs: list[str], write: Callable[[BinaryIO], object]) -> None:
    """Prints the file's name, unless it is a stream that this could spoil."""
    target = places.absolute(output)
    try:
        with open_output(target, kind, map(places.absolute, inputs)) as file:
            write(file)
    except OSError as error:
        raise ProfilerError(f"Cannot write {output} ({error}). Choose another file with --output.") from None
    if not is_stream(target):
        print(output)
