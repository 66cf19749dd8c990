"""What several commands have in common: options, output, the exit status for CI, and finding a running job.

Every command imports this file, so what only some of them need is imported inside the functions.
"""

import contextlib
import enum
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, NoReturn

import msgspec
import typer

from profiler.common.errors import ProfilerError
from profiler.common.urls import set_credentials_aside

if TYPE_CHECKING:
    from profiler.analysis.summary import CaptureSummary, MonitoredRun, Summary
    from profiler.records.control import JobChannel
    from profiler.records.jobs import ListedJob
    from profiler.storage.outputs import OutputKind

# A control folder keeps every job that has used it. Only this many of the latest are checked for signs of life.
_MAX_JOBS_CHECKED = 16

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
ControlFolder = Annotated[
    Path, typer.Argument(metavar="DIR", help="The job's control folder (dynamic_param.config_path), or its save_path.")
]
JobName = Annotated[str | None, typer.Option("--job", help="The run name, if several jobs share the folder.")]


class StepOn(str, enum.Enum):
    """The values of `--step-on`, which says what call ends a step."""

    auto = "auto"
    optimizer = "optimizer"
    backward = "backward"
    forward = "forward"
    generate = "generate"


class Gate(enum.IntEnum):
    """The exit status of a command that CI relies on. Status 2 is a wrong call, as everywhere."""

    PASSES = 0
    FAILS = 1
    CANNOT_TELL = 3


def exit_with(status: Gate, reason: str) -> NoReturn:
    """Print the reason to standard error, and end the command with that status."""
    print_stderr(reason)
    raise typer.Exit(int(status))


def require_percent(option: str, percent: float | None) -> None:
    """Raise ProfilerError if the option is given, and is negative or not finite."""
    if percent is not None and not 0 <= percent < math.inf:
        raise ProfilerError(f"{option} cannot be {percent}: use a percentage, 0 or more.")


def print_json(value: object, may_indent: bool = True) -> None:
    """Print `value` to standard output as JSON, which is indented only on a terminal."""
    # To msgspec, a negative indent means one line without spaces.
    indent = 1 if may_indent and sys.stdout.isatty() else -1
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent)
    sys.stdout.flush()
    sys.stdout.buffer.write(text + b"\n")


def print_stderr(message: str) -> None:
    """Print progress or a warning to standard error, without any control codes of the terminal."""
    from profiler.report.console import strip_control_codes

    print(strip_control_codes(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    print_stderr(f"warning: {message}")


@contextlib.contextmanager
def progress_bar(activity: str) -> Iterator[Callable[[float], None] | None]:
    """Show a bar, and yield a function that takes the fraction that is done. Without a terminal, yield None."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.progress import Progress

    from profiler.report.console import new_console

    with Progress(console=new_console(sys.stderr), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(activity, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)


def write_output(output: str, kind: "OutputKind", inputs: list[str], write: Callable[[BinaryIO], object]) -> None:
    """Call `write` with the open output file. Then print its name, unless it is a stream that this could spoil."""
    from profiler.storage import file_systems
    from profiler.storage.outputs import is_stream, open_output

    target = file_systems.absolute(output)
    try:
        with open_output(target, kind, map(file_systems.absolute, inputs)) as file:
            write(file)
    except OSError as error:
        raise ProfilerError(f"Cannot write {output} ({error}). Choose another file with --output.") from None
    if not is_stream(target):
        print(output)


def analyse_and_warn(
    path: str, processes: int | None = None, scheduler: str | None = None, prints_warnings: bool = True
) -> "Summary":
    """Analyse everything at `path` behind a progress bar, and print the warnings to standard error."""
    from profiler.analysis.loading.collect import collect_summary

    with progress_bar("Reading traces") as progress:
        summary = collect_summary(path, processes, scheduler, progress)
    if prints_warnings:
        for warning in summary.warnings:
            warn(warning)
        parts: list[CaptureSummary | MonitoredRun] = [*summary.captures, *summary.runs]
        for part in parts:
            for warning in part.warnings:
                warn(f"{part.name}: {warning}")
    return summary


def warn_if_outdated(path: str, summary: "Summary") -> None:
    """Warn if the latest run at `path` has left neither a capture nor a monitor record, so that the answer is old."""
    from profiler.analysis.loading.captures import latest_at

    latest = latest_at(path, summary)
    if summary.job and latest.capture and latest.capture.ranks[0].run in summary.job.runs:
        return  # A job's processes begin at different times, and not all of them make a capture.
    present = [part for part in (latest.capture, latest.run) if part]
    # A latest run that has left either of the two is in the answer.
    if present and len(latest.outdated) == len(present):
        warn(next(iter(latest.outdated.values())))


def running_jobs(folder: Path, name: str | None) -> list["ListedJob"]:
    """Return the jobs of a control folder that are alive. If `name` is given, only the one with that run counts."""
    return [job for job in _jobs_named(folder, name)[-_MAX_JOBS_CHECKED:] if job.is_running()]


def choose_whole_job(folder: Path, name: str | None, must_be_running: bool) -> "ListedJob":
    """Return the one running job of a control folder, or else the latest if it need not be running."""
    jobs = _jobs_named(folder, name)
    if len(jobs) == 1 and not must_be_running:
        return jobs[0]
    running = running_jobs(folder, name)
    if len(running) > 1:
        names = ", ".join(job.name for job in running)
        raise ProfilerError(f"Several jobs are listening in {folder}: {names}. Choose one with --job.")
    if not jobs:
        raise ProfilerError(
            f"No job is listening in {folder}. "
            "Give the folder in dynamic_param.config_path of a job with profile_type: dynamic or the monitor."
        )
    if running:
        return running[0]
    if must_be_running:
        raise ProfilerError(
            f"No job is listening in {folder}. The last one, {jobs[-1].name}, has stopped or gone silent."
        )
    return jobs[-1]


def choose_job(folder: Path, name: str | None, must_be_running: bool) -> "JobChannel":
    """Return the run to send a request to: the one of that name, or else the job's first that is stepping."""
    from profiler.records.jobs import has_live_rank

    job = choose_whole_job(folder, name, must_be_running)
    named = [channel for channel in job.channels if name in (None, channel.run)]
    live = [channel for channel in named if has_live_rank(channel)]
    if must_be_running and not live:
        raise ProfilerError(f"The job in {folder} is running, but no process that you have asked for is listening now.")

    def order(channel: "JobChannel") -> tuple[bool, bool, str]:
        is_stepping = any(seen.status.steps_per_second for seen in channel.read_statuses().values())
        return not is_stepping, job.launch_of(channel).is_helper, channel.run

    if len(live) <= 1:
        return (live or named)[-1]
    chosen = min(live, key=order)
    role = job.launch_of(chosen).role
    print_stderr(f"The job has several processes. This is for {role}, run {chosen.run}. Choose another with --job.")
    return chosen


def _jobs_named(folder: Path, name: str | None) -> list["ListedJob"]:
    from profiler.records.jobs import list_jobs

    return [job for job in list_jobs(folder.expanduser()) if name is None or job.has_run(name)]
