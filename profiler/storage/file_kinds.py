"""Tell what kind of recording a file is by its first bytes, and safely open the kinds that could run code.

Those are pickles, such as memory snapshots and flight recorder dumps, and the SQLite exports of Nsight Systems. An
export has one *part* for each process and device, and a part's path is `file#0`.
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

# This much of the start of a file decides its kind.
_SNIFF_BYTES = 256 * 1024
# It is decompressed a little at a time, since a damaged file gives nothing of the piece in which it breaks.
_SNIFF_PIECE_BYTES = 512

_SQLITE_MAGIC = b"SQLite format 3\0"
_ZIP_MAGIC = b"PK\x03\x04"
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_OFFSET = 257
_PICKLE_MAGIC = b"\x80"

# `profiler merge` writes this key first, and so within these first characters. Its output holds no rank of its own.
MERGED_KEY = "mergedRanks"
_MERGED_KEY_CHARACTERS = 40
_TRACE = re.compile(r'"traceEvents"\s*:|\A\s*\[\s*\{[^\]]*"ph"\s*:')
_FROM_TORCH = re.compile(r'"cpu_op"|"stepProfiler"|"deviceProperties"|"aten::')
# torch_npu writes a bare list, with its times as text.
_FROM_ASCEND = re.compile(r'\A\s*\[.*?"ts"\s*:\s*"\d{16}\.', re.DOTALL)
_FLIGHT_DUMP = re.compile(r"pg_config|pg_status|profiling_name|collective_seq_id|comm_lib_version|nccl_version")
_SNAPSHOT = re.compile(r"device_traces|segment_type")
_OTHER_TOOLS_BY_CONTENT = {
    "JAX or TensorFlow": re.compile(r'"/(host:CPU|device:[GT]PU)|"highres-ticks"'),
    "rocprof": re.compile(r'"rocprofiler-sdk|"BeginNs"|"CPU (HIP|HSA) API"'),
}
_OTHER_TOOLS_BY_SUFFIX = {".xplane.pb": "JAX or TensorFlow", ".pftrace": "Perfetto or rocprof", ".rpd": "rocprof"}

_MAX_EXPORT_BYTES = 64 << 30
_MAX_EXPORT_PARTS = 1024
# The tables of an Nsight Systems export that hold the work of a device.
DEVICE_TABLES = {
    "kernel": "CUPTI_ACTIVITY_KIND_KERNEL",
    "graph": "CUPTI_ACTIVITY_KIND_GRAPH_TRACE",
    "copy": "CUPTI_ACTIVITY_KIND_MEMCPY",
    "set": "CUPTI_ACTIVITY_KIND_MEMSET",
}
# In an export, a thread's id holds its process's above this many bits.
THREAD_BITS = 24
_PATH_OF_PART = re.compile(r"(?P<file>.*\.(?:sqlite3?|db))#(?P<part>\d{1,4})", re.DOTALL)

# A pickle or a JSON file is read whole into memory, so this limits its size once it is decompressed.
_MAX_PLAIN_DATA_BYTES = 2 << 30
_READ_BLOCK_BYTES = 1 << 24
# An error message quotes this much of a name in a pickle.
_MAX_QUOTED_CHARACTERS = 80


class FileKind(Enum):
    CHROME = auto()
    ASCEND = auto()
    NSIGHT = auto()
    FLIGHT_DUMP = auto()
    SNAPSHOT = auto()
    MERGED = auto()
    UNKNOWN = auto()


def kind_of_file(path: str) -> FileKind:
    """Return the kind of a file. Raise ProfilerError, with the remedy, for one that is known but cannot be read."""
    if path.endswith((".nsys-rep", ".qdrep")):
        command = f"nsys export --type sqlite {shlex.quote(printable(path))}"
        raise ProfilerError(f"It is Nsight Systems' own format. Export it, and give the result: {command}")
    start = first_bytes(path)
    if start.startswith(_SQLITE_MAGIC):
        if b"rocpd_" in start:
            raise _other_tool_error("rocprof")
        if re.search(r"\.(gz|bz2|xz|zst|lz4)$", path):
            raise ProfilerError("It is a compressed SQLite file. Unpack it first.")
        return FileKind.NSIGHT
    if start.startswith(_ZIP_MAGIC):
        raise _archive_error("zip")
    if start.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
        raise _archive_error("tar")

    is_pickle = start.startswith(_PICKLE_MAGIC)
    encoding = "latin-1" if is_pickle else json.detect_encoding(start)
    text = start.decode(encoding, "replace")
    _refuse_other_tools(path, text, is_pickle)
    if MERGED_KEY in text[:_MERGED_KEY_CHARACTERS]:
        return FileKind.MERGED
    if not is_pickle and _TRACE.search(text):
        is_ascend = os.path.basename(path).startswith("trace_view") or _FROM_ASCEND.match(text)
        return FileKind.ASCEND if is_ascend else FileKind.CHROME
    if is_pickle and _SNAPSHOT.search(text):
        return FileKind.SNAPSHOT
    if _FLIGHT_DUMP.search(text) and "distributedInfo" not in text:
        return FileKind.FLIGHT_DUMP
    return FileKind.UNKNOWN


def first_bytes(path: str) -> bytes:
    """Return the start of a file, decompressed. Of a damaged file, return what comes before the damage."""
    with file_systems.open_bytes(path) as file:
        compression = file_systems.compression_of(file)
        if compression is None:
            return file.read(_SNIFF_BYTES)
        source = file_systems.decompressed(file, compression)
        pieces = []
        with contextlib.suppress(Exception):
            for _ in range(_SNIFF_BYTES // _SNIFF_PIECE_BYTES):
                piece = source.read(_SNIFF_PIECE_BYTES)
                if not piece:
                    break
                pieces.append(piece)
        return b"".join(pieces)


def read_plain_data(path: str) -> Any:
    """Read a pickle or a JSON file as plain data. No class or function that it names is ever loaded."""
    try:
        data = _read_decompressed(path)
        if data.startswith(_PICKLE_MAGIC):
            return _PlainUnpickler(io.BytesIO(data), errors="replace").load()
        return json.loads(data)
    except (ProfilerError, FileNotFoundError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ProfilerError(f"It is damaged or cut short ({type(error).__name__}: {error}). Copy it again.") from None


def split_nsight_part(path: str) -> tuple[str, int]:
    """Return the file and the number of the part in `export.sqlite#2`. Any other path is its own part 0."""
    match = _PATH_OF_PART.fullmatch(path)
    if match:
        return match["file"], int(match["part"])
    return path, 0


@contextlib.contextmanager
def open_nsight_export(path: str) -> Iterator[tuple[sqlite3.Connection, set[str]]]:
    """Open an Nsight Systems export read-only, and yield it with the names of its tables.

    Views are left out, since one could run for ever. An error that bad data causes in the block becomes ProfilerError.
    """
    if file_systems.file_size(path) > _MAX_EXPORT_BYTES:
        raise ProfilerError(f"It is larger than the limit of {_MAX_EXPORT_BYTES >> 30} GiB. Export a shorter stretch.")
    with file_systems.local_file(path) as local_path:
        try:
            uri = f"{Path(local_path).absolute().as_uri()}?mode=ro&immutable=1"
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
                database.text_factory = lambda text: text.decode(errors="replace")
                query = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
                tables = {name for (name,) in database.execute(query)}
                yield database, tables
        except (sqlite3.Error, TypeError, ValueError, LookupError, OverflowError, AttributeError) as error:
            raise ProfilerError(f"It cannot be read as an Nsight Systems export ({error}). Export it again.") from None


def nsight_parts(database: sqlite3.Connection, tables: set[str]) -> list[tuple[int | None, int]]:
    """Return the device and the process of each part of an export.

    Without any kernel, the parts are the processes that have NVTX ranges, and their device is None.
    """
    queries = []
    for table in (DEVICE_TABLES["kernel"], DEVICE_TABLES["graph"]):
        if table in tables:
            queries.append(f"SELECT DISTINCT deviceId, globalPid >> {THREAD_BITS} FROM {table}")
    parts = []
    if queries:
        parts = database.execute(f"{' UNION '.join(queries)} ORDER BY 1, 2").fetchall()
    if not parts and "NVTX_EVENTS" in tables:
        query = f"SELECT DISTINCT NULL, globalTid >> {THREAD_BITS} FROM NVTX_EVENTS WHERE end NOT NULL ORDER BY 2"
        parts = database.execute(query).fetchall()
    if len(parts) > _MAX_EXPORT_PARTS:
        raise ProfilerError(f"It has more than the limit of {_MAX_EXPORT_PARTS:,} processes and devices.")
    return parts


def _refuse_other_tools(path: str, text: str, is_pickle: bool) -> None:
    """Raise ProfilerError if the file's name or its first text shows that it is not from PyTorch."""
    for suffix, tool in _OTHER_TOOLS_BY_SUFFIX.items():
        if path.endswith(suffix):
            raise _other_tool_error(tool)
    if is_pickle or _FROM_TORCH.search(text):
        return
    for tool, pattern in _OTHER_TOOLS_BY_CONTENT.items():
        if pattern.search(text):
            raise _other_tool_error(tool)


