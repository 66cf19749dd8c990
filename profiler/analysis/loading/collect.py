"""From a path to its Summary: find the files, summarise each rank, and combine them."""

import contextlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from pathlib import Path

from profiler.analysis.combine import weigh_by_run
from profiler.analysis.loading.captures import captures_in
from profiler.analysis.loading.flight_dumps import runs_of_dumps
from profiler.analysis.loading.jobs import Member, answers_by_role, judge_job, says_more
from profiler.analysis.loading.stored import Result, read_stored_summary, summarise_file
from profiler.analysis.monitored_run import summarise_run
from profiler.analysis.pace import pace_of_run
from profiler.analysis.states import ALIVE, State, state_of_rank, state_of_run
from profiler.analysis.summary import CaptureSummary, Job, MonitoredRun, Summary
from profiler.analysis.wall_clock import AttemptTimes, account_for, join_attempts, may_be_resumed, times_of_attempt
from profiler.common.errors import ProfilerError, describe
from profiler.common.units import printable
from profiler.common.urls import is_url
from profiler.records.attempt import Launch
from profiler.records.control import JobChannel
from profiler.records.jobs import group_runs
from profiler.records.monitor_record import MonitorRecord, SlowStep, read_monitor_record
from profiler.records.script import read_scripts
from profiler.storage import file_systems
from profiler.storage.discovery import TraceFolder, discover, orphaned_summaries, summary_beside
from profiler.storage.file_systems import split_member
from profiler.storage.layout import first_record_beside

_MIN_PARALLEL_BYTES = 4_000_000
"""Below this many bytes on disk, starting processes takes longer than the work."""
_MAX_LISTED_ERRORS = 3
_SAVE_PATH_DEPTH = 3
"""A record lies at save_path/monitor/RUN/RANK/FILE, so its save_path is this one of its parents."""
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
    """Do the work of `analyse`, and report its progress."""
    place = file_systems.absolute(path)
    _require_existing(place)
    files = discover(place)
    results = summarise_traces(files.folders, processes, scheduler, progress)
    captures = list(captures_in(files.folders, results))
    warnings = [printable(refusal) for refusal in files.refused]
    runs, job = monitored_runs(files.monitor_records, warnings, captures)
    _weigh_lone_captures_of_cycles(captures, {run.name for run in runs})
    runs += runs_of_dumps(files.flight_dumps, place, warnings)
    if not runs and not any(capture.ranks for capture in captures):
        errors = [trace.error for capture in captures for trace in capture.unreadable] + warnings
        raise ProfilerError(" ".join(errors[:_MAX_LISTED_ERRORS]) or _nothing_found(place))

    is_one_file = [folder.traces for folder in files.folders] == [[place]]
    if is_one_file and captures[0].missing_ranks:
        # Only this file was asked for, so the other ranks are not missing. The first warning says that they are.
        del captures[0].warnings[0]
        captures[0].missing_ranks = []
    return summary_of(captures, runs, job, warnings)


def _weigh_lone_captures_of_cycles(captures: list[CaptureSummary], known_runs: set[str]) -> None:
    """Weigh a capture that was asked for without its run, if the run's steps form a cycle of which it has only a part.

    Any other such capture keeps its own step time, so that two of one run can be compared.
    """
    for capture in captures:
        first = capture.ranks[0] if capture.ranks else None
        if first is None or first.run is None or first.run in known_runs:
            continue
        with contextlib.suppress(OSError, ProfilerError):
            record = read_monitor_record(first_record_beside(first.trace))
            if record.cycle and record.cycle.count:
                weigh_by_run(capture, pace_of_run([record]))


def summary_of(
    captures: list[CaptureSummary], runs: list[MonitoredRun], job: Job | None, warnings: list[str]
) -> Summary:
    """Put the answers together. The wall clock of a job of several processes is that of its most important run."""
    summary = Summary(
        warnings=warnings,
        wall_clock=next((run.wall_clock for run in reversed(runs) if run.wall_clock), None),
        captures=captures,
        runs=runs,
        slow_steps=[slow for run in runs for slow in _slow_steps_of(run)],
        job=job,
    )
    if job:
        summary.wall_clock = answers_by_role(summary)[0].wall_clock or summary.wall_clock
    return summary


