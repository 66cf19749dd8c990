"""The bytes of a Chrome trace file: unpacking them for reading, and packing them for writing.

A file is read as blocks of valid UTF-8, whatever its compression, encoding or damage. What was wrong with it is noted
in a `Damage`. A file is written with gzip, and can then be checked by reading it back.
"""

import codecs
import itertools
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from isal import igzip, isal_zlib

from profiler.common.errors import ProfilerError
from profiler.common.units import counted
from profiler.storage.file_systems import compression_of, decompressed
from profiler.trace.formats import OnBytesRead

BLOCK_BYTES = 1 << 19
"""The text is delivered in blocks of at most about this size, and so is decoded in batches of about this size."""

# These limits stop a compression bomb.
_MAX_EXPANDED_BYTES = 64 << 30
_MAX_EXPANSION_RATIO = 300
"""Real traces compress 10 to 40 times."""
_ALWAYS_ALLOWED_BYTES = 256 << 20
"""A file that expands to less than this is never refused."""

_GZIP_WINDOW_BITS = 31
"""With this value, zlib expects gzip's header and checksum."""
_GZIP_READ_BYTES = 1 << 16
_NEAR_FAULT_READ_BYTES = 8
"""Damaged gzip data is read in pieces this small near its fault, since the piece that fails is lost."""
_OTHER_COMPRESSION_READ_BYTES = BLOCK_BYTES // 8
"""Other compressions are read in small blocks, since the block that meets damage is lost."""
_VERIFY_READ_BYTES = 1 << 20
_COMPRESSION_LEVEL = 2
"""ISA-L's levels go from 0, which is fastest, to 3."""
_REPLACEMENT_CHARACTER = "\ufffd"


@dataclass
class Damage:
    """What was wrong with a trace."""

    repairs: Counter[str] = field(default_factory=Counter)
    """How often each kind of fault was met, such as `quotes` or `invalid_utf8`. The publisher adds kinds of its own."""
    is_cut: bool = False
    """Whether the file ends early."""
    bytes_read: int = 0
    """The size of the text so far, after unpacking."""
    bytes_skipped: int = 0
    limits: set[str] = field(default_factory=set)
    """The limits that an event was skipped for, in words."""

    @property
    def has_faults(self) -> bool:
        """Whether `describe` has anything to say."""
        return self.is_cut or bool(self.limits) or any(self.repairs.values())

    def describe(self, events: int) -> list[str]:
        """Return a warning for each kind of damage. `events` is the number of events that could be read."""
        warnings = []
        if self.is_cut:
            warnings.append(
                f"The trace is cut short. {counted(events, 'event')} ({self.bytes_read / 1e6:,.2f} MB) could be read "
                "before the cut."
            )
        if dropped := self.repairs["dropped_events"]:
            share = self.bytes_skipped / max(self.bytes_read, 1)
            warnings.append(
                f"The trace is damaged: {counted(dropped, 'stretch')} ({share:.2%} of its bytes) had to be skipped, "
                f"and {counted(events, 'event')} could be read."
            )
        for limit in sorted(self.limits):
            warnings.append(f"An event was skipped, since it is past the limit of {limit}.")
        if self.repairs["bad_compression"]:
            warnings.append(
                f"The trace's gzip data is damaged after {self.bytes_read / 1e6:,.2f} MB. What came before may be "
                "wrong too."
            )
        other_repairs = []
        for kind, count in self.repairs.items():
            if count and kind not in ("dropped_events", "bad_compression"):
                other_repairs.append(f"{kind.replace('_', ' ')} ({count:,})")
        if other_repairs:
            warnings.append(f"Repaired while reading: {', '.join(other_repairs)}.")
        return warnings


def text_blocks(file: BinaryIO, damage: Damage, progress: OnBytesRead | None = None) -> Iterator[bytes]:
    """Yield the file's text as blocks of valid UTF-8. Raises ProfilerError if it expands past the limits."""
    compression = compression_of(file)
    if compression == "gzip":
        blocks = _gzip_blocks(file, damage)
    elif compression:
        blocks = _blocks_until_damage(decompressed(file, compression), damage)
    else:
        blocks = _read_blocks(file, BLOCK_BYTES)
    for block in _as_utf8(blocks, damage):
        damage.bytes_read += len(block)
        file_position = file.tell()
        allowed_bytes = max(_ALWAYS_ALLOWED_BYTES, file_position * _MAX_EXPANSION_RATIO)
        if damage.bytes_read > min(allowed_bytes, _MAX_EXPANDED_BYTES):
            raise ProfilerError(
                f"It expands past the limit of {_MAX_EXPANDED_BYTES >> 30} GiB, or of {_MAX_EXPANSION_RATIO} times "
                "its size. Capture fewer steps, or unpack it first if it really is a trace."
            )
        if progress:
            progress(file_position)
        yield block


