"""One reader for each format. Analysis reads every recording through `read_trace`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from profiler.trace.table import EventTable

OnBytesRead = Callable[[int], None]


def read_trace(path: str, progress: OnBytesRead | None = None) -> "EventTable":
    """Chrome's is the only format so far. A reader is imported on first use, since publishing needs none."""
    from profiler.trace.formats.chrome.reader import read_chrome_trace

    return read_chrome_trace(path, progress)
