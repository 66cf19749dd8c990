"""Read a large trace on two cores: a forked child takes its second half.

Both go through the file in the same batches, and the child does not decode those of the first half. Its half is only
used if both came to the same byte with nothing to repair. Otherwise the parent reads on by itself.
"""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection

from profiler.trace.formats import open_events
from profiler.trace.formats.chrome.events import decode_events
from profiler.trace.formats.chrome.reader import TableBuilder
from profiler.trace.formats.chrome.stream import EventStream
from profiler.trace.table import EventTable

_MIN_BYTES = 2_000_000
# The child also has to skip the first half, and to hand over the second.
_FIRST_HALF = 0.56


def can_read_in_halves(path: str) -> bool:
    """A fork is only safe on Linux, in a process without other threads."""
    if sys.platform != "linux" or threading.active_count() > 1 or (os.cpu_count() or 1) < 2:
        return False
    return os.path.isfile(path) and os.path.getsize(path) >= _MIN_BYTES


def read_in_halves(path: str, stream: EventStream) -> EventTable:
    middle, builder = os.path.getsize(path) * _FIRST_HALF, TableBuilder()
    batches = stream.batches(lambda text: (text, decode_events(text)))
    with _child_reading(path, middle) as child:
        for batch in batches:
            builder.add(*batch)
            if stream.file_position >= middle:
                break
        if stream.is_flawless and not builder.has_unpaired_events:
            with contextlib.suppress(EOFError, OSError):
                offset, rows, metadata, damage = child.recv()
                if offset == stream.offset:
                    builder.extend(rows)
                    stream.metadata, stream.damage = metadata, damage
                    return builder.finish(stream)
    for batch in batches:
        builder.add(*batch)
    return builder.finish(stream)


@contextlib.contextmanager
def _child_reading(path: str, middle: float) -> Iterator[Connection]:
    receiving, sending = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_read_second_half, args=(path, middle, sending))
    with receiving:
        with sending, contextlib.suppress(OSError, AssertionError):  # No process is left, or this one is a daemon.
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
        for _ in stream.batches(len):
            if stream.file_position >= middle:
                break
        offset, builder = stream.offset, TableBuilder()
        for batch in stream.batches(lambda text: (text, decode_events(text))):
            builder.add(*batch)
        if not builder.has_unpaired_events:
            parent.send((offset, builder.rows(), stream.metadata, stream.damage))
