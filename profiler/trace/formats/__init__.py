"""One reader for each format. Analysis reads every recording through `read_trace`."""

from profiler.trace.formats.chrome.reader import read_chrome_trace
from profiler.trace.table import EventTable, OnBytesRead


def read_trace(path: str, progress: OnBytesRead | None = None) -> EventTable:
    """Chrome's is the only format so far."""
    return read_chrome_trace(path, progress)
