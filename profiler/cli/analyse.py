"""`profiler analyse`."""

import enum
import re
from pathlib import Path
from typing import Annotated

import typer

from profiler.analysis.summary import Summary
from profiler.cli.shared import Json, analyse_and_warn, print_json, tell, warn_if_outdated
from profiler.common.errors import ProfilerError
from profiler.common.urls import is_url, set_credentials_aside


class ExportType(str, enum.Enum):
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
    limit = None if memory_limit is None else _bytes_in(memory_limit)
    summary = analyse_and_warn(path, max_process_number, scheduler, warns=not is_brief)
    if limit:
        _set_memory_limit(summary, limit)
    warn_if_outdated(set_credentials_aside(path), summary)
    if is_brief:
        _print_brief(set_credentials_aside(path), summary, as_json)
    elif as_json:
        print_json(summary)
    else:
        from profiler.report import console, terminal

        terminal.render(summary, console.new_console())
    for kind in dict.fromkeys(export_type or ()):
        _export(summary, kind, output or _default_output(path))


def _bytes_in(text: str) -> int:
    found = re.fullmatch(r"(\d{1,18}\.?\d*(?:e\d\d?)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    count = found and float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    if not count or not 1e3 <= count < 1 << 60:
        raise ProfilerError(
            f"--memory-limit cannot be {text!r}. Give a size such as 80GB or 512MiB, or a number of bytes."
        )
    return int(count)


def _set_memory_limit(summary: Summary, limit: int) -> None:
    from profiler.analysis.combine import set_memory_limit

    for capture in summary.captures:
        set_memory_limit(capture, limit)
    budgets = [rank.memory_budget for capture in summary.captures for rank in capture.ranks]
    if not any(budget and budget.fullest_moments for budget in budgets):
        tell("warning: What fits in that limit cannot be told. Capture with with_memory: true, and attach() the model.")


def _print_brief(path: str, summary: Summary, as_json: bool) -> None:
    from profiler.analysis.loading.captures import latest_at
    from profiler.report import brief, console

    latest = latest_at(path, summary)
    captures, runs = summary.captures[-1:], summary.runs[-1:]
    answer = Summary(
        warnings=[*summary.warnings, *latest.notes.values()],
        wall_clock=latest.run.wall_clock if latest.run else summary.wall_clock,
        captures=[latest.capture] if latest.capture else captures,
        runs=[latest.run] if latest.run else runs,
    )
    if as_json:
        print_json(brief.as_json(answer), may_indent=False)
    else:
        brief.render(answer, console.new_console())


def _choose_path(path: str | None, profiler_path: str | None, config: str | None) -> str:
    if path and profiler_path and path != profiler_path:
        raise ProfilerError("Both PATH and --profiler-path are given. Keep one of the two.")
    if given := path or profiler_path:
        return given
    if not config:
        raise ProfilerError("Nothing to analyse. Give a trace file, a capture folder or a save_path.")
    from profiler.config.loading import load_config

    return load_config(config).static_param.save_path


def _default_output(path: str) -> Path:
    place = Path() if is_url(path) else Path(path).expanduser()
    return (place.parent if place.is_file() else place) / "analysis"


def _export(summary: Summary, kind: ExportType, folder: Path) -> None:
    from profiler.report import exports

    try:
        write = exports.write_csv_files if kind is ExportType.text else exports.write_database
        written = write(summary, folder)
    except OSError as error:
        raise ProfilerError(f"Cannot export to {folder} ({error}). Choose another folder with --output.") from None
    tell(f"Wrote {', '.join(file.name for file in written)} in {folder}")
