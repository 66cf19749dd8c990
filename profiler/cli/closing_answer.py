"""The brief answer that `profiler run` prints when its job ends.

This is no subcommand. The launcher calls `main` in a process of its own, since the job does not load the analysis.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

from profiler.analysis.loading.collect import analyse, collect_summary
from profiler.analysis.summary import CaptureSummary, Summary
from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.common.units import ranks_label
from profiler.records.control import JobChannel
from profiler.report import brief, console
from profiler.storage import file_systems
from profiler.storage.layout import MONITOR_FOLDER

# Other ranks may still be publishing their traces, and are given this long.
_MAX_WAIT_SECONDS = 10
_POLL_SECONDS = 0.5
# The job may have ended in the middle of its latest capture, so the one before is read too.
_CAPTURES_READ = 2


def main(argument: str) -> None:
    """Print the answer to standard error. `argument` is the save_path, the control folder and the run, as JSON."""
    save_path, control_folder, run = json.loads(argument)
    with contextlib.suppress(KeyboardInterrupt):
        summary = _summarise_when_published(save_path, Path(control_folder), run)
        screen = console.new_console(sys.stderr)
        screen.print()
        brief.render(summary, screen)


def summarise_run(save_path: str, run: str) -> Summary:
    """Return one capture and the monitor's records of a run. The save_path's earlier runs, maybe many, are not read."""
    summary = Summary(captures=[])
    with contextlib.suppress(OSError, ProfilerError):
        captures = _latest_captures(save_path, run)
        whole = [capture for capture in captures if not any(rank.partial for rank in capture.ranks)]
        summary.captures = (whole or captures)[-1:]
    with contextlib.suppress(OSError, ProfilerError):
        summary = collect_summary(f"{save_path}/{MONITOR_FOLDER}/{run}", known_captures=summary.captures)
    return summary


def _latest_captures(save_path: str, run: str) -> list[CaptureSummary]:
    names = [name for name in file_systems.list_names(save_path) if name.startswith(f"{run}_")]
    # A name ends in its step, so a longer one is a later one.
    names.sort(key=lambda name: (len(name), name))
    captures = []
    for name in names[-_CAPTURES_READ:]:
        captures += analyse(f"{save_path}/{name}", processes=1).captures
    return captures


def _summarise_when_published(save_path: str, control_folder: Path, run: str) -> Summary:
    """Summarise the run again and again, until no more traces can come or the time is up."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    summary = summarise_run(save_path, run)
    ranks = _awaited_ranks(summary, control_folder, run)
    if ranks:
        log.info("Waiting up to %d s for the trace of %s.", _MAX_WAIT_SECONDS, ranks_label(ranks).lower())
    if not any(capture.missing_ranks or capture.unreadable for capture in summary.captures):
        return summary
    while _awaited_ranks(summary, control_folder, run) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        summary = summarise_run(save_path, run)
    # A rank's last status comes after its traces, so one more reading follows it.
    return summarise_run(save_path, run)


def _awaited_ranks(summary: Summary, control_folder: Path, run: str) -> list[int]:
    """Return the ranks whose traces can still come. A rank that writes to another host's disk has no status here."""
    missing: set[int] = set()
    for capture in summary.captures:
        missing.update(capture.missing_ranks)
        missing.update(trace.rank for trace in capture.unreadable if trace.rank is not None)
    if not missing:
        return []
    statuses = JobChannel(control_folder, run).read_statuses()
    if not statuses:
        # Without the monitor no rank leaves a status, and so nothing is known of them.
        return sorted(missing)
    return sorted(rank for rank in missing if rank in statuses and statuses[rank].alive)
