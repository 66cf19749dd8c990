"""What a running job's control folder and monitor records say of it now, for `profiler status`."""

import contextlib
import glob
import os
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from profiler.analysis.findings.hangs import how_it_ended
from profiler.analysis.findings.wording import sentences
from profiler.analysis.lines import Lines
from profiler.analysis.loading.jobs import Member, judge_job, main_finding, says_more
from profiler.analysis.monitored_run import judge_run
from profiler.analysis.pace import pace_of_run
from profiler.analysis.states import ALIVE, WELL, State, state_of_rank, state_of_run
from profiler.analysis.summary import Finding, MonitoredRun, RequestLatency, WallClock
from profiler.analysis.wall_clock import account_for, times_of_attempt
from profiler.common.errors import ProfilerError, describe
from profiler.common.ranks import parse_ranks
from profiler.common.stacks import Location
from profiler.common.units import long_time, printable, ranks_label
from profiler.records.control import JobChannel, SeenStatus
from profiler.records.jobs import ListedJob
from profiler.records.monitor_record import MonitorRecord, read_monitor_record
from profiler.storage.file_systems import read_bytes
from profiler.storage.layout import CAPTURE_NAME, CAPTURE_SUMMARY, META_FOLDER, MONITOR_FOLDER, MONITOR_SUFFIX

_MAX_SUMMARY_BYTES = 64 << 20


class RankStatus(Struct, kw_only=True):
    rank: int
    state: State
    capture: str | None = None
    """`idle`, `armed`, `warming up`, `recording` or `publishing`, while the rank runs."""
    where: str | None = None
    """Its line, while it starts or is in a long step."""
    location: Location | None = None
    age_seconds: float | None = None
    host: str | None = None
    pid: int | None = None
    step: int | None = None
    steps_per_second: float | None = None
    last_error: str | None = None
    cause: str | None = None
    """Why it does not run."""
    run: str = ""
    role: str = ""


@dataclass
class JobStatus:
    job: str
    state: State
    verdict: str = ""
    ranks: list[RankStatus] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    wall_clock: WallClock | None = None
    """Of this attempt alone."""
    mfu: float | None = None
    records: list[MonitorRecord] = field(default_factory=list)
    has_unreadable_record: bool = False
    """That rank may be the slow one, so the job cannot be called well."""
    requests: RequestLatency | None = None
    lines: Lines = field(default_factory=Lines)
    stands_still: bool = False
    role: str = ""
    runs: list["JobStatus"] = field(default_factory=list)
    """Of a job of several processes, the status of each run. The fields above then cover them all."""

    @property
    def is_well(self) -> bool:
        return self.state in WELL and not any(finding.id == "straggler" for finding in self.findings)


class _CaptureRate(Struct):
    step_us: float
    unrecorded_step_us: float | None = None
    mfu: float | None = None


class _StoredRates(Struct):
    """The little that a status needs of a capture's stored answer."""

    captures: list[_CaptureRate]


def read_whole_status(job: ListedJob) -> JobStatus:
    """Return the one status of all of a job's processes."""
    # The script is read first. Once it has ended, so have the helpers that it has waited for.
    scripts = job.scripts()
    runs = []
    members = []
    for channel in sorted(job.channels, key=lambda channel: channel.run):
        launch = job.launch_of(channel)
        run = read_job_status(channel)
        run.role = launch.role or next((record.spent.launch.role for record in run.records if record.spent), "")
        for rank in run.ranks:
            rank.run = run.job
            rank.role = run.role
        has_stepped = launch.is_helper or any(rank.step for rank in run.ranks)
        runs.append(run)
        members.append(
            Member(
                run.job,
                launch,
                run.state,
                run.verdict,
                run.findings,
                run.records,
                len(run.ranks),
                has_stepped,
                run.stands_still,
            )
        )
    if len(runs) == 1 and not scripts:
        return runs[0]
    judged = judge_job(members, scripts)
    if not says_more(judged, members):
        return runs[0]

    status = JobStatus(judged.name, judged.state, judged.verdict)
    if status.state in WELL and not any(run.stands_still for run in runs):
        status.verdict = sentences(status.verdict, main_finding(members))
    # The runs that need attention come first, then those that are alive, and the script's own before its helpers.
    helpers = {member.name for member in members if member.launch.is_helper}
    status.runs = sorted(runs, key=lambda run: (run.is_well, run.state not in ALIVE, run.job in helpers))
    for run, member in zip(runs, members, strict=True):
        if status.state != "hung" and not member.has_stepped:
            run.findings = [finding for finding in run.findings if not finding.is_ongoing_hang]
    for run in status.runs:
        status.ranks += run.ranks
        status.findings += run.findings
        status.warnings += [f"In {run.role}: {warning}" for warning in run.warnings]
        status.has_unreadable_record |= run.has_unreadable_record
    status.warnings = list(dict.fromkeys(status.warnings))
    main_run = max(runs, key=_importance)
    status.wall_clock = main_run.wall_clock
    status.mfu = main_run.mfu
    status.role = main_run.role
    status.lines = main_run.lines
    status.stands_still = any(run.stands_still for run in runs)
    status.requests = max((run.requests for run in runs if run.requests), key=lambda served: served.count, default=None)
    return status


