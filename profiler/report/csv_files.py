"""A summary as CSV files."""

import contextlib
import csv
import io
from pathlib import Path

from profiler.analysis.summary import Summary
from profiler.report.rows import COLUMNS, all_rows
from profiler.store.files import atomic_file
from profiler.store.spreadsheet import as_text


def render(summary: Summary, folder: Path) -> list[Path]:
    paths = {table: folder / f"{table}.csv" for table in COLUMNS}
    with contextlib.ExitStack() as stack:
        writers = {}
        for table, path in paths.items():
            writers[table] = csv.writer(
                stack.enter_context(
                    io.TextIOWrapper(stack.enter_context(atomic_file(path)), "utf-8", "replace", newline="")
                )
            )
            writers[table].writerow(COLUMNS[table])
        for table, rows in all_rows(summary):
            writers[table].writerows(map(as_text, row) for row in rows)
    return list(paths.values())
