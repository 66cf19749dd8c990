"""Open an Nsight Systems export, and list its parts: one for each process and device. A part's path is `file#0`."""

import contextlib
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from profiler.errors import ProfilerError
from profiler.store import places

MOST_BYTES = 64 << 30
MOST_PARTS = 1024
DEVICE_TABLES = {
    "kernel": "CUPTI_ACTIVITY_KIND_KERNEL",
    "graph": "CUPTI_ACTIVITY_KIND_GRAPH_TRACE",
    "copy": "CUPTI_ACTIVITY_KIND_MEMCPY",
    "set": "CUPTI_ACTIVITY_KIND_MEMSET",
}
# A thread's id holds its process's above this many bits.
THREAD_BITS = 24
_PART = re.compile(r"(.*\.(?:sqlite3?|db))#(\d{1,4})", re.DOTALL)


def split_part(path: str) -> tuple[str, int]:
    found = _PART.fullmatch(path)
    return (found[1], int(found[2])) if found else (path, 0)


@contextlib.contextmanager
def open_export(path: str) -> Iterator[tuple[sqlite3.Connection, set[str]]]:
    """Read-only, with the names of its tables. Views are left out, since one could run for ever."""
    if places.file_size(path) > MOST_BYTES:
        raise ProfilerError(f"It is larger than the limit of {MOST_BYTES >> 30} GiB. Export a shorter stretch.")
    with places.local_file(path) as local:
        try:
            address = f"{Path(local).absolute().as_uri()}?mode=ro&immutable=1"
            with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
                database.text_factory = lambda text: text.decode(errors="replace")
                query = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
                yield database, {name for (name,) in database.execute(query)}
        except (sqlite3.Error, TypeError, ValueError, LookupError, OverflowError, AttributeError) as error:
            raise ProfilerError(f"It cannot be read as an Nsight Systems export ({error}). Export it again.") from None


def parts_of(database: sqlite3.Connection, tables: set[str]) -> list[tuple[int | None, int]]:
    """Device and process. Without any kernel, the processes that have NVTX ranges."""
    queries = [
        f"SELECT DISTINCT deviceId, globalPid >> {THREAD_BITS} FROM {table}"
        for table in (DEVICE_TABLES["kernel"], DEVICE_TABLES["graph"])
        if table in tables
    ]
    parts = database.execute(f"{' UNION '.join(queries)} ORDER BY 1, 2").fetchall() if queries else []
    if not parts and "NVTX_EVENTS" in tables:
        query = f"SELECT DISTINCT NULL, globalTid >> {THREAD_BITS} FROM NVTX_EVENTS WHERE end NOT NULL ORDER BY 2"
        parts = database.execute(query).fetchall()
    if len(parts) > MOST_PARTS:
        raise ProfilerError(f"It has more than the limit of {MOST_PARTS:,} processes and devices.")
    return parts
