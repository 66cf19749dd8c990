"""Cut a Chrome trace into batches of events, in bounded memory.

A batch ends at a comma that looks like the end of an event. If the look deceives, the batch is not valid JSON, so a
wrong guess can only cost time. Where decoding fails, the good part before the fault is decoded at full speed, and only
the one event goes through the forgiving parser. An event that even that parser cannot read is skipped.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import msgspec

from profiler.common.errors import ProfilerError
from profiler.storage.file_systems import open_bytes
from profiler.trace.formats import Batch, OnBytesRead
from profiler.trace.formats.chrome.repair import ForgivingParser, OutOfText, Unrepairable, encode
from profiler.trace.formats.chrome.source import BLOCK_BYTES, Damage, text_blocks

# These two limits bound the memory that reading takes.
_MAX_EVENT_BYTES = 16 << 20
_MAX_METADATA_BYTES = 32 << 20

_MIN_BUFFERED_BYTES = BLOCK_BYTES // 2
"""With less text than this left, at least as much again is read, so that batches stay large."""
_LOOKAHEAD_BYTES = 1 << 16
"""A fault this near to the end of the text may only be for want of the text that follows."""
_FIRST_SEARCH_BYTES = 1024
"""The last boundary between two events is first looked for in this many bytes at the end of the text."""
_SEARCH_GROWTH = 16
"""If there is none, the search goes back this many times as far."""
_MAX_BASE_TIME_NS = 1 << 62
"""A later base time is damaged, and sums with it could overflow 64 bits."""
_ESSENTIAL_METADATA = ("distributedInfo", "baseTimeNanoseconds")
"""These keys are looked for by themselves if the metadata as a whole cannot be read."""

# The events begin after "traceEvents", or at once if the file is a bare list of objects that have a phase.
_EVENTS_START = re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[(?=\s*\{[^{}]*(?:\{[^{}]*\}[^{}]*)?"ph"\s*:)')
# Group 1 is a comma that seems to stand between two events.
_BOUNDARY = re.compile(rb'\}\s*(,)\s*\{\s*"')
_EVENT_START = re.compile(rb'\{\s*"(?:ph|name|cat|args|ts|pid|dur)"\s*:')
_SPACE_AND_COMMAS = re.compile(rb"[\s,]*")
# A bracket ends the events if the file ends after it, or goes on with a key that no event has.
_EVENTS_END = re.compile(rb'\]\s*(?:\Z|\}\s*\Z|,\s*"(?!(?:ts|dur|pid|tid|name|Ev Idx|Input [^"]*)")[^"]*"\s*:)')
# The position of a fault can only be had from the text of msgspec's error.
_FAULT_OFFSET = re.compile(r"\(byte (\d+)\)")
_DECODE_ERRORS = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)


@contextlib.contextmanager
def open_trace(path: str, progress: OnBytesRead | None = None) -> Iterator["EventStream"]:
    """Open a Chrome trace. Any ProfilerError that is raised while it is open gets the path put before its message."""
    try:
        with open_bytes(path) as file:
            yield EventStream(file, progress)
    except ProfilerError as error:
        raise ProfilerError(f"{path}: {error}") from None


def base_time_ns(metadata: dict[str, Any]) -> int:
    """Return the Unix time that a trace's timestamps count from, or 0 if it gives no plausible one."""
    base_ns = metadata.get("baseTimeNanoseconds")
    if type(base_ns) is int and 0 <= base_ns < _MAX_BASE_TIME_NS:
        return base_ns
    return 0


