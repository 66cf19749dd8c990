"""From a path to its Summary: find the files, summarise each rank, and combine them."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from profiler.analysis.captured_runs import add_captures_to_runs
from profiler.analysis.loading.captures import captures_in
from profiler.analysis.loading.flight_dumps import runs_of_dumps
from profiler.analysis.loading.stored import Result, read_stored_summary, summarise_file
from profiler.analysis.monitored_run import add_wall_clock, summarise_run
from profiler.analysis.summary import MonitoredRun, Summary
from profiler.analysis.wall_clock import account_for, join_attempts, may_be_resumed, try_of
from profiler.common.errors import ProfilerError, describe
from profiler.common.units import printable
from profiler.common.urls import is_url
from profiler.records.control import JobChannel
from profiler.records.monitor_record import MonitorRecord, read_monitor_record
from profiler.report.wording.whole_job import not_joined
from profiler.storage import file_systems
from profiler.storage.discovery import TraceFolder, discover, orphaned_summaries, summary_beside
from profiler.storage.file_systems import split_member

# Below this many bytes on disk, starting processes takes longer than the work.
_PARALLEL_BYTES = 4_000_000
OnFractionDone = Callable[[float], None]


def analyse(path: str | os.PathLike[str], *, processes: int | None = None, scheduler: str | None = None) -> Summary:
    """Summarise a recording, an archive, a capture folder or a whole save_path, local or an fsspec URL.

    Traces are read by up to `processes` local processes, or on the Dask cluster at `scheduler`.
    """
    return collect_summary(path, processes, scheduler)


def collect_summary(
    path: str | os.PathLike[str],
    processes: int | None = None,
    scheduler: str | None = None,
    progress: OnFractionDone | None = None,
) -> Summary:
    place = file_systems.absolute(path)
    if not is_url(place) and not os.path.exists((split_member(place) or (place,))[0]):
        raise ProfilerError(f"{place} does not exist. Give a trace file, a capture folder or a save_path.")
    found = discover(place)
    results = summarise_traces(found.folders, processes, scheduler, progress)
    captures, warnings = list(captures_in(found.folders, results)), list(map(printable, found.refused))
    runs = monitored_runs(found.monitor_records, warnings) + runs_of_dumps(found.flight_dumps, place, warnings)
    if not runs and not any(capture.ranks for capture in captures):
        errors = [bad.error for capture in captures for bad in capture.unreadable] + warnings
        raise ProfilerError(
            " ".join(errors[:3])
            or f"No traces or monitor records in {place}. "
            f"Give the job's save_path, and check that {'its server is up and ' * is_url(place)}the job reached its "
            "window."
        )
    if [folder.traces for folder in found.folders] == [[place]]:
        # One file was asked for, so the other ranks are not missing.
        captures[0].warnings = captures[0].warnings[bool(captures[0].missing_ranks) :]
        captures[0].missing_ranks = []
    slow_steps = [
        slow
        for run in runs
        for slow in sorted(
            (slow for rank in run.ranks for slow in rank.slow_steps), key=lambda slow: (slow.step, slow.rank)
        )
    ]
    clock = next((run.wall_clock for run in reversed(runs) if run.wall_clock), None)
    return add_captures_to_runs(
        Summary(wall_clock=clock, captures=captures, slow_steps=slow_steps, runs=runs, warnings=warnings)
    )


def summarise_traces(
    folders: list[TraceFolder],
    processes: int | None = None,
    scheduler: str | None = None,
    progress: OnFractionDone | None = None,
) -> dict[str, Result]:
    results: dict[str, Result] = {}
    sizes = {}
    for folder in folders:
        stored = set(folder.summaries)
        for trace in folder.traces:
            if summary_beside(trace) in stored and (summary := read_stored_summary(summary_beside(trace), trace)):
                results[trace] = summary
            else:
                sizes[trace] = 1
                with contextlib.suppress(OSError):
                    sizes[trace] += file_systems.file_size(trace)
        for path in orphaned_summaries(folder):
            if summary := read_stored_summary(path):
                results[path] = summary
    total, finished = sum(sizes.values()), 0

    def report(within_file: int = 0) -> None:
        if progress:
            progress((finished + within_file) / total)

    def done(trace: str, result: Result) -> None:
        nonlocal finished
        results[trace] = result
        finished += sizes[trace]
        report()

    if sizes and (scheduler or (len(sizes) > 1 and processes != 1 and (processes or total > _PARALLEL_BYTES))):
        from profiler.analysis.loading import parallel

        largest_first = sorted(sizes, key=lambda trace: -sizes[trace])
        if scheduler:
            parallel.on_dask(largest_first, scheduler, done)
        else:
            parallel.on_processes(largest_first, processes, done)
    else:
        for trace in sizes:
            # A process that has torch may be a job, which must not be forked.
            done(trace, summarise_file(trace, report, on_two_cores=processes != 1 and "torch" not in sys.modules))
    return results


def monitored_runs(paths: list[str], warnings: list[str]) -> list[MonitoredRun]:
    records: defaultdict[str, list[MonitorRecord]] = defaultdict(list)
    damaged, channels = set(), dict[str, JobChannel]()
    for path in paths:
        try:
            record = read_monitor_record(path)
            records[record.run].append(record)
            if record.run not in channels and not is_url(path) and len(above := Path(path).parents) > 3:
                channels[record.run] = JobChannel(above[3] / "control", record.run)
        except (ProfilerError, OSError) as error:
            warnings.append(printable(describe(error)))
            damaged.add(printable(os.path.basename(os.path.dirname(os.path.dirname(path)))))
    runs = {name: summarise_run(name, own, channels.get(name)) for name, own in records.items()}
    unread = sorted(damaged - records.keys())
    tries = filter(None, (try_of(name, runs[name].state, own) for name, own in records.items()))
    jobs = join_attempts(list(tries), unread)
    for attempts in jobs:
        add_wall_clock(runs[attempts[-1].run], account_for(attempts, unread))
    for before, after in pairwise(jobs):
        if may_be_resumed(before[-1], after[0]):
            runs[after[-1].run].warnings.append(not_joined(before[-1].run))
    # A run's name has the local time of its host, so it only decides between records that have no time.
    return sorted(runs.values(), key=lambda run: (run.began_at, run.name))
