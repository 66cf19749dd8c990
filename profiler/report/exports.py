"""A summary as tables, in CSV files or in a SQLite database. Both formats have the same tables and columns."""

import contextlib
import csv
import io
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profiler.analysis.rank.memory import OUTSIDE_OPERATORS, allocating_operators
from profiler.analysis.rank.operators import shape_text
from profiler.analysis.rank.rank_trace import RankTrace
from profiler.analysis.rank_summary import PHASES, RankSummary, Step
from profiler.analysis.summary import SCHEMA_VERSION, CaptureSummary, Finding, MonitoredRun, Summary
from profiler.common.errors import ProfilerError
from profiler.storage.file_systems import temporary_beside
from profiler.storage.outputs import OutputKind, escape_csv_cell, open_output
from profiler.trace.classify import Kind
from profiler.trace.formats import read_trace

_RANK_KEY = ("capture", "rank")
"""The first columns of each table that has rows for single ranks of a capture."""
_PHASE_COLUMNS = " ".join(f"{phase}_us" for phase in PHASES)
_RANK_COLUMNS = {
    # These five tables have the names that MindSpeed-MM gives them.
    "op_statistic": "name count self_host_us total_host_us self_device_us device_us flops flops_per_second source",
    "step_trace_time": f"step complete duration_us {_PHASE_COLUMNS} gc_us wait_us",
    "operator_details": "name input_shapes start_us self_host_us total_host_us device_us",
    "kernel_details": "name device stream start_us duration_us operator",
    "memory_record": "device time_us bytes total_allocated total_reserved operator",
    # The rest are our own.
    "operator_shapes": "name shapes count self_host_us total_host_us device_us flops flops_per_second",
    "collectives": (
        "name group step start_us duration_us exposed_us wait_us transfer_us bytes bytes_per_second "
        "bus_bytes_per_second on_path_us"
    ),
}
_OTHER_COLUMNS = {
    "findings": "capture id ranks share message advice gain_us where fix gain_low_us gain_high_us",
    "slow_steps": "rank step duration_us normal_us where",
}
COLUMNS = {
    **{table: [*_RANK_KEY, *columns.split()] for table, columns in _RANK_COLUMNS.items()},
    **{table: columns.split() for table, columns in _OTHER_COLUMNS.items()},
}
"""The names of each table's columns."""

_STABLE_COLUMNS = 3
"""Releases have added columns, but this many at the start have stayed. They tell a CSV file of ours from others."""
_DATABASE_NAME = "analysis.db"
_DATABASE_KIND = OutputKind("a database of ours", rb'SQLite format 3.*CREATE TABLE op_statistic \("capture", "rank"')
_ROWS_PER_BATCH = 1 << 16
"""Only this many rows of a trace are Python objects at any one time."""

Row = tuple[object, ...]
TableRows = tuple[str, Iterable[Row]]
"""The name of a table, and some of its rows."""


def write_csv_files(summary: Summary, folder: Path) -> list[Path]:
    """Write one file for each table, and return their paths."""
    paths = {table: folder / f"{table}.csv" for table in COLUMNS}
    with contextlib.ExitStack() as stack:
        writers = {}
        for table, path in paths.items():
            beginning = ",".join(COLUMNS[table][:_STABLE_COLUMNS]) + ","
            file = stack.enter_context(open_output(str(path), OutputKind("a table of ours", beginning.encode())))
            text_file = stack.enter_context(io.TextIOWrapper(file, "utf-8", "replace", newline=""))
            writers[table] = csv.writer(text_file)
            writers[table].writerow(COLUMNS[table])
        for table, rows in _all_rows(summary):
            writers[table].writerows(map(escape_csv_cell, row) for row in rows)
    return list(paths.values())


def write_database(summary: Summary, folder: Path) -> list[Path]:
    """Write all tables into one SQLite file, and return a list of its path."""
    path = folder / _DATABASE_NAME
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with open_output(str(path), _DATABASE_KIND) as output, temporary_beside(path) as temporary:
            with contextlib.closing(sqlite3.connect(temporary)) as database, database:
                _fill_database(database, summary)
            with temporary.open("rb") as finished:
                shutil.copyfileobj(finished, output)
    except sqlite3.Error as error:
        raise ProfilerError(f"Cannot write {path} ({error}). Choose another folder with --output.") from None
    return [path]


def _fill_database(database: sqlite3.Connection, summary: Summary) -> None:
    database.execute("PRAGMA journal_mode = OFF")
    database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
    for table, columns in COLUMNS.items():
        quoted_columns = ", ".join(f'"{column}"' for column in columns)
        database.execute(f"CREATE TABLE {table} ({quoted_columns})")
    for table, rows in _all_rows(summary):
        placeholders = ", ".join("?" for _ in COLUMNS[table])
        database.executemany(f"INSERT INTO {table} VALUES ({placeholders})", rows)