def _importance(run: JobStatus) -> tuple[bool, float]:
    """A job's wall clock is that of the run that has trained longest, or else of the one with most time in steps."""
    has_trained = any(record.spent and record.spent.has_trained for record in run.records)
    return has_trained, run.wall_clock.seconds_in("training", "lost") if run.wall_clock else 0.0


def read_job_status(channel: JobChannel) -> JobStatus:
    """Return the status of one run."""
    statuses = channel.read_statuses()
    listening_ranks = next((parse_ranks(seen.status.listening_ranks) for seen in statuses.values()), ())
    folder = _records_folder(channel, statuses)
    warnings: list[str] = []
    records = _read_records(folder, warnings) if folder else []
    record_of_rank = {record.rank: record for record in records}
    ranks = [
        _rank_status(rank, statuses.get(rank), record_of_rank.get(rank))
        for rank in sorted({*listening_ranks, *statuses})
    ]
    states = {rank.rank: rank.state for rank in ranks}
    status = JobStatus(
        job=channel.run,
        state=state_of_run(states.values(), records),
        ranks=ranks,
        warnings=warnings,
        records=records,
        has_unreadable_record=bool(warnings),
    )

    run = None
    if folder and records:
        run = judge_run(channel.run, records, states)
        status.findings = run.findings
        status.requests = run.requests
        status.lines = Lines(lines=run.lines, functions=run.functions, samples=run.samples)
        status.stands_still = run.stands_still
        status.warnings += run.warnings
        if status.state in ("starting", "running") and any(finding.is_ongoing_hang for finding in run.findings):
            status.state = "hung"  # The record was written a moment before the status.
        if attempt := times_of_attempt(run.name, status.state, records):
            status.wall_clock = account_for([attempt], [])
        status.mfu = _mfu(folder, records[0])
    is_monitored = any(seen.status.records for seen in statuses.values())
    status.verdict = _verdict(status, run, is_monitored)
    return status


def _verdict(status: JobStatus, run: MonitoredRun | None, is_monitored: bool) -> str:
    findings = status.findings
    hang = next((finding.message for finding in findings if finding.is_ongoing_hang), "")
    # A hang that is over says nothing of the job as it is now.
    finding = hang or next((finding.message for finding in findings if finding.id != "hang"), "")
    in_state = [rank for rank in status.ranks if rank.state == status.state]
    who = ranks_label([rank.rank for rank in in_state]) if len(in_state) < len(status.ranks) else "The job"
    cause = in_state[0].cause if in_state else None
    where = in_state[0].where if in_state else None
    match status.state:
        case "starting" | "running" if run and run.stands_still:
            return run.headline
        case "starting" if run and run.step_on == "none":
            return sentences(f"The job is at {where}." if where else "", run.headline)
        case "starting":
            return still_starting(where, None)
        case "failed" | "killed" if run and run.headline:
            return sentences(run.headline, finding)
        case "failed" | "killed":
            return sentences(f"{who} {how_it_ended(cause or status.state)}.", finding)
        case "silent" if cause:
            return sentences(f"{who}: silent. It {how_it_ended(cause)}.", finding)
        case "silent":
            why = "A silent rank is dead, frozen, or cut off from the control folder."
            return sentences(f"{who}: silent.", why, finding)
        case "ended":
            return sentences(f"{who} has ended. Its exit status is not known, so it may have failed.", finding)
        case "finished":
            return sentences("The job has finished.", finding)
        case "hung" if hang:
            return hang
        case "hung":
            return f"The job makes no progress, at {where}." if where else "The job makes no progress."

    if run is None and is_monitored:
        return "The job is running. The monitor has no record that can be read."
    if run is None:
        return "The job is running. Set monitor.enable: true to learn which rank holds it up."
    if finding:
        return finding
    return "The job is running again, after a hang." if findings else run.verdict