class EventStream:
    """The events of a Chrome trace, which can be read once from beginning to end.

    `metadata` holds the keys that come before the events at once, and those after them when `batches` is exhausted.
    """

    def __init__(self, file: BinaryIO, progress: OnBytesRead | None = None) -> None:
        """Read up to the first event. Raises ProfilerError if the file has no list of events."""
        self.damage = Damage()
        self.metadata: dict[str, Any] = {}
        self._file = file
        self._blocks = text_blocks(file, self.damage, progress)
        self._text = b""
        """The part of the file that is in memory."""
        self._position = 0
        """The index in `_text` up to which it has been decoded."""
        self._is_finished = False

        events_start = self._find_events_start()
        self._position = events_start.end()
        self._is_bare_list = not events_start[0].startswith(b'"')
        if not self._is_bare_list:
            # A stand-in for the events makes the text before them a whole object.
            self._add_metadata(self._text[: events_start.start()] + b'"traceEvents":0}')

    @property
    def file_position(self) -> int:
        """How many bytes of the file have been read, before unpacking."""
        return self._file.tell()

    @property
    def offset(self) -> int:
        """Where the next event begins, in the text that the file expands to."""
        return self.damage.bytes_read - self._buffered_bytes

    def batches(self, decode: Callable[[bytes], Batch]) -> Iterator[Batch]:
        """Call `decode` on one JSON array of events after another, and yield its results.

        If an array is not valid, `decode` must raise one of msgspec's errors.
        """
        while not self._is_finished:
            if self._buffered_bytes < _MIN_BUFFERED_BYTES:
                self._read_more()
            self._position = _SPACE_AND_COMMAS.match(self._text, self._position).end()  # type: ignore[union-attr]
            # Each of these returns a list with one batch or with none, since a batch itself may be any value.
            yield from self._decode_in_bulk(decode) or self._decode_one_event(decode)

    @property
    def _buffered_bytes(self) -> int:
        """How much text has been read and not yet decoded."""
        return len(self._text) - self._position

    def _read_more(self, at_least: int = 0) -> bool:
        """Read more text, and drop what has been decoded. Return False, and change nothing, at the end of the file."""
        blocks = []
        size = 0
        for block in self._blocks:
            blocks.append(block)
            size += len(block)
            if size >= max(at_least, _MIN_BUFFERED_BYTES):
                break
        if not size:
            return False
        self._text = b"".join([memoryview(self._text)[self._position :], *blocks])
        self._position = 0
        return True

    def _find_events_start(self) -> re.Match[bytes]:
        while True:
            if events_start := _EVENTS_START.search(self._text):
                return events_start
            if len(self._text) > _MAX_METADATA_BYTES:
                raise ProfilerError(
                    f'It has no "traceEvents" list within the limit of {_MAX_METADATA_BYTES >> 20} MiB of metadata. '
                    "Give a Chrome trace from torch.profiler, with less metadata."
                )
            # The text is doubled each time, since each search begins at its start again.
            if self._read_more(len(self._text)):
                continue
            if not self._text.strip():
                raise ProfilerError("The file is empty, or cut before its first byte of trace. Capture it again.")
            raise ProfilerError(
                'It is not a PyTorch trace: it has no "traceEvents" list. Give a Chrome trace from torch.profiler.'
            )

    def _decode_in_bulk(self, decode: Callable[[bytes], Batch]) -> list[Batch]:
        """Decode the events in memory up to their last boundary, or else up to the last one before a fault."""
        limit = len(self._text)
        while comma := self._last_boundary(limit):
            try:
                batch = decode(b"".join((b"[", memoryview(self._text)[self._position : comma], b"]")))
            except _DECODE_ERRORS as error:
                if fault_offset := _FAULT_OFFSET.search(str(error)):
                    limit = min(self._position + int(fault_offset[1]), comma)
                else:
                    # The error does not say where the fault is, so the first half is tried.
                    limit = (self._position + comma) // 2
            else:
                self._position = comma + 1
                return [batch]
        return []

    def _last_boundary(self, limit: int) -> int | None:
        """Return the index of the last comma before `limit` that seems to stand between two events."""
        search_bytes = _FIRST_SEARCH_BYTES
        while True:
            start = max(limit - search_bytes, self._position)
            commas = [boundary.start(1) for boundary in _BOUNDARY.finditer(self._text, start, limit)]
            if commas:
                return commas[-1]
            if start == self._position:
                return None
            search_bytes *= _SEARCH_GROWTH

    def _decode_one_event(self, decode: Callable[[bytes], Batch]) -> list[Batch]:
        """Repair and decode the next event. Failing that, read more text, skip the event, or finish the stream."""
        parser = ForgivingParser(self._text, self._position)
        try:
            if parser.peek() == b"]" and self._finish_at_bracket():
                return []
            if parser.peek() != b"{":
                raise Unrepairable
            batch = decode(encode([parser.parse_value()]))
        except Unrepairable as failure:
            # Whether a quote ends a string depends on what follows it, which may not have been read yet.
            is_near_end = len(self._text) - parser.position < _LOOKAHEAD_BYTES
            if isinstance(failure, OutOfText) or is_near_end:
                self._read_rest_of_event()
            else:
                self._skip_event()
            return []
        except _DECODE_ERRORS:
            self._skip_event()
            return []
        self._position = parser.position
        self.damage.repairs.update(parser.repairs)
        return [batch]

    def _read_rest_of_event(self) -> None:
        """Double the text in memory, for another try at the event. Skip it if it is too long or the file has ended."""
        if self._buffered_bytes > _MAX_EVENT_BYTES:
            self.damage.limits.add(f"{_MAX_EVENT_BYTES >> 20} MiB for one event")
            self._skip_event()
        elif not self._read_more(self._buffered_bytes):
            self._skip_event()

    def _skip_event(self) -> None:
        """Go on at the next thing that looks like an event, or like the end of the events."""
        resumption = self._find_resumption()
        if resumption is None:
            self._is_finished = True
            # A bare list may end after a whole event without its closing bracket.
            if not self._is_bare_list or self._buffered_bytes > 0:
                self.damage.is_cut = True
            return
        self.damage.repairs["dropped_events"] += 1
        self.damage.bytes_skipped += resumption.start() - self._position
        self._position = resumption.start()
        if resumption[0].startswith(b"]"):
            self._finish_at_bracket()

    def _find_resumption(self) -> re.Match[bytes] | None:
        """Read on until the start of another event is in memory. If there is none, look for the end of the events."""
        while True:
            if event_start := _EVENT_START.search(self._text, self._position + 1):
                return event_start
            # One block is kept, since it may hold the first bytes of an event, or the end of the events.
            keep_from = max(len(self._text) - BLOCK_BYTES, self._position)
            self.damage.bytes_skipped += keep_from - self._position
            self._position = keep_from
            if not self._read_more():
                return _EVENTS_END.search(self._text, self._position)

    def _finish_at_bracket(self) -> bool:
        """Read the metadata after the bracket at the position. Return False if it is a stray one among the events."""
        if not _EVENTS_END.match(self._text, self._position) and _EVENT_START.search(self._text, self._position):
            return False
        while self._buffered_bytes < _MAX_METADATA_BYTES:
            if not self._read_more(_MAX_METADATA_BYTES):
                break
        if not self._is_bare_list:
            self._add_metadata(b'{"traceEvents":0' + self._text[self._position + 1 :])
        self._is_finished = True
        return True

    def _add_metadata(self, text: bytes) -> None:
        try:
            members = msgspec.json.decode(text, type=dict[str, Any])
        except _DECODE_ERRORS:
            members = self._salvage_metadata(text)
        members.pop("traceEvents", None)
        self.metadata.update(members)

    def _salvage_metadata(self, text: bytes) -> dict[str, Any]:
        """Return as much as can be read of an object that is not valid JSON."""
        members: dict[str, Any] = {}
        parser = ForgivingParser(text, max(text.find(b"{"), 0))
        try:
            parser.parse_object(members)
        except Unrepairable:
            parser.repairs["unreadable_metadata"] += 1
            for key in _ESSENTIAL_METADATA:
                if key_match := re.search(b'"%s"\\s*:' % key.encode(), text):
                    with contextlib.suppress(Unrepairable):
                        members[key] = ForgivingParser(text, key_match.end()).parse_value()
        self.damage.repairs.update(parser.repairs)
        # The round trip turns the parser's Decimals into floats.
        return dict(json.loads(encode(members)))
