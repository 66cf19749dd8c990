"""One reader for each format. All that reads a recording goes through `read_trace`."""

from profiler.trace.formats.chrome.reader import read_trace

__all__ = ["read_trace"]
