"""
Read a pickle or a JSON file as plain data. No class or function that it names is ever loaded.

Open an Nsight Systems export, and list its parts: one for each process and device. A part's path is `file#0`.

What kind of recording a file is, by its first bytes.
"""

import contextlib
import io
import json
import os
import pickle
import re
import shlex
import sqlite3
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Any, NoReturn

from profiler.common.errors import ProfilerError
from profiler.common.units import printable
from profiler.storage import file_systems

_SNIFF_BYTES = 256 * 1024
# `profiler merge` writes this key first. Its output holds no rank of its own.
MERGED_KEY = "mergedRanks"
_TRACE = re.compile(r'"traceEvents"\s*:|\A\s*\[\s*\{[^\]]*"ph"\s*:')
_FROM_TORCH = re.compile(r'"cpu_op"|"stepProfiler"|"deviceProperties"|"aten::')
# torch_npu writes a bare list, with its times as text.
_FROM_ASCEND = re.compile(r'\A\s*\[.*?"ts"\s*:\s*"\d{16}\.', re.DOTALL)
_OTHER_TOOLS = {
    "JAX or TensorFlow": re.compile(r'"/(host:CPU|device:[GT]PU)|"highres-ticks"'),
    "rocprof": re.compile(r'"rocprofiler-sdk|"BeginNs"|"CPU (HIP|HSA) API"'),
}
_OTHER_TOOLS_BY_SUFFIX = {".xplane.pb": "JAX or TensorFlow", ".pftrace": "Perfetto or rocprof", ".rpd": "rocprof"}
_FROM_ANOTHER_TOOL = "It is from {}, whose events we would misread. Record the job with torch.profiler."
_FLIGHT_DUMP = re.compile(r"pg_config|pg_status|profiling_name|collective_seq_id|comm_lib_version|nccl_version")
_SNAPSHOT = re.compile(r"device_traces|segment_type")


class FileKind(Enum):
    CHROME = auto()
    ASCEND = auto()
    NSIGHT = auto()
    FLIGHT_DUMP = auto()
    SNAPSHOT = auto()
    MERGED = auto()
    UNKNOWN = auto()


def kind_of_file(path: str) -> FileKind:
    """Raises ProfilerError, with the remedy, for a recording that is known and cannot be read as it is."""
    if path.endswith((".nsys-rep", ".qdrep")):
        command = f"nsys export --type sqlite {shlex.quote(printable(path))}"
        raise ProfilerError(f"It is Nsight Systems' own format. Export it, and give the result: {command}")
    start = first_bytes(path)
    if start.startswith(b"SQLite format 3\0"):
        if b"rocpd_" in start:
            raise ProfilerError(_FROM_ANOTHER_TOOL.format("rocprof"))
        if re.search(r"\.(gz|bz2|xz|zst|lz4)$", path):
            raise ProfilerError("It is a compressed SQLite file. Unpack it first.")
        return FileKind.NSIGHT
    if start.startswith(b"PK\x03\x04") or start[257:262] == b"ustar":
        kind = "zip" if start.startswith(b"PK\x03\x04") else "tar"
        raise ProfilerError(f"It is a {kind} archive. Unpack it, or give it by itself under a name with .{kind} in it.")
    is_pickle = start.startswith(b"\x80")
    head = start.decode("latin-1" if is_pickle else json.detect_encoding(start), "replace")
    tool = next((tool for suffix, tool in _OTHER_TOOLS_BY_SUFFIX.items() if path.endswith(suffix)), None)
    if not is_pickle and not _FROM_TORCH.search(head):
        tool = tool or next((tool for tool, sign in _OTHER_TOOLS.items() if sign.search(head)), None)
    if tool:
        raise ProfilerError(_FROM_ANOTHER_TOOL.format(tool))
    if MERGED_KEY in head[:40]:
        return FileKind.MERGED
    if not is_pickle and _TRACE.search(head):
        is_ascend = os.path.basename(path).startswith("trace_view") or _FROM_ASCEND.match(head)
        return FileKind.ASCEND if is_ascend else FileKind.CHROME
    if is_pickle and _SNAPSHOT.search(head):
        return FileKind.SNAPSHOT
    return FileKind.FLIGHT_DUMP if _FLIGHT_DUMP.search(head) and "distributedInfo" not in head else FileKind.UNKNOWN


def first_bytes(path: str) -> bytes:
    with file_systems.open_bytes(path) as file:
        compression = file_systems.compression_of(file)
        if compression is None:
            return file.read(_SNIFF_BYTES)
        source, parts = file_systems.decompressed(file, compression), list[bytes]()
        # A little at a time, since a damaged file gives nothing of the piece in which it breaks.
        with contextlib.suppress(Exception):
            while len(parts) < _SNIFF_BYTES // 512 and (part := source.read(512)):
                parts.append(part)
        return b"".join(parts)


MAX_BYTES = 64 << 30
MAX_PARTS = 1024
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
    if file_systems.file_size(path) > MAX_BYTES:
        raise ProfilerError(f"It is larger than the limit of {MAX_BYTES >> 30} GiB. Export a shorter stretch.")
    with file_systems.local_file(path) as local:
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
    if len(parts) > MAX_PARTS:
        raise ProfilerError(f"It has more than the limit of {MAX_PARTS:,} processes and devices.")
    return parts


MAX_BYTES_OF_PLAIN_DATA = 2 << 30


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ProfilerError(
            f"It is a pickle that names {module[:80]}.{name[:80]}, and loading that could run code. Only plain data is "
            "read. Give the file as torch wrote it."
        )


def read_plain_data(path: str) -> Any:
    try:
        with file_systems.open_bytes(path) as file:
            compression = file_systems.compression_of(file)
            source = file_systems.decompressed(file, compression) if compression else file
            data = bytearray()
            is_too_large = file_systems.file_size(path) > MAX_BYTES_OF_PLAIN_DATA
            while not is_too_large and (block := source.read(1 << 24)):
                data += block
                is_too_large = len(data) > MAX_BYTES_OF_PLAIN_DATA
        if is_too_large:
            raise ProfilerError(
                f"It is larger than the limit of {MAX_BYTES_OF_PLAIN_DATA >> 30} GiB. Record fewer entries."
            )
        return _PlainUnpickler(io.BytesIO(data), errors="replace").load() if data[:1] == b"\x80" else json.loads(data)
    except (ProfilerError, FileNotFoundError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ProfilerError(f"It is damaged or cut short ({type(error).__name__}: {error}). Copy it again.") from None
