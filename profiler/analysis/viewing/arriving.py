"""A capture whose files are still coming has no verdict yet: a rank that is missing would pass for slow transfer."""

from msgspec.structs import replace

from profiler.analysis.summary import CaptureSummary
from profiler.figures import ranks_label
from profiler.store.layout import MANIFEST_SUFFIX

# For how long after a folder's last change a file may be growing, and one of our workers may be publishing.
GROWING_SECONDS, PUBLISHING_SECONDS = 5, 300


def while_arriving(capture: CaptureSummary, quiet_seconds: float) -> CaptureSummary:
    """The capture as it is, unless it looks unfinished and its folder has changed of late."""
    coming: list[int | None] = []
    if quiet_seconds < PUBLISHING_SECONDS:
        coming += [bad.rank for bad in capture.unreadable if bad.trace.endswith(MANIFEST_SUFFIX)]
        coming += capture.missing_ranks * any(rank.run for rank in capture.ranks)
    if quiet_seconds < GROWING_SECONDS:
        coming += [bad.rank for bad in capture.unreadable] + [rank.rank for rank in capture.ranks if rank.is_cut]
    if not coming:
        return capture
    numbers = sorted({rank for rank in coming if rank is not None})
    who = f"{ranks_label(numbers)} {'is' if len(numbers) == 1 else 'are'}" if numbers else "A trace is"
    return replace(
        capture,
        verdict=f"{who} still being written. The answer follows when all traces are here.",
        warnings=[f"{who} still being written."],
        unreadable=[bad for bad in capture.unreadable if bad.rank not in coming],
        findings=[],
        critical_path=[],
        notes=[],
        not_checked=[],
        best_step_us=None,
    )
