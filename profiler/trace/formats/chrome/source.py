"""
Write a gzipped Chrome trace, and check that it reads back.

Another format's events, rewritten as Kineto's.

A trace file as blocks of valid UTF-8, whatever its compression, encoding or damage.
"""

import codecs
import itertools
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
from isal import igzip, isal_zlib

from profiler.common.errors import ProfilerError
from profiler.common.units import counted
from profiler.storage.file_systems import compression_of, decompressed
from profiler.trace.formats import OnBytesRead

BLOCK_BYTES = 1 << 19
MAX_EXPANDED_BYTES = 64 << 30
# Real traces compress 10 to 40 times. Files that expand to less than the floor are never refused.
MAX_EXPANSION_RATIO = 300
_RATIO_FLOOR_BYTES = 256 << 20
_GZIP_WINDOW = 31


@dataclass
class Damage:
    """What was wrong with a trace."""

    repairs: Counter[str] = field(default_factory=Counter)
    is_cut: bool = False
    bytes_read: int = 0
    bytes_skipped: int = 0
    limits: set[str] = field(default_factory=set)

    def describe(self, events: int) -> list[str]:
        notes = []
        if self.is_cut:
            notes.append(
                f"The trace is cut short. {counted(events, 'event')} ({self.bytes_read / 1e6:,.2f} MB) could be read "
                "before the cut."
            )
        if dropped := self.repairs["dropped_events"]:
            share = self.bytes_skipped / max(self.bytes_read, 1)
            notes.append(
                f"The trace is damaged: {counted(dropped, 'stretch')} ({share:.2%} of its bytes) had to be skipped, "
                f"and {counted(events, 'event')} could be read."
            )
        notes += [f"An event was skipped, since it is past the limit of {limit}." for limit in sorted(self.limits)]
        if self.repairs["bad_compression"]:
            notes.append(
                f"The trace's gzip data is damaged after {self.bytes_read / 1e6:,.2f} MB. What came before may be "
                "wrong too."
            )
        if repaired := {
            kind: n for kind, n in self.repairs.items() if n and kind not in ("dropped_events", "bad_compression")
        }:
            notes.append(
                "Repaired while reading: "
                + ", ".join(f"{kind.replace('_', ' ')} ({n:,})" for kind, n in repaired.items())
                + "."
            )
        return notes


def text_blocks(file: BinaryIO, damage: Damage, progress: OnBytesRead | None = None) -> Iterator[bytes]:
    compression = compression_of(file)
    if compression == "gzip":
        blocks = _inflate(file, damage)
    elif compression:
        blocks = _until_damage(decompressed(file, compression), damage)
    else:
        blocks = iter(lambda: file.read(BLOCK_BYTES), b"")
    for block in _as_utf8(blocks, damage):
        damage.bytes_read += len(block)
        position = file.tell()
        if damage.bytes_read > min(MAX_EXPANDED_BYTES, max(_RATIO_FLOOR_BYTES, position * MAX_EXPANSION_RATIO)):
            raise ProfilerError(
                f"It expands past the limit of {MAX_EXPANDED_BYTES >> 30} GiB, or of {MAX_EXPANSION_RATIO} times "
                "its size. "
                "Capture fewer steps, or unpack it first if it really is a trace."
            )
        if progress:
            progress(position)
        yield block


def _until_damage(file: BinaryIO, damage: Damage) -> Iterator[bytes]:
    try:
        yield from iter(lambda: file.read(BLOCK_BYTES // 8), b"")
    except Exception:  # Each compression has errors of its own.
        damage.is_cut = True


def _inflate(file: BinaryIO, damage: Damage) -> Iterator[bytes]:
    delivered = 0
    try:
        for block in _members(
            lambda: isal_zlib.decompressobj(_GZIP_WINDOW), iter(lambda: file.read(1 << 16), b""), damage
        ):
            delivered += len(block)
            yield block
        return
    except isal_zlib.error:  # type: ignore[misc]  # Its stub calls it an instance.
        damage.repairs["bad_compression"] += 1
    # The call that failed took its good output with it. Go over the file again, a few bytes at a time near the fault.
    near_fault = file.tell() - (1 << 16)
    file.seek(0)
    small_reads = iter(lambda: file.read(min(max(near_fault - file.tell(), 8), 1 << 16)), b"")
    try:
        for block in _members(lambda: zlib.decompressobj(_GZIP_WINDOW), small_reads, damage):
            if len(block) > delivered:
                yield block[delivered:]
            delivered = max(delivered - len(block), 0)
    except zlib.error:
        return


def _members(
    new_inflater: Callable[[], "zlib._Decompress | isal_zlib.Decompress"], pieces: Iterator[bytes], damage: Damage
) -> Iterator[bytes]:
    inflater = new_inflater()
    for data in pieces:
        while True:
            if inflater.eof:
                if not data.strip(b"\0"):
                    break
                inflater = new_inflater()
            if block := inflater.decompress(data, BLOCK_BYTES):
                yield block
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if not data and len(block) < BLOCK_BYTES:
                break
    damage.is_cut |= not inflater.eof


def _as_utf8(blocks: Iterator[bytes], damage: Damage) -> Iterator[bytes]:
    first = next(blocks, b"")
    encoding = json.detect_encoding(first)
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for block in itertools.chain([first], blocks):
        # Nearly every block is plain ASCII, which needs no decoding.
        if encoding == "utf-8" and block.isascii() and not decoder.getstate()[0]:
            yield block
            continue
        text = decoder.decode(block)
        if (replaced := text.count("\ufffd") - block.count("\ufffd".encode())) > 0:
            damage.repairs["invalid_utf8"] += replaced
        yield text.encode()


T = TypeVar("T")
KinetoEvent = dict[str, Any]
_BATCH = 4096


@dataclass
class Converted:
    events: Iterator[KinetoEvent]
    metadata: dict[str, Any]
    damage: Damage = field(default_factory=Damage)

    def batches(self, decode: Callable[[bytes], T]) -> Iterator[T]:
        while batch := list(itertools.islice(self.events, _BATCH)):
            try:
                yield decode(msgspec.json.encode(batch))
            except (msgspec.MsgspecError, UnicodeError, OverflowError):
                self.damage.repairs["dropped_events"] += 1
                self.damage.bytes_skipped += 1


def timed(
    category: str, name: str, lane: tuple[Any, Any], start_ns: int, length_ns: int, /, **args: Any
) -> KinetoEvent:
    times = {"ts": start_ns / 1e3, "dur": length_ns / 1e3}
    return {"ph": "X", "cat": category, "name": name, "pid": lane[0], "tid": lane[1], **times, "args": args}


def label(process: Any, text: str) -> KinetoEvent:
    return {"ph": "M", "name": "process_labels", "pid": process, "tid": 0, "args": {"labels": text}}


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
