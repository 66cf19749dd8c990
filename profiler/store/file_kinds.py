"""What kind of recording a file is, by its first bytes."""

import contextlib
import json
import os
import re
import shlex
from enum import Enum, auto

from profiler.errors import ProfilerError
from profiler.store import archives, places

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
        command = f"nsys export --type sqlite {shlex.quote(places.printable(path))}"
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
    with places.open_bytes(path) as file:
        compression = archives.compression_of(file)
        if compression is None:
            return file.read(_SNIFF_BYTES)
        source, parts = archives.decompressed(file, compression), list[bytes]()
        # A little at a time, since a damaged file gives nothing of the piece in which it breaks.
        with contextlib.suppress(Exception):
            while len(parts) < _SNIFF_BYTES // 512 and (part := source.read(512)):
                parts.append(part)
        return b"".join(parts)