def _require_existing(place: str) -> None:
    archive_and_member = split_member(place)
    file = archive_and_member[0] if archive_and_member else place
    if not is_url(place) and not os.path.exists(file):
        raise ProfilerError(f"{place} does not exist. Give a trace file, a capture folder or a save_path.")


def _nothing_found(place: str) -> str:
    to_check = "the job reached its window"
    if is_url(place):
        to_check = f"its server is up and {to_check}"
    return f"No traces or monitor records in {place}. Give the job's save_path, and check that {to_check}."


def _slow_steps_of(run: MonitoredRun) -> list[SlowStep]:
    slow_steps = [slow for rank in run.ranks for slow in rank.slow_steps]
    return sorted(slow_steps, key=lambda slow: (slow.step, slow.rank))


def summarise_traces(
    folders: list[TraceFolder],
    processes: int | None = None,
    scheduler: str | None = None,
    progress: OnFractionDone | None = None,
) -> dict[str, Result]:
    """Return each trace's summary by its path. A trace is only read if it has no stored summary that still holds."""
    results = _stored_summaries(folders)
    sizes = {trace: _weight(trace) for folder in folders for trace in folder.traces if trace not in results}
    total_bytes = sum(sizes.values())
    finished_bytes = 0

    def report(bytes_within_file: int = 0) -> None:
        if progress:
            progress((finished_bytes + bytes_within_file) / total_bytes)

    def on_done(trace: str, result: Result) -> None:
        nonlocal finished_bytes
        results[trace] = result
        finished_bytes += sizes[trace]
        report()

    wants_processes = processes != 1 and (processes or total_bytes > _MIN_PARALLEL_BYTES)
    if sizes and (scheduler or (len(sizes) > 1 and wants_processes)):
        from profiler.analysis.loading import parallel

        largest_first = sorted(sizes, key=lambda trace: -sizes[trace])
        if scheduler:
            parallel.on_dask(largest_first, scheduler, on_done)
        else:
            parallel.on_processes(largest_first, processes, on_done)
    else:
        # A process that has torch may be a job, which must not be forked.
        may_fork = processes != 1 and "torch" not in sys.modules
        for trace in sizes:
            on_done(trace, summarise_file(trace, report, on_two_cores=may_fork))
    return results


def _stored_summaries(folders: list[TraceFolder]) -> dict[str, Result]:
    """Return the summaries that still hold by their trace's path, and those whose trace is gone by their own."""
    results: dict[str, Result] = {}
    for folder in folders:
        stored = set(folder.summaries)
        for trace in folder.traces:
            path = summary_beside(trace)
            if path in stored and (summary := read_stored_summary(path, trace)):
                results[trace] = summary
        for path in orphaned_summaries(folder):
            if summary := read_stored_summary(path):
                results[path] = summary
    return results


def _weight(trace: str) -> int:
    """Return a trace's size for the progress bar. It is never 0, not even where the file cannot be read."""
    with contextlib.suppress(OSError):
        return 1 + file_systems.file_size(trace)
    return 1


