"""`profiler analyse`: print the findings for traces and monitor records, and export their tables."""

import enum
import re
from pathlib import Path
from typing import Annotated

import typer

from profiler.analysis.summary import Summary
from profiler.cli.shared import Json, analyse_and_warn, print_json, print_stderr, warn, warn_if_outdated
from profiler.common.errors import ProfilerError
from profiler.common.urls import is_url, set_credentials_aside

_SIZE = re.compile(r"(?P<number>\d{1,18}\.?\d*(?:e\d\d?)?) *(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?")
_POWER_OF_PREFIX = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}
# A --memory-limit outside these is refused as a mistake, such as 80 without its unit.
_MIN_MEMORY_LIMIT_BYTES = 1000
_MAX_MEMORY_LIMIT_BYTES = 1 << 60


class ExportType(str, enum.Enum):
    """The values of `--export-type`."""

    text = "text"
    db = "db"


def command(
    path: Annotated[
        str | None, typer.Argument(help="A trace file, a capture folder or a save_path; local, or an fsspec URL.")
    ] = None,
    as_json: Json = False,
    is_brief: Annotated[
        bool, typer.Option("--brief", help="Only the answer for the latest capture and run, in under 4 kB.")
    ] = False,
    memory_limit: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Say what batch fits in this much: bytes, or as 80GB. By default, what the job had."
        ),
    ] = None,
    export_type: Annotated[
        list[ExportType] | None, typer.Option(help="Also write CSV files (text) or SQLite (db). Repeatable.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder for exports. By default, `analysis` in PATH.")
    ] = None,
    max_process_number: Annotated[
        int | None, typer.Option(min=1, help="Read this many traces at once. By default, one for each core, up to 8.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Read the traces on this Dask cluster.")
    ] = None,
    profiler_path: Annotated[str | None, typer.Option(help="Another way to give PATH.")] = None,
    mm_tool: Annotated[
        str | None, typer.Option(metavar="CONFIG", help="Take PATH from this config's save_path.")
    ] = None,
) -> None:
    """Say why the step is slow, and which rank is to blame."""
    path = _choose_path(path, profiler_path, mm_tool)
    limit_bytes = None if memory_limit is None else _parse_memory_limit(memory_limit)
    summary = analyse_and_warn(path, max_process_number, scheduler, prints_warnings=not is_brief)
    if limit_bytes:
        _set_memory_limit(summary, limit_bytes)
    shown_path = set_credentials_aside(path)
    warn_if_outdated(shown_path, summary)
    if is_brief:
        _print_brief(shown_path, summary, as_json)
    elif as_json:
        print_json(summary)
    else:
        from profiler.report import console, terminal

        terminal.render(summary, console.new_console())
    # A type that is given twice is written once.
    for kind in dict.fromkeys(export_type or ()):
        _export(summary, kind, output or _default_export_folder(path))


def _choose_path(path: str | None, profiler_path: str | None, config: str | None) -> str:
    """Return the path to analyse, from whichever of the three ways to give it was used."""
    if path and profiler_path and path != profiler_path:
        raise ProfilerError("Both PATH and --profiler-path are given. Keep one of the two.")
    if path:
        return path
    if profiler_path:
        return profiler_path
    if not config:
        raise ProfilerError("Nothing to analyse. Give a trace file, a capture folder or a save_path.")
    from profiler.config.loading import load_config

    return load_config(config).static_param.save_path


def _parse_memory_limit(text: str) -> int:
    """Return the bytes in a size such as `80GB`, `512MiB` or `8e10`."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match:
        base = 1024 if match["binary"] else 1000
        limit_bytes = float(match["number"]) * base ** _POWER_OF_PREFIX[match["prefix"]]
        if _MIN_MEMORY_LIMIT_BYTES <= limit_bytes < _MAX_MEMORY_LIMIT_BYTES:
            return int(limit_bytes)
    raise ProfilerError(f"--memory-limit cannot be {text!r}. Give a size such as 80GB or 512MiB, or a number of bytes.")


def _set_memory_limit(summary: Summary, limit_bytes: int) -> None:
    from profiler.analysis.combine import set_memory_limit

    for capture in summary.captures:
        set_memory_limit(capture, limit_bytes)
    budgets = [rank.memory_budget for capture in summary.captures for rank in capture.ranks]
    if not any(budget and budget.fullest_moments for budget in budgets):
        warn("What fits in that limit cannot be told. Capture with with_memory: true, and attach() the model.")


def _print_brief(path: str, summary: Summary, as_json: bool) -> None:
    """Print the answer for only the latest capture and the latest monitored run."""
    from profiler.analysis.loading.captures import latest_at
    from profiler.report import brief, console, job_brief

    if summary.job:
        if as_json:
            print_json(job_brief.as_json(summary), may_indent=False)
        else:
            job_brief.render(summary, console.new_console())
        return
    latest = latest_at(path, summary)
    answer = Summary(
        warnings=[*summary.warnings, *latest.notes.values()],
        wall_clock=latest.run.wall_clock if latest.run else summary.wall_clock,
        captures=[latest.capture] if latest.capture else summary.captures[-1:],
        runs=[latest.run] if latest.run else summary.runs[-1:],
    )
    if as_json:
        print_json(brief.as_json(answer), may_indent=False)
    else:
        brief.render(answer, console.new_console())


def _default_export_folder(path: str) -> Path:
    """Return `analysis` in that folder, or beside that file. For a URL it is in the working folder."""
    parent = Path() if is_url(path) else Path(path).expanduser()
    if parent.is_file():
        parent = parent.parent
    return parent / "analysis"


def _export(summary: Summary, kind: ExportType, folder: Path) -> None:
    from profiler.report import exports

    try:
        if kind is ExportType.text:
            files = exports.write_csv_files(summary, folder)
        else:
            files = exports.write_database(summary, folder)
    except OSError as error:
        raise ProfilerError(f"Cannot export to {folder} ({error}). Choose another folder with --output.") from None
    print_stderr(f"Wrote {', '.join(file.name for file in files)} in {folder}")