def still_starting(where: str | None, seconds: float | None) -> str:
    text = f"The job has been starting for {long_time(seconds)}" if seconds else "The job is starting"
    if where:
        text += f", and is at {where}"
    return f"{text}."


def _mfu(records_folder: str, record: MonitorRecord) -> float | None:
    """Return the MFU of the latest capture that the worker has analysed, scaled to the monitor's mean step."""
    pace = pace_of_run([record])
    if pace is None:
        return None
    save_path = os.path.dirname(os.path.dirname(records_folder))
    for start_step, _ in reversed(record.captures):
        path = f"{save_path}/{CAPTURE_NAME.format(run=record.run, step=start_step)}/{META_FOLDER}/{CAPTURE_SUMMARY}"
        with contextlib.suppress(OSError, ValueError, LookupError, msgspec.DecodeError):
            capture = msgspec.json.decode(read_bytes(path, _MAX_SUMMARY_BYTES), type=_StoredRates).captures[0]
            if capture.mfu:
                captured_step_us = capture.unrecorded_step_us or capture.step_us
                return round(capture.mfu * captured_step_us / pace.step_us, 4)
    return None


def _records_folder(channel: JobChannel, statuses: dict[int, SeenStatus]) -> str | None:
    """Find the folder of the job's records. It may have been moved, or be mounted elsewhere than on the job's hosts."""
    job_folder = channel.statuses.parent
    # The monitor's folder lies inside the control folder, or beside it.
    control_folder_and_parent = job_folder.absolute().parents[1:3]
    candidates = [
        job_folder / MONITOR_FOLDER,
        *(folder / MONITOR_FOLDER / channel.run for folder in control_folder_and_parent),
        next((seen.status.records for seen in statuses.values()), None),
    ]
    return next((str(folder) for folder in candidates if folder and os.path.isdir(folder)), None)


def _read_records(folder: str, warnings: list[str]) -> list[MonitorRecord]:
    records = []
    for path in sorted(glob.glob(f"{glob.escape(folder)}/*/*{MONITOR_SUFFIX}")):
        try:
            record = read_monitor_record(path)
        except (ProfilerError, OSError) as error:
            warnings.append(printable(describe(error)))
        else:
            _drop_details(record)
            records.append(record)
    return records


def _drop_details(record: MonitorRecord) -> None:
    """Drop the charts and the percentiles. A status shows none, and thousands of ranks' would take a gigabyte."""
    if stretches := record.stretches:
        steps = sum(stretch.steps for stretch in stretches)
        total_us = sum(stretch.total_us for stretch in stretches)
        record.stretches = [replace(stretches[-1], steps=steps, total_us=total_us)]
    for timer in record.timers.values():
        timer.buckets = {}
    if record.memory and not record.ended:
        record.memory.chart = record.memory.chart[-1:]
    if record.spent:
        record.spent.slices = []
    record.recent = []
    record.incidents = []
    record.slow_steps = []


def _rank_status(rank: int, seen: SeenStatus | None, record: MonitorRecord | None) -> RankStatus:
    state = state_of_rank(record, seen, None)
    if seen is None:
        return RankStatus(rank=rank, state=state)
    status = seen.status
    cause = status.cause or (record.ended if record else None)
    return RankStatus(
        rank=rank,
        state=state,
        capture=status.state if state in ("starting", "running") else None,
        where=status.where,
        location=status.location,
        age_seconds=seen.age_seconds,
        host=status.host,
        pid=status.pid,
        step=max(status.step, record.step if record else 0),
        steps_per_second=status.steps_per_second if state in ("starting", "running", "hung") else None,
        last_error=status.last_error,
        cause=None if state == "finished" else cause,
    )
