"""What a running job's control folder and monitor records say of it now."""

import contextlib
import glob
import os
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from profiler.analysis.monitored_run import judge_run
from profiler.analysis.states import WELL, State, state_of_rank, state_of_run
from profiler.analysis.summary import Finding, WallClock
from profiler.analysis.thresholds import MIN_GROWTH_POINTS
from profiler.analysis.wall_clock import account_for, try_of
from profiler.common.errors import ProfilerError, describe
from profiler.common.ranks import parse_ranks
from profiler.common.units import printable
from profiler.records.control import JobChannel, SeenStatus, Starting
from profiler.records.monitor_record import MonitorRecord, read_monitor_record
from profiler.report.wording.runs import status_verdict, still_starting
from profiler.storage.file_systems import read_bytes
from profiler.storage.layout import CAPTURE_NAME, CAPTURE_SUMMARY, META_FOLDER, MONITOR_FOLDER, MONITOR_SUFFIX

_MAX_SUMMARY_BYTES = 64 << 20


class RankStatus(Struct, kw_only=True):
    rank: int
    state: State
    capture: str | None = None
    """`idle`, `armed`, `warming up`, `recording` or `publishing`, while the rank runs."""
    where: str | None = None
    """While it starts, or is in a long step."""
    age_seconds: float | None = None
    host: str | None = None
    pid: int | None = None
    step: int | None = None
    steps_per_second: float | None = None
    last_error: str | None = None
    cause: str | None = None


@dataclass
class JobStatus:
    job: str
    state: State
    verdict: str
    ranks: list[RankStatus] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    wall_clock: WallClock | None = None
    """Of this attempt alone."""
    mfu: float | None = None
    records: list[MonitorRecord] = field(default_factory=list)
    has_unreadable_record: bool = False
    """That rank may be the slow one, so the job cannot be called well."""

    @property
    def is_well(self) -> bool:
        return self.state in WELL and not any(finding.id == "straggler" for finding in self.findings)


class _CaptureRate(Struct):
    step_us: float
    unrecorded_step_us: float | None = None
    mfu: float | None = None


class _StoredRates(Struct):
    captures: list[_CaptureRate]


def read_job_status(channel: JobChannel) -> JobStatus:
    statuses, warnings = channel.read_statuses(), list[str]()
    expected = next((parse_ranks(seen.status.listening_ranks) for seen in statuses.values()), ())
    folder = _records_folder(channel, statuses)
    records = _read_records(folder, warnings)
    by_rank = {record.rank: record for record in records}
    ranks = [_describe(rank, statuses.get(rank), by_rank.get(rank)) for rank in sorted({*expected, *statuses})]
    states = {rank.rank: rank.state for rank in ranks}
    status = JobStatus(channel.run, state_of_run(states.values(), records), "", ranks, [], warnings, records=records)
    status.has_unreadable_record, run = bool(warnings), judge_run(channel.run, records, states) if records else None
    if run and folder:
        status.findings, status.warnings = run.findings, warnings + run.warnings
        if any(finding.is_ongoing_hang for finding in run.findings) and status.state in ("starting", "running"):
            status.state = "hung"  # The record was written a moment before the status.
        attempt = try_of(run.name, status.state, records)
        status.wall_clock, status.mfu = account_for([attempt], []) if attempt else None, _mfu(folder, records[0])
    is_monitored = any(seen.status.records for seen in statuses.values())
    lines = [(rank.rank, rank.state, rank.cause, rank.where) for rank in ranks]
    status.verdict = status_verdict(status.state, lines, run, is_monitored)
    return status


def status_before_start(starting: list[Starting]) -> JobStatus:
    """Its ranks have no numbers yet."""
    last = max(starting, key=lambda one: one.seconds)
    return JobStatus("not named yet", "starting", still_starting(last.where, last.seconds))


def _mfu(records_folder: str, record: MonitorRecord) -> float | None:
    """From the latest capture that the worker has analysed, at the monitor's mean step."""
    save_path, steps = os.path.dirname(os.path.dirname(records_folder)), record.timers.get("step")
    for start, _ in reversed(record.captures) if steps and steps.total else ():
        path = f"{save_path}/{CAPTURE_NAME.format(run=record.run, step=start)}/{META_FOLDER}/{CAPTURE_SUMMARY}"
        with contextlib.suppress(OSError, ValueError, LookupError, msgspec.DecodeError):
            stored = msgspec.json.decode(read_bytes(path, _MAX_SUMMARY_BYTES), type=_StoredRates).captures[0]
            if stored.mfu and steps:
                return round(stored.mfu * (stored.unrecorded_step_us or stored.step_us) * steps.count / steps.total, 4)
    return None


def _records_folder(channel: JobChannel, statuses: dict[int, SeenStatus]) -> str | None:
    """The folder may have been moved, or be mounted elsewhere than on the job's hosts."""
    job, said = channel.statuses.parent, next((seen.status.records for seen in statuses.values()), None)
    folders = [
        job / MONITOR_FOLDER,
        *(above / MONITOR_FOLDER / channel.run for above in job.absolute().parents[1:3]),
        said,
    ]
    return next((str(folder) for folder in folders if folder and os.path.isdir(folder)), None)


def _read_records(folder: str | None, warnings: list[str]) -> list[MonitorRecord]:
    records = []
    for path in sorted(glob.glob(f"{glob.escape(folder)}/*/*{MONITOR_SUFFIX}")) if folder else ():
        try:
            records.append(_thinned(read_monitor_record(path)))
        except (ProfilerError, OSError) as error:
            warnings.append(printable(describe(error)))
    return records


def _thinned(record: MonitorRecord) -> MonitorRecord:
    """A status has no charts or percentiles, and thousands of ranks' would take a gigabyte."""
    points, count = record.stretches, min(len(record.stretches), MIN_GROWTH_POINTS)
    parts = [points[len(points) * at // count : len(points) * (at + 1) // count] for at in range(count)]
    record.stretches = [
        replace(part[-1], steps=sum(one.steps for one in part), total_us=sum(one.total_us for one in part))
        for part in parts
    ]
    for timer in record.timers.values():
        timer.buckets = {}
    if record.memory and not record.ended:
        record.memory.chart = record.memory.chart[-1:]
    if record.spent:
        record.spent.slices = []
    record.recent, record.incidents, record.slow_steps = [], [], []
    return record


def _describe(rank: int, seen: SeenStatus | None, record: MonitorRecord | None) -> RankStatus:
    state = state_of_rank(record, seen, None)
    if seen is None:
        return RankStatus(rank=rank, state=state)
    status, is_running = seen.status, state in ("starting", "running")
    return RankStatus(
        rank=rank,
        state=state,
        capture=status.state if is_running else None,
        where=status.where,
        age_seconds=seen.age_seconds,
        host=status.host,
        pid=status.pid,
        step=max(status.step, record.step if record else 0),
        steps_per_second=status.steps_per_second if is_running or state == "hung" else None,
        last_error=status.last_error,
        cause=None if state == "finished" else status.cause or (record.ended if record else None),
    )
