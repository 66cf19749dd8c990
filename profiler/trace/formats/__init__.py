"""Open a recording in any of the formats that have a timeline, and read it into a table.

There is one reader for each format. Each gives its events in the form of Kineto, torch's tracing library, and both the
table and a merged trace are built from those. The readers are imported on first use, since the process that publishes
a trace imports this package and needs few of them.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from profiler.trace.formats.chrome.source import Damage
    from profiler.trace.table import EventTable

OnBytesRead = Callable[[int], None]
"""A function that is told how many bytes of the file have been read so far."""
Batch = TypeVar("Batch")


class Events(Protocol):
    """An open recording. Its `metadata` and `damage` are only complete once all batches have been read."""

    metadata: dict[str, Any]
    damage: "Damage"

    def batches(self, decode: Callable[[bytes], Batch]) -> Iterator[Batch]:
        """Call `decode` on one JSON array of events after another, and yield its results."""


@contextlib.contextmanager
def open_events(path: str, progress: OnBytesRead | None = None) -> Iterator[Events]:
    """Open a recording with the reader for its format. Raises ProfilerError if it has no timeline."""
    from profiler.common.errors import ProfilerError
    from profiler.storage.file_kinds import FileKind, kind_of_file, split_nsight_part
    from profiler.trace.formats.chrome.stream import open_trace

    file, part = split_nsight_part(path)
    try:
        kind = kind_of_file(file)
    except ProfilerError as error:
        raise ProfilerError(f"{path}: {error}") from None
    if kind in (FileKind.SNAPSHOT, FileKind.FLIGHT_DUMP):
        raise ProfilerError(f"{path}: It has no timeline. Give a trace.")

    reader: contextlib.AbstractContextManager[Events]
    if kind == FileKind.NSIGHT:
        from profiler.trace.formats.nsight import open_nsight

        reader = open_nsight(file, part)
    elif kind == FileKind.ASCEND:
        from profiler.trace.formats.ascend import open_ascend

        reader = open_ascend(file, progress)
    else:
        reader = open_trace(file, progress)
    with reader as events:
        yield events


def read_trace(path: str, progress: OnBytesRead | None = None, on_two_cores: bool = False) -> "EventTable":
    """Read a recording into a table. With `on_two_cores`, a forked child may read half of a large Chrome trace."""
    from profiler.trace.formats.chrome.halves import can_read_in_halves, read_in_halves
    from profiler.trace.formats.chrome.reader import build_table
    from profiler.trace.formats.chrome.stream import EventStream

    with open_events(path, progress) as events:
        if on_two_cores and isinstance(events, EventStream) and can_read_in_halves(path):
            return read_in_halves(path, events)
        return build_table(events)
