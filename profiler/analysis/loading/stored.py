"""A rank's summary on disk: written once on the rank's own node, and read in place of its trace."""

import os

import msgspec

from profiler import __version__
from profiler.analysis.rank.summarise import summarise_rank
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import SCHEMA_VERSION, Unreadable
from profiler.common.errors import ProfilerError, describe
from profiler.common.units import printable
from profiler.storage import file_systems
from profiler.storage.layout import rank_in_name
from profiler.trace.formats import OnBytesRead, read_trace

_MAX_BYTES = 512 << 20
Result = RankSummary | Unreadable


class StoredSummary(msgspec.Struct, kw_only=True):
    format_version: int = SCHEMA_VERSION
    written_by: str = __version__
    trace_bytes: int
    summary: RankSummary


def summarise_file(trace: str, progress: OnBytesRead | None = None, on_two_cores: bool = False) -> Result:
    try:
        return summarise_rank(read_trace(trace, progress, on_two_cores), printable(trace))
    except (ProfilerError, OSError, MemoryError) as error:
        return unreadable(trace, describe(error))


def unreadable(trace: str, error: str) -> Unreadable:
    return Unreadable(rank_in_name(trace), printable(trace), printable(error))


def save_summary(path: str, summary: RankSummary, trace_bytes: int) -> None:
    file_systems.write_bytes(path, msgspec.json.encode(StoredSummary(trace_bytes=trace_bytes, summary=summary)))


def read_stored_summary(path: str, trace: str | None = None) -> RankSummary | None:
    """None if it is damaged, or if `trace` has changed or this release would analyse it differently."""
    try:
        stored = msgspec.json.decode(file_systems.read_bytes(path, _MAX_BYTES), type=StoredSummary)
        if stored.format_version > SCHEMA_VERSION:
            return None
        if trace is None:
            # It names the place where its trace was written, and the folder may have been copied since.
            name = stored.summary.trace.rpartition("/")[2]
            stored.summary.trace = printable(f"{os.path.dirname(os.path.dirname(path))}/{name}")
            return stored.summary
        if stored.written_by == __version__ and stored.trace_bytes == file_systems.file_size(trace):
            stored.summary.trace = printable(trace)
            return stored.summary
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        pass
    return None