def write_trace(file: BinaryIO, metadata: dict[str, Any], batches: Iterable[bytes], compress: bool = True) -> int:
    """Write a trace from `batches`, which are JSON arrays of events, and return its uncompressed size.

    The events come last, which torch-tb-profiler needs. The metadata has spaces after its colons, which
    HolisticTraceAnalysis needs to find the rank.
    """
    output: Any = igzip.IGzipFile("", "wb", _COMPRESSION_LEVEL, file) if compress else file
    without_events = json.dumps({**metadata, "traceEvents": []})
    size = output.write(without_events[: -len("]}")].encode())
    separator = b"\n"
    for batch in batches:
        if len(batch) > len(b"[]"):
            size += output.write(separator)
            # The batch is written without its brackets, and without making a copy of it.
            size += output.write(memoryview(batch)[1:-1])
            separator = b",\n"
    size += output.write(b"\n]}\n")
    if compress:
        output.close()
    return int(size)


def verify_trace(path: Path, size: int) -> None:
    """Raise ProfilerError unless a compressed trace reads back with this size. Gzip checks its checksum at the end."""
    size_read = 0
    try:
        with igzip.open(path, "rb") as file:
            while block := file.read(_VERIFY_READ_BYTES):
                size_read += len(block)
    except Exception as error:
        raise ProfilerError(f"the compressed trace does not read back ({error})") from None
    if size_read != size:
        raise ProfilerError(f"the compressed trace reads back as {size_read:,} bytes, not {size:,}")


def _read_blocks(file: BinaryIO, size: int) -> Iterator[bytes]:
    while block := file.read(size):
        yield block


def _blocks_until_damage(file: BinaryIO, damage: Damage) -> Iterator[bytes]:
    try:
        yield from _read_blocks(file, _OTHER_COMPRESSION_READ_BYTES)
    except Exception:  # Each compression has errors of its own.
        damage.is_cut = True


def _gzip_blocks(file: BinaryIO, damage: Damage) -> Iterator[bytes]:
    """Yield the contents of a gzip file, and of a damaged one as much as comes before the fault."""
    delivered_bytes = 0
    try:
        for block in _inflate(isal_zlib.decompressobj, _read_blocks(file, _GZIP_READ_BYTES), damage):
            delivered_bytes += len(block)
            yield block
    except isal_zlib.error:  # type: ignore[misc]  # Its stub calls it an instance.
        damage.repairs["bad_compression"] += 1
    else:
        return

    # The call that failed took its good output with it. Go over the file again, a few bytes at a time near the fault.
    near_fault = file.tell() - _GZIP_READ_BYTES
    file.seek(0)
    bytes_to_skip = delivered_bytes
    try:
        for block in _inflate(zlib.decompressobj, _read_slowly_from(file, near_fault), damage):
            if len(block) > bytes_to_skip:
                yield block[bytes_to_skip:]
            bytes_to_skip = max(bytes_to_skip - len(block), 0)
    except zlib.error:
        return


def _read_slowly_from(file: BinaryIO, position: int) -> Iterator[bytes]:
    """Yield the file in large pieces up to `position`, and in tiny ones from there on."""
    while True:
        size = min(max(position - file.tell(), _NEAR_FAULT_READ_BYTES), _GZIP_READ_BYTES)
        piece = file.read(size)
        if not piece:
            return
        yield piece


def _inflate(
    new_inflater: Callable[[int], "zlib._Decompress | isal_zlib.Decompress"], pieces: Iterator[bytes], damage: Damage
) -> Iterator[bytes]:
    """Yield the contents of gzip data, which may be several gzip files joined together, and be padded with zeros."""
    inflater = new_inflater(_GZIP_WINDOW_BITS)
    for compressed in pieces:
        while True:
            if inflater.eof:
                if not compressed.strip(b"\0"):
                    break
                inflater = new_inflater(_GZIP_WINDOW_BITS)
            block = inflater.decompress(compressed, BLOCK_BYTES)
            if block:
                yield block
            compressed = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            # After a full block, the inflater may hold more output even if it has taken all of the input.
            if not compressed and len(block) < BLOCK_BYTES:
                break
    if not inflater.eof:
        damage.is_cut = True


def _as_utf8(blocks: Iterator[bytes], damage: Damage) -> Iterator[bytes]:
    """Convert text in any of JSON's encodings to UTF-8, replacing and counting the bytes that are not valid."""
    first_block = next(blocks, b"")
    encoding = json.detect_encoding(first_block)
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for block in itertools.chain([first_block], blocks):
        # Nearly every block is plain ASCII, which needs no decoding unless the one before ended inside a character.
        pending_bytes, _ = decoder.getstate()
        if encoding == "utf-8" and not pending_bytes and block.isascii():
            yield block
            continue
        text = decoder.decode(block)
        replaced = text.count(_REPLACEMENT_CHARACTER) - block.count(_REPLACEMENT_CHARACTER.encode())
        if replaced > 0:
            damage.repairs["invalid_utf8"] += replaced
        yield text.encode()