def _other_tool_error(tool: str) -> ProfilerError:
    return ProfilerError(f"It is from {tool}, whose events we would misread. Record the job with torch.profiler.")


def _archive_error(kind: str) -> ProfilerError:
    return ProfilerError(f"It is a {kind} archive. Unpack it, or give it by itself under a name with .{kind} in it.")


def _read_decompressed(path: str) -> bytearray:
    """Return the whole content of a file. Raise ProfilerError as soon as that passes the limit."""
    data = bytearray()
    with file_systems.open_bytes(path) as file:
        compression = file_systems.compression_of(file)
        source = file_systems.decompressed(file, compression) if compression else file
        is_too_large = file_systems.file_size(path) > _MAX_PLAIN_DATA_BYTES
        while not is_too_large:
            block = source.read(_READ_BLOCK_BYTES)
            if not block:
                return data
            data += block
            is_too_large = len(data) > _MAX_PLAIN_DATA_BYTES
    raise ProfilerError(f"It is larger than the limit of {_MAX_PLAIN_DATA_BYTES >> 30} GiB. Record fewer entries.")


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that refuses every class and function."""

    def find_class(self, module: str, name: str) -> NoReturn:
        full_name = f"{module[:_MAX_QUOTED_CHARACTERS]}.{name[:_MAX_QUOTED_CHARACTERS]}"
        raise ProfilerError(
            f"It is a pickle that names {full_name}, and loading that could run code. Only plain data is "
            "read. Give the file as torch wrote it."
        )
