"""A rank's summary on disk. It is written once, on the rank's own host, and read in place of its trace."""

import os

import msgspec

from profiler import __version__
from profiler.analysis.loading.migrations import upgrade_rank_summary
from profiler.analysis.rank.summarise import summarise_rank
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import Unreadable
from profiler.common.errors import ProfilerError, describe
from profiler.common.units import printable
from profiler.storage import file_systems
from profiler.storage.layout import rank_in_name
from profiler.trace.formats import OnBytesRead, read_trace

FORMAT_VERSION = 2
_MAX_BYTES = 512 << 20
Result = RankSummary | Unreadable


class StoredSummary(msgspec.Struct, kw_only=True):
    format_version: int = 1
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
    file_systems.write_bytes(
        path,
        msgspec.json.encode(StoredSummary(format_version=FORMAT_VERSION, trace_bytes=trace_bytes, summary=summary)),
    )


def read_stored_summary(path: str, trace: str | None = None) -> RankSummary | None:
    """Return the summary, or None if it is damaged or of a later format.

    Where its `trace` is given, also return None if that has changed, or if this release would analyse it differently.
    """
    try:
        stored = msgspec.json.decode(file_systems.read_bytes(path, _MAX_BYTES), type=StoredSummary)
        if stored.format_version > FORMAT_VERSION or (trace is not None and _is_outdated(stored, trace)):
            return None
        summary = stored.summary
        if stored.format_version == 1:
            upgrade_rank_summary(summary)
        if summary.skeleton is None:
            return None
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None
    if trace is None:
        # The summary names the place where its trace was written, and the folder may have been copied since.
        capture_folder = os.path.dirname(os.path.dirname(path))
        trace = f"{capture_folder}/{summary.trace.rpartition('/')[2]}"
    summary.trace = printable(trace)
    return summary


def _is_outdated(stored: StoredSummary, trace: str) -> bool:
    return stored.written_by != __version__ or stored.trace_bytes != file_systems.file_size(trace)
