"""Cut a Chrome trace into batches of events, in bounded memory.

A batch ends at a comma that looks like the end of an event. If the look deceives, the batch is not valid JSON, so a
wrong guess can only cost time. Where decoding fails, the good part before the fault is decoded at full speed and only
the one event goes through the forgiving parser.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

import msgspec

from profiler.common.errors import ProfilerError
from profiler.storage.file_systems import open_bytes
from profiler.trace.formats.chrome.repair import ForgivingParser, OutOfText, Unrepairable, encode
from profiler.trace.formats.chrome.source import BLOCK_BYTES, Damage, OnBytesRead, text_blocks

MAX_EVENT_BYTES = 16 << 20
MAX_METADATA_BYTES = 32 << 20
_LOOKAHEAD_BYTES = 1 << 16
EVENTS_START = re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[(?=\s*\{[^{}]*(?:\{[^{}]*\}[^{}]*)?"ph"\s*:)')
_BOUNDARY = re.compile(rb'\}\s*(,)\s*\{\s*"')
_NEXT_EVENT = re.compile(rb'\{\s*"(?:ph|name|cat|args|ts|pid|dur)"\s*:')
_FILLER = re.compile(rb"[\s,]*")
_ARRAY_END = re.compile(rb'\]\s*(?:\Z|\}\s*\Z|,\s*"(?!(?:ts|dur|pid|tid|name|Ev Idx|Input [^"]*)")[^"]*"\s*:)')
_FAULT_OFFSET = re.compile(r"\(byte (\d+)\)")
_DECODE_ERRORS = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)
T = TypeVar("T")


class EventStream:
    """`metadata` holds the keys before the events at once, and those after them when `batches` is exhausted."""

    def __init__(self, file: BinaryIO, progress: OnBytesRead | None = None) -> None:
        self.damage = Damage()
        self.metadata: dict[str, Any] = {}
        self._file = file
        self._blocks = text_blocks(file, self.damage, progress)
        self._text = b""
        self._position = 0
        self._is_over = False
        self._find_events()

    @property
    def file_position(self) -> int:
        return self._file.tell()

    @property
    def offset(self) -> int:
        """Where the next event begins, in the text that the file expands to."""
        return self.damage.bytes_read - len(self._text) + self._position

    @property
    def is_flawless(self) -> bool:
        return not self.damage.describe(events=0)

    def batches(self, decode: Callable[[bytes], T]) -> Iterator[T]:
        """`decode` is given a JSON array of events, and must raise msgspec's errors if that is not valid."""
        while not self._is_over:
            if len(self._text) - self._position < BLOCK_BYTES // 2:
                self._read_more()
            self._position = _FILLER.match(self._text, self._position).end()  # type: ignore[union-attr]
            yield from self._many(decode) or self._one(decode)

    def _find_events(self) -> None:
        while not (start := EVENTS_START.search(self._text)):
            if len(self._text) > MAX_METADATA_BYTES:
                raise ProfilerError(
                    f'It has no "traceEvents" list within the limit of {MAX_METADATA_BYTES >> 20} MiB of metadata. '
                    "Give a Chrome trace from torch.profiler, with less metadata."
                )
            if not self._read_more(len(self._text)):
                if not self._text.strip():
                    raise ProfilerError("The file is empty, or cut before its first byte of trace. Capture it again.")
                raise ProfilerError(
                    'It is not a PyTorch trace: it has no "traceEvents" list. Give a Chrome trace from torch.profiler.'
                )
        self._position = start.end()
        self._is_bare_array = not start[0].startswith(b'"')
        if not self._is_bare_array:
            self._add_metadata(self._text[: start.start()] + b'"traceEvents":0}')

    def _read_more(self, at_least: int = 0) -> bool:
        parts, size = [], 0
        for block in self._blocks:
            parts.append(block)
            size += len(block)
            if size >= max(at_least, BLOCK_BYTES // 2):
                break
        if size:
            self._text, self._position = b"".join([memoryview(self._text)[self._position :], *parts]), 0
        return size > 0

    def _many(self, decode: Callable[[bytes], T]) -> list[T]:
        limit = len(self._text)
        while comma := self._last_boundary(limit):
            try:
                batch = decode(b"".join((b"[", memoryview(self._text)[self._position : comma], b"]")))
            except _DECODE_ERRORS as error:
                fault = _FAULT_OFFSET.search(str(error))
                limit = min(self._position + int(fault[1]), comma) if fault else (self._position + comma) // 2
            else:
                self._position = comma + 1
                return [batch]
        return []

    def _last_boundary(self, limit: int) -> int | None:
        reach = 1024
        while True:
            start = max(limit - reach, self._position)
            commas = [found.start(1) for found in _BOUNDARY.finditer(self._text, start, limit)]
            if commas or start == self._position:
                return commas[-1] if commas else None
            reach *= 16

    def _one(self, decode: Callable[[bytes], T]) -> list[T]:
        parser = ForgivingParser(self._text, self._position)
        try:
            if parser.peek() == b"]" and self._end_events():
                return []
            if parser.peek() != b"{":
                raise Unrepairable
            batch = decode(encode([parser.value()]))
        except Unrepairable as failure:
            # Whether a quote ends a string depends on what follows it, which may not have been read yet.
            needs_more = isinstance(failure, OutOfText) or len(self._text) - parser.position < _LOOKAHEAD_BYTES
            waiting = len(self._text) - self._position
            if needs_more and waiting > MAX_EVENT_BYTES:
                self.damage.limits.add(f"{MAX_EVENT_BYTES >> 20} MiB for one event")
            if not needs_more or waiting > MAX_EVENT_BYTES or not self._read_more(waiting):
                self._skip()
            return []
        except _DECODE_ERRORS:
            self._skip()
            return []
        self._position = parser.position
        self.damage.repairs.update(parser.repairs)
        return [batch]

    def _skip(self) -> None:
        """Go on at the next thing that looks like an event, or like the end of them."""
        search_from = self._position + 1
        while not (found := _NEXT_EVENT.search(self._text, search_from)):
            keep_from = max(len(self._text) - BLOCK_BYTES, self._position)
            self.damage.bytes_skipped += keep_from - self._position
            self._position = keep_from
            if not self._read_more():
                found = _ARRAY_END.search(self._text, self._position)
                break
            search_from = 1
        if found is None:
            self._is_over = True
            self.damage.is_cut |= not self._is_bare_array or self._position < len(self._text)
            return
        self.damage.repairs["dropped_events"] += 1
        self.damage.bytes_skipped += found.start() - self._position
        self._position = found.start()
        if found[0].startswith(b"]"):
            self._end_events()

    def _end_events(self) -> bool:
        if not _ARRAY_END.match(self._text, self._position) and _NEXT_EVENT.search(self._text, self._position):
            return False  # A stray bracket among the events.
        while len(self._text) - self._position < MAX_METADATA_BYTES and self._read_more(MAX_METADATA_BYTES):
            pass
        if not self._is_bare_array:
            self._add_metadata(b'{"traceEvents":0' + self._text[self._position + 1 :])
        self._is_over = True
        return True

    def _add_metadata(self, text: bytes) -> None:
        try:
            members = msgspec.json.decode(text, type=dict[str, Any])
        except _DECODE_ERRORS:
            members = self._salvage_metadata(text)
        members.pop("traceEvents", None)
        self.metadata.update(members)

    def _salvage_metadata(self, text: bytes) -> dict[str, Any]:
        members: dict[str, Any] = {}
        parser = ForgivingParser(text, max(text.find(b"{"), 0))
        try:
            parser.fill(members)
        except Unrepairable:
            parser.repairs["unreadable_metadata"] += 1
            for key in ("distributedInfo", "baseTimeNanoseconds"):
                if found := re.search(b'"%s"\\s*:' % key.encode(), text):
                    with contextlib.suppress(Unrepairable):
                        members[key] = ForgivingParser(text, found.end()).value()
        self.damage.repairs.update(parser.repairs)
        return dict(json.loads(encode(members)))


@contextlib.contextmanager
def open_trace(path: str, progress: OnBytesRead | None = None) -> Iterator[EventStream]:
    try:
        with open_bytes(path) as file:
            yield EventStream(file, progress)
    except ProfilerError as error:
        raise ProfilerError(f"{path}: {error}") from None


def base_time_ns(metadata: dict[str, Any]) -> int:
    """The Unix time that a trace's timestamps count from."""
    base = metadata.get("baseTimeNanoseconds")
    return base if type(base) is int and 0 <= base < 1 << 62 else 0