def _all_rows(summary: Summary) -> Iterator[TableRows]:
    """Yield each table's rows, in pieces. Each piece must be used up before the next is asked for."""
    yield "slow_steps", _attribute_rows(summary.slow_steps, COLUMNS["slow_steps"])
    sources: list[CaptureSummary | MonitoredRun] = [*summary.captures, *summary.runs]
    for source in sources:
        yield "findings", [_finding_row(source.name, finding) for finding in source.findings]
    for capture in summary.captures:
        for rank in capture.ranks:
            for table, rows in _rank_rows(rank):
                yield table, ((capture.name, rank.number, *row) for row in rows)


def _rank_rows(rank: RankSummary) -> Iterator[TableRows]:
    """Yield one rank's rows, without their key. Its trace is read again for the rows of single events."""
    items_of_table: dict[str, Sequence[object]] = {
        "op_statistic": rank.operators,
        "operator_shapes": rank.shapes,
        "collectives": rank.collectives,
    }
    for table, items in items_of_table.items():
        yield table, _attribute_rows(items, _RANK_COLUMNS[table].split())
    yield "step_trace_time", map(_step_row, rank.steps)

    if not rank.event_count:
        return  # A snapshot of the allocator has no events.
    try:
        trace = RankTrace(read_trace(rank.trace))
    except FileNotFoundError:
        return  # The trace has been deleted, and only its summary is left.
    names = np.array(trace.table.names, object)
    yield "operator_details", _operator_rows(trace, names)
    yield "kernel_details", _kernel_rows(trace, names)
    yield "memory_record", _allocation_rows(trace, names)


def _attribute_rows(items: Iterable[object], columns: list[str]) -> list[Row]:
    """Return the rows of a table whose columns are named after the attributes of its items."""
    return [tuple(getattr(item, column) for column in columns) for item in items]


def _finding_row(source_name: str, finding: Finding) -> Row:
    return (
        source_name,
        finding.id,
        " ".join(map(str, finding.ranks)),
        finding.share,
        finding.message,
        finding.advice,
        finding.gain_us,
        finding.where,
        finding.fix,
        finding.gain_low_us,
        finding.gain_high_us,
    )


def _step_row(step: Step) -> Row:
    phases_us = map(step.breakdown.of, PHASES)
    return (step.step, int(step.complete), step.duration_us, *phases_us, step.gc_us, step.wait_us)


def _operator_rows(trace: RankTrace, names: NDArray[np.object_]) -> Iterator[Row]:
    events = trace.table
    host = trace.host
    shapes = np.array([shape_text(text) for text in events.texts], object)
    nodes = np.flatnonzero(host.kind != Kind.RUNTIME)
    rows = host.rows[nodes]
    return _rows_of_columns(
        names[host.name[nodes]],
        shapes[events.dims[rows]],
        events.start[rows] / 1e3,
        trace.self_time[nodes] / 1e3,
        host.duration[nodes] / 1e3,
        trace.device_time[nodes] / 1e3,
    )


def _kernel_rows(trace: RankTrace, names: NDArray[np.object_]) -> Iterator[Row]:
    events = trace.table
    rows = trace.device_rows
    devices = np.array([str(device) for device, _ in events.lanes], object)
    streams = np.array([str(stream) for _, stream in events.lanes], object)
    # A kernel without a known operator has the index -1, which picks the name that is appended here.
    operator_names = np.append(names[trace.host.name], "")
    return _rows_of_columns(
        names[events.name[rows]],
        devices[events.lane[rows]],
        streams[events.lane[rows]],
        events.start[rows] / 1e3,
        events.duration[rows] / 1e3,
        operator_names[trace.launching_operator],
    )


def _allocation_rows(trace: RankTrace, names: NDArray[np.object_]) -> Iterator[Row]:
    allocations = trace.table.allocations
    operators = allocating_operators(trace, np.arange(len(allocations.time)))
    return _rows_of_columns(
        np.array(allocations.devices, object)[allocations.device],
        allocations.time / 1e3,
        allocations.size,
        allocations.allocated,
        allocations.reserved,
        np.append(names, OUTSIDE_OPERATORS)[operators],
    )


def _rows_of_columns(*columns: NDArray[Any]) -> Iterator[Row]:
    for start in range(0, len(columns[0]), _ROWS_PER_BATCH):
        batch = [column[start : start + _ROWS_PER_BATCH].tolist() for column in columns]
        yield from zip(*batch, strict=True)
