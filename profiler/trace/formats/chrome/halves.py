"""Read a large trace on two cores, by letting a forked child take its second half.

Both processes go through the file in the same batches, and the child does not decode those of the first half. Its half
is only used if both came to the same byte with nothing to repair. Otherwise the parent reads on by itself.
"""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from profiler.trace.formats import open_events
from profiler.trace.formats.chrome.reader import PartialTable, TableBuilder, decode_batch
from profiler.trace.formats.chrome.source import Damage
from profiler.trace.formats.chrome.stream import EventStream
from profiler.trace.table import EventTable

_MIN_FILE_BYTES = 2_000_000
"""A smaller file is read by one process."""
_PARENT_SHARE = 0.56
"""The parent reads more than half of the file, since the child also has to skip that part and to hand over its own."""


class _SecondHalf(NamedTuple):
    """What the child sends to the parent."""

    offset: int
    """The `EventStream.offset` at which the child began to decode."""
    table: PartialTable
    metadata: dict[str, Any]
    damage: Damage


def can_read_in_halves(path: str) -> bool:
    """Return whether the file is worth two cores, and a fork is safe: on Linux, in a process without other threads."""
    if sys.platform != "linux" or threading.active_count() > 1 or (os.cpu_count() or 1) < 2:
        return False
    return os.path.isfile(path) and os.path.getsize(path) >= _MIN_FILE_BYTES


def read_in_halves(path: str, stream: EventStream) -> EventTable:
    """Return the table of the trace at `path`, which `stream` has just opened."""
    middle = os.path.getsize(path) * _PARENT_SHARE
    builder = TableBuilder()
    batches = stream.batches(decode_batch)
    with _child_reading(path, middle) as child:
        for text, events in batches:
            builder.add(text, events)
            if stream.file_position >= middle:
                break
        if not stream.damage.has_faults and not builder.has_unpaired_events:
            # The pipe is closed without an answer if the child could not start, or has given up.
            with contextlib.suppress(EOFError, OSError):
                second_half: _SecondHalf = child.recv()
                if second_half.offset == stream.offset:
                    builder.extend(second_half.table)
                    stream.metadata = second_half.metadata
                    stream.damage = second_half.damage
                    return builder.finish(stream)
    for text, events in batches:
        builder.add(text, events)
    return builder.finish(stream)


@contextlib.contextmanager
def _child_reading(path: str, middle: float) -> Iterator[Connection]:
    """Start the child, and yield the pipe on which its half arrives. The child is ended on the way out."""
    receiving, sending = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_read_second_half, args=(path, middle, sending))
    with receiving:
        # The start fails if no process is left (OSError), or if this process is a daemon (AssertionError).
        with sending, contextlib.suppress(OSError, AssertionError):
            child.start()
        try:
            yield receiving
        finally:
            if child.pid:
                child.kill()
                child.join()


def _read_second_half(path: str, middle: float, parent: Connection) -> None:
    # Whatever goes wrong here, the parent meets it too, and reports it.
    with contextlib.suppress(Exception, KeyboardInterrupt), open_events(path) as stream:
        assert isinstance(stream, EventStream)
        # With `len` as the decoder, the first half is skipped at almost no cost.
        for _ in stream.batches(len):
            if stream.file_position >= middle:
                break
        offset = stream.offset
        builder = TableBuilder()
        for text, events in stream.batches(decode_batch):
            builder.add(text, events)
        if not builder.has_unpaired_events:
            parent.send(_SecondHalf(offset, builder.partial_table(), stream.metadata, stream.damage))
