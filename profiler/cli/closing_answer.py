"""The brief answer that `profiler run` prints when its job ends.

This is no subcommand. The launcher calls `main` in a process of its own, since the job does not load the analysis.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

from profiler.analysis.loading.collect import analyse, monitored_runs, summary_of
from profiler.analysis.loading.jobs import latest_whole_capture
from profiler.analysis.summary import CaptureSummary, Summary
from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.common.units import ranks_label
from profiler.records.control import JobChannel
from profiler.report import brief, console, job_brief
from profiler.storage import file_systems
from profiler.storage.discovery import discover
from profiler.storage.layout import MONITOR_FOLDER

# Other ranks may still be publishing their traces, and are given this long.
_MAX_WAIT_SECONDS = 10
_POLL_SECONDS = 0.5
# The job may have ended in the middle of its latest capture, so the one before is read too.
_CAPTURES_READ = 2
# By default only the first helpers of each role are captured. A window that the user has set can add many more.
_MAX_CAPTURED_RUNS = 12


def main(argument: str) -> None:
    """Print the answer to standard error. `argument` is the save_path, the control folder and the runs, as JSON."""
    save_path, control_folder, runs = json.loads(argument)
    with contextlib.suppress(KeyboardInterrupt):
        summary = _summarise_when_published(save_path, Path(control_folder), runs)
        screen = console.new_console(sys.stderr)
        screen.print()
        if summary.job:
            job_brief.render(summary, screen)
        else:
            brief.render(summary, screen)


def summarise_runs(save_path: str, control_folder: Path, runs: list[str]) -> Summary:
    """Return a capture and the monitor's records of each run. Earlier runs, maybe many, are not read."""
    captures: list[CaptureSummary] = []
    with contextlib.suppress(OSError, ProfilerError):
        names = file_systems.list_names(save_path)
        for run in runs:
            if len(captures) < _MAX_CAPTURED_RUNS and (capture := _capture_of(save_path, names, run)):
                captures.append(capture)
    record_paths = []
    for run in runs:
        with contextlib.suppress(OSError, ProfilerError):
            record_paths += discover(f"{save_path}/{MONITOR_FOLDER}/{run}").monitor_records
    warnings: list[str] = []
    monitored, job = monitored_runs(record_paths, warnings, captures, control_folder)
    return summary_of(captures, monitored, job, warnings)


def _capture_of(save_path: str, names: list[str], run: str) -> CaptureSummary | None:
    own_names = [name for name in names if name.startswith(f"{run}_")]
    # A name ends in its step, so a longer one is a later one.
    own_names.sort(key=lambda name: (len(name), name))
    captures = []
    for name in own_names[-_CAPTURES_READ:]:
        with contextlib.suppress(OSError, ProfilerError):
            captures += analyse(f"{save_path}/{name}", processes=1).captures
    return latest_whole_capture(captures)


def _summarise_when_published(save_path: str, control_folder: Path, runs: list[str]) -> Summary:
    """Summarise the runs again and again, until no more traces can come or the time is up."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    summary = summarise_runs(save_path, control_folder, runs)
    ranks = _awaited_ranks(summary, control_folder)
    if ranks:
        log.info("Waiting up to %d s for the trace of %s.", _MAX_WAIT_SECONDS, ranks_label(ranks).lower())
    if not any(capture.missing_ranks or capture.unreadable for capture in summary.captures):
        return summary
    while _awaited_ranks(summary, control_folder) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        summary = summarise_runs(save_path, control_folder, runs)
    # A rank's last status comes after its traces, so one more reading follows it.
    return summarise_runs(save_path, control_folder, runs)


def _awaited_ranks(summary: Summary, control_folder: Path) -> list[int]:
    """Return the ranks whose traces can still come."""
    return sorted({rank for capture in summary.captures for rank in _awaited_in(capture, control_folder)})


def _awaited_in(capture: CaptureSummary, control_folder: Path) -> list[int]:
    """A rank that writes to another host's disk has no status here, and is not waited for."""
    missing = {*capture.missing_ranks, *(trace.rank for trace in capture.unreadable if trace.rank is not None)}
    if not missing:
        return []
    run = capture.ranks[0].run if capture.ranks else None
    statuses = JobChannel(control_folder, run).read_statuses() if run else {}
    if not statuses:
        # Without the monitor no rank leaves a status, and so nothing is known of them.
        return sorted(missing)
    return sorted(rank for rank in missing if rank in statuses and statuses[rank].alive)
