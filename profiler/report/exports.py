"""
A summary as a SQLite database.

A summary as CSV files.

The tables that CSV and SQLite exports share. The first five have MindSpeed-MM's names.
"""

import contextlib
import csv
import io
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from profiler.analysis.rank.memory import OUTSIDE_OPERATORS, allocating_operators
from profiler.analysis.rank.operators import shape_text
from profiler.analysis.rank.rank_trace import RankTrace
from profiler.analysis.rank_summary import PHASES, RankSummary
from profiler.analysis.summary import SCHEMA_VERSION, CaptureSummary, MonitoredRun, Summary
from profiler.common.errors import ProfilerError
from profiler.storage.file_systems import temporary_beside
from profiler.storage.outputs import OutputKind, escape_csv_cell, open_output
from profiler.trace.classify import Kind
from profiler.trace.formats import read_trace
from profiler.trace.table import Ints

Cells = tuple[Any, ...]
_SLICE = 1 << 16
_KEY = "capture rank "
COLUMNS = {
    table: columns.split()
    for table, columns in {
        "op_statistic": _KEY
        + "name count self_host_us total_host_us self_device_us device_us flops flops_per_second source",
        "step_trace_time": _KEY
        + "step complete duration_us "
        + " ".join(f"{phase}_us" for phase in PHASES)
        + " gc_us wait_us",
        "operator_details": _KEY + "name input_shapes start_us self_host_us total_host_us device_us",
        "kernel_details": _KEY + "name device stream start_us duration_us operator",
        "memory_record": _KEY + "device time_us bytes total_allocated total_reserved operator",
        "operator_shapes": _KEY + "name shapes count self_host_us total_host_us device_us flops flops_per_second",
        "collectives": _KEY
        + "name group step start_us duration_us exposed_us wait_us transfer_us bytes bytes_per_second "
        + "bus_bytes_per_second on_path_us",
        "findings": "capture id ranks share message advice gain_us where fix gain_low_us gain_high_us",
        "slow_steps": "rank step duration_us normal_us where",
    }.items()
}


def all_rows(summary: Summary) -> Iterator[tuple[str, Iterable[Cells]]]:
    """Each table's rows, in pieces. Traces are read again, one at a time, for the rows of single events."""
    yield "slow_steps", _fields(summary.slow_steps, COLUMNS["slow_steps"])
    sources: list[CaptureSummary | MonitoredRun] = [*summary.captures, *summary.runs]
    for source in sources:
        yield (
            "findings",
            [
                (
                    source.name,
                    item.id,
                    " ".join(map(str, item.ranks)),
                    item.share,
                    item.message,
                    item.advice,
                    item.gain_us,
                    item.where,
                    item.fix,
                    item.gain_low_us,
                    item.gain_high_us,
                )
                for item in source.findings
            ],
        )
    for capture in summary.captures:
        for rank in capture.ranks:
            for table, rows in _rank_rows(rank):
                yield table, ((capture.name, rank.number, *row) for row in rows)


def _fields(items: Iterable[object], names: list[str]) -> list[Cells]:
    return [tuple(getattr(item, name) for name in names) for item in items]


def _rank_rows(rank: RankSummary) -> Iterator[tuple[str, Iterable[Cells]]]:
    for table, items in {
        "op_statistic": rank.operators,
        "operator_shapes": rank.shapes,
        "collectives": rank.collectives,
    }.items():
        yield table, _fields(items, COLUMNS[table][2:])  # type: ignore[arg-type]
    yield (
        "step_trace_time",
        [
            (step.step, int(step.complete), step.duration_us, *map(step.breakdown.of, PHASES), step.gc_us, step.wait_us)
            for step in rank.steps
        ],
    )

    if not rank.event_count:
        return  # An allocator's snapshot.
    try:
        activity = RankTrace(read_trace(rank.trace))
    except FileNotFoundError:
        return  # Only its summary is left.
    events, host = activity.table, activity.host
    names, shapes = np.array(events.names, object), np.array([shape_text(text) for text in events.texts], object)
    nodes = np.flatnonzero(host.kind != Kind.RUNTIME)
    rows: Ints = host.rows[nodes]
    times = (events.start[rows], activity.self_time[nodes], host.duration[nodes], activity.device_time[nodes])
    yield "operator_details", _zip(names[host.name[nodes]], shapes[events.dims[rows]], *(time / 1e3 for time in times))

    rows, lanes = (
        activity.device_rows,
        np.array([(str(process), str(thread)) for process, thread in events.lanes], object),
    )
    launchers = np.append(names[host.name], "")[activity.launching_operator]
    yield (
        "kernel_details",
        _zip(
            names[events.name[rows]],
            *lanes[events.lane[rows]].T,
            events.start[rows] / 1e3,
            events.duration[rows] / 1e3,
            launchers,
        ),
    )

    memory = events.allocations
    owners = np.append(names, OUTSIDE_OPERATORS)[allocating_operators(activity, np.arange(len(memory.time)))]
    yield (
        "memory_record",
        _zip(
            np.array(memory.devices, object)[memory.device],
            memory.time / 1e3,
            memory.size,
            memory.allocated,
            memory.reserved,
            owners,
        ),
    )


def _zip(*columns: Any) -> Iterator[Cells]:
    for start in range(0, len(columns[0]), _SLICE):
        yield from zip(*(column[start : start + _SLICE].tolist() for column in columns), strict=True)


def write_csv_files(summary: Summary, folder: Path) -> list[Path]:
    paths = {table: folder / f"{table}.csv" for table in COLUMNS}
    with contextlib.ExitStack() as stack:
        writers = {}
        for table, path in paths.items():
            # Releases have added columns, but the first three have stayed.
            kind = OutputKind("a table of ours", ",".join(COLUMNS[table][:3]).encode() + b",")
            file = stack.enter_context(open_output(str(path), kind))
            writers[table] = csv.writer(stack.enter_context(io.TextIOWrapper(file, "utf-8", "replace", newline="")))
            writers[table].writerow(COLUMNS[table])
        for table, rows in all_rows(summary):
            writers[table].writerows(map(escape_csv_cell, row) for row in rows)
    return list(paths.values())


FILE_NAME = "analysis.db"
_KIND = OutputKind("a database of ours", rb'SQLite format 3.*CREATE TABLE op_statistic \("capture", "rank"')


def write_database(summary: Summary, folder: Path) -> list[Path]:
    path = folder / FILE_NAME
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with open_output(str(path), _KIND) as output, temporary_beside(path) as temporary:
            with contextlib.closing(sqlite3.connect(temporary)) as database, database:
                database.execute("PRAGMA journal_mode = OFF")
                database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
                for table, columns in COLUMNS.items():
                    quoted = ", ".join(f'"{column}"' for column in columns)
                    database.execute(f"CREATE TABLE {table} ({quoted})")
                for table, rows in all_rows(summary):
                    database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(COLUMNS[table]))})", rows)
            with temporary.open("rb") as built:
                shutil.copyfileobj(built, output)
    except sqlite3.Error as error:
        raise ProfilerError(f"Cannot write {path} ({error}). Choose another folder with --output.") from None
    return [path]
