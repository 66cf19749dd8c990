"""Write a gzipped Chrome trace, and check that it reads back."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from isal import igzip

from profiler.errors import ProfilerError

_LEVEL = 2


def write_trace(file: BinaryIO, metadata: dict[str, Any], batches: Iterable[bytes], compress: bool = True) -> int:
    """`batches` are JSON arrays of events. Returns the uncompressed size.

    The events come last, which torch-tb-profiler needs. The metadata has spaces after its colons, which
    HolisticTraceAnalysis needs to find the rank.
    """
    output: Any = igzip.IGzipFile("", "wb", _LEVEL, file) if compress else file
    size = output.write(json.dumps({**metadata, "traceEvents": []})[:-2].encode())
    separator = b"\n"
    for batch in batches:
        if len(batch) > 2:
            size += output.write(separator) + output.write(memoryview(batch)[1:-1])
            separator = b",\n"
    size += output.write(b"\n]}\n")
    if compress:
        output.close()
    return int(size)


def verify_trace(path: Path, size: int) -> None:
    """Gzip checks its own checksum at the end."""
    try:
        with igzip.open(path, "rb") as file:
            found = sum(len(block) for block in iter(lambda: file.read(1 << 20), b""))
    except Exception as error:
        raise ProfilerError(f"the compressed trace does not read back ({error})") from None
    if found != size:
        raise ProfilerError(f"the compressed trace reads back as {found:,} bytes, not {size:,}")
