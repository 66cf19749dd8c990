"""A summary as CSV files."""

import contextlib
import csv
import io
from pathlib import Path

from profiler.analysis.summary import Summary
from profiler.report.rows import COLUMNS, all_rows
from profiler.store.outputs import OutputKind, open_output
from profiler.store.spreadsheet import as_text


def render(summary: Summary, folder: Path) -> list[Path]:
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
            writers[table].writerows(map(as_text, row) for row in rows)
    return list(paths.values())