def monitored_runs(
    paths: list[str], warnings: list[str], captures: Sequence[CaptureSummary] = (), control: Path | None = None
) -> tuple[list[MonitoredRun], Job | None]:
    """Summarise the runs of these monitor records, oldest first, and the latest job if it has several processes.

    A record that is damaged adds to `warnings`. The control folder is looked for in the save_path, unless it is given.
    """
    records_by_run: defaultdict[str, list[MonitorRecord]] = defaultdict(list)
    path_of_run: dict[str, str] = {}
    damaged_runs = set()
    for path in paths:
        try:
            record = read_monitor_record(path)
        except (ProfilerError, OSError) as error:
            warnings.append(printable(describe(error)))
            damaged_runs.add(printable(os.path.basename(os.path.dirname(os.path.dirname(path)))))
        else:
            records_by_run[record.run].append(record)
            path_of_run.setdefault(record.run, path)
    unreadable_runs = sorted(damaged_runs - records_by_run.keys())

    states_by_run = {}
    attempts_by_save_path: defaultdict[Path, list[AttemptTimes]] = defaultdict(list)
    for name, records in records_by_run.items():
        states_by_run[name] = _states_of_ranks(records, path_of_run[name])
        if attempt := times_of_attempt(name, state_of_run(states_by_run[name].values(), records), records):
            attempts_by_save_path[_save_path_of(path_of_run[name])].append(attempt)
    jobs_by_save_path = [join_attempts(attempts, unreadable_runs) for attempts in attempts_by_save_path.values()]
    wall_clocks = {job[-1].run: account_for(job, unreadable_runs) for job in chain(*jobs_by_save_path)}

    runs = {}
    for name, records in records_by_run.items():
        own_captures = [capture for capture in captures if capture.ranks and capture.ranks[0].run == name]
        for capture in own_captures:
            weigh_by_run(capture, pace_of_run(records))
        runs[name] = summarise_run(name, records, states_by_run[name], wall_clocks.get(name), own_captures)
        runs[name].role = _launch_of(records).role
    for earlier, later in chain(*map(pairwise, jobs_by_save_path)):
        if may_be_resumed(earlier[-1], later[0]):
            runs[later[-1].run].warnings.append(
                f"It is counted as a new job. If it resumes {earlier[-1].run}, call start(step=...) with the "
                "checkpoint's step."
            )
    # A run's name has the local time of its host, so it only decides between records that have no time.
    ordered = sorted(runs.values(), key=lambda run: (run.began_at, run.name))
    if not ordered:
        return [], None
    control = control or _control_folder_of(path_of_run[ordered[-1].name])
    return ordered, _latest_job(ordered, records_by_run, control)


def _latest_job(
    runs: list[MonitoredRun], records_by_run: dict[str, list[MonitorRecord]], control: Path | None
) -> Job | None:
    """Return the job of the latest run, unless that run says all there is to say."""
    scripts_by_run = {run.name: _script_ids(records_by_run[run.name]) for run in runs}
    names = set(group_runs(scripts_by_run)[-1])
    members = [_as_member(run, records_by_run[run.name]) for run in runs if run.name in names]
    script_ids = {script_id for name in names for script_id in scripts_by_run[name]}
    scripts = read_scripts(control, script_ids) if control else []
    if len(members) == 1 and not scripts:
        return None
    job = judge_job(members, scripts)
    return job if says_more(job, members) else None


def _as_member(run: MonitoredRun, records: list[MonitorRecord]) -> Member:
    launch = _launch_of(records)
    has_stepped = launch.is_helper or any(record.spent and record.step > record.spent.first_step for record in records)
    return Member(
        run.name, launch, run.state, run.verdict, run.findings, records, len(records), has_stepped, run.stands_still
    )


def _launch_of(records: list[MonitorRecord]) -> Launch:
    """Return the launch of the first rank that has one."""
    by_rank = sorted(records, key=lambda record: record.rank)
    return next((record.spent.launch for record in by_rank if record.spent), Launch())


def _script_ids(records: list[MonitorRecord]) -> set[str]:
    return {record.spent.launch.script_id for record in records if record.spent and record.spent.launch.script_id}


def _save_path_of(record_path: str) -> Path:
    folders = Path(record_path).parents
    return folders[min(_SAVE_PATH_DEPTH, len(folders) - 1)]


def _control_folder_of(record_path: str) -> Path | None:
    """Return where the control folder is by default, if that is on a local disk."""
    return None if is_url(record_path) else _save_path_of(record_path) / "control"


def _states_of_ranks(records: list[MonitorRecord], record_path: str) -> dict[int, State]:
    """Return each rank's state. Statuses are written more often than records, so they show a silent rank sooner."""
    states = {record.rank: state_of_rank(record, None, time.time()) for record in records}
    control = _control_folder_of(record_path)
    if control is None or not any(state in ALIVE for state in states.values()):
        return states
    channel = JobChannel(control, records[0].run)
    statuses = channel.read_statuses() if channel.statuses.is_dir() else {}
    for record in records:
        if record.rank in statuses and state_of_rank(record, statuses[record.rank], None) == "silent":
            states[record.rank] = "silent"
    return states
