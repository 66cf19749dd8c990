"""A summary as a SQLite database."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

from profiler.analysis.summary import SCHEMA_VERSION, Summary
from profiler.errors import ProfilerError
from profiler.report.rows import COLUMNS, all_rows
from profiler.store.files import temporary_beside
from profiler.store.outputs import OutputKind, open_output

FILE_NAME = "analysis.db"
_KIND = OutputKind("a database of ours", rb'SQLite format 3.*CREATE TABLE op_statistic \("capture", "rank"')


def render(summary: Summary, folder: Path) -> list[Path]:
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
