"""One reader for each format. Each gives Kineto's events, from which the table and a merged trace are built."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from profiler.trace.formats.chrome.source import Damage
    from profiler.trace.table import EventTable

OnBytesRead = Callable[[int], None]
T = TypeVar("T")


class Events(Protocol):
    metadata: dict[str, Any]
    damage: "Damage"

    def batches(self, decode: Callable[[bytes], T]) -> Iterator[T]:
        """`decode` is given JSON arrays of events."""


@contextlib.contextmanager
def open_events(path: str, progress: OnBytesRead | None = None) -> Iterator[Events]:
    """A reader is imported on first use, since publishing needs none."""
    from profiler.common.errors import ProfilerError
    from profiler.storage.file_kinds import FileKind, kind_of_file, split_part
    from profiler.trace.formats.chrome.stream import open_trace

    file, part = split_part(path)
    opened: contextlib.AbstractContextManager[Events]
    try:
        kind = kind_of_file(file)
        if kind in (FileKind.SNAPSHOT, FileKind.FLIGHT_DUMP):
            raise ProfilerError("It has no timeline. Give a trace.")
    except ProfilerError as error:
        raise ProfilerError(f"{path}: {error}") from None
    if kind == FileKind.NSIGHT:
        from profiler.trace.formats.nsight import open_nsight

        opened = open_nsight(file, part)
    elif kind == FileKind.ASCEND:
        from profiler.trace.formats.ascend import open_ascend

        opened = open_ascend(file, progress)
    else:
        opened = open_trace(file, progress)
    with opened as events:
        yield events


def read_trace(path: str, progress: OnBytesRead | None = None, on_two_cores: bool = False) -> "EventTable":
    from profiler.trace.formats.chrome.halves import can_read_in_halves, read_in_halves
    from profiler.trace.formats.chrome.reader import build_table
    from profiler.trace.formats.chrome.stream import EventStream

    with open_events(path, progress) as events:
        if on_two_cores and isinstance(events, EventStream) and can_read_in_halves(path):
            return read_in_halves(path, events)
        return build_table(events)
