"""
Find the job that a control folder belongs to.

The exit status of a command that CI relies on. Status 2 is a wrong call, as everywhere.

Arguments and output that several commands have in common.
"""

import contextlib
import enum
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, NoReturn

import msgspec
import typer

from profiler.analysis.summary import CaptureSummary, MonitoredRun, Summary
from profiler.common.errors import ProfilerError
from profiler.common.urls import set_credentials_aside
from profiler.records.control import JobChannel, find_jobs
from profiler.storage import file_systems
from profiler.storage.outputs import OutputKind, is_stream, open_output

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
    from profiler.analysis.loading.captures import latest_at

    latest = latest_at(path, summary)
    # A latest run that has left either of the two is in the answer.
    if len(latest.outdated) == sum(map(bool, (latest.capture, latest.run))):
        for text in list(latest.outdated.values())[:1]:
            tell(f"warning: {text}")


def write_output(output: str, kind: OutputKind, inputs: list[str], write: Callable[[BinaryIO], object]) -> None:
    """Prints the file's name, unless it is a stream that this could spoil."""
    target = file_systems.absolute(output)
    try:
        with open_output(target, kind, map(file_systems.absolute, inputs)) as file:
            write(file)
    except OSError as error:
        raise ProfilerError(f"Cannot write {output} ({error}). Choose another file with --output.") from None
    if not is_stream(target):
        print(output)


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


ControlFolder = Annotated[
    Path, typer.Argument(metavar="DIR", help="The job's control folder (dynamic_param.config_path), or its save_path.")
]
JobName = Annotated[str | None, typer.Option("--job", help="The run name, if several jobs share the folder.")]
_JOBS_CHECKED = 16


def running_jobs(folder: Path, name: str | None) -> list[JobChannel]:
    jobs = [job for job in find_jobs(folder.expanduser()) if name in (None, job.run)]
    return [job for job in jobs[-_JOBS_CHECKED:] if any(seen.alive for seen in job.read_statuses().values())]


def choose_job(folder: Path, name: str | None, must_be_running: bool) -> JobChannel:
    jobs = [job for job in find_jobs(folder.expanduser()) if name in (None, job.run)]
    if len(jobs) == 1 and not must_be_running:
        return jobs[0]
    running = running_jobs(folder, name)
    if len(running) > 1:
        raise ProfilerError(
            f"Several jobs are listening in {folder}: {', '.join(job.run for job in running)}. Choose one with --job."
        )
    if not jobs or (must_be_running and not running):
        cause = (
            f"The last one, {jobs[-1].run}, has stopped or gone silent."
            if jobs
            else "Give the folder in dynamic_param.config_path of a job with profile_type: dynamic or the monitor."
        )
        raise ProfilerError(f"No job is listening in {folder}. {cause}")
    return (running or jobs)[-1]
