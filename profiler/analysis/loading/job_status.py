"""What a running job's control folder and monitor records say of it now."""

import glob
import os
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from profiler.analysis.monitored_run import judge_run
from profiler.analysis.summary import Finding
from profiler.analysis.thresholds import LEAST_GROWTH_POINTS
from profiler.errors import ProfilerError, describe
from profiler.figures import ranks_label
from profiler.ranks import parse_ranks
from profiler.report.wording.hangs import how_it_ended
from profiler.store.control import JobChannel, SeenStatus
from profiler.store.layout import MONITOR_FOLDER, MONITOR_SUFFIX
from profiler.store.monitor_record import MonitorRecord, read_monitor_record
from profiler.store.places import printable


@dataclass
class JobStatus:
    job: str
    verdict: str
    ranks: list[dict[str, Any]]
    findings: list[Finding]
    warnings: list[str]
    is_well: bool
    """It has no hang, no silent rank and no straggler."""
    records: list[MonitorRecord] = field(default_factory=list)
    has_unreadable_record: bool = False
    """That rank may be the slow one, so the job cannot be called well."""


def read_job_status(channel: JobChannel) -> JobStatus:
    statuses, warnings = channel.read_statuses(), list[str]()
    expected = next((parse_ranks(seen.status.listening_ranks) for seen in statuses.values()), ())
    records = _read_records(channel, statuses, warnings)
    has_unreadable_record = bool(warnings)
    findings: list[Finding] = []
    verdict = "The job is running. Set monitor.enable: true to learn which rank holds it up."
    if records:
        run = judge_run(channel.run, records, {rank for rank, seen in statuses.items() if seen.alive})
        findings, verdict, warnings = run.findings, run.verdict, warnings + run.warnings
    elif any(seen.status.records for seen in statuses.values()):
        verdict = "The monitor has no record that can be read."
    ended = {record.rank: record.ended for record in records if record.ended}
    by_rank = {record.rank: record for record in records}
    ranks = [_describe(rank, statuses.get(rank), by_rank.get(rank)) for rank in sorted({*expected, *statuses})]
    silent = [one["rank"] for one in ranks if one["state"] == "silent"]
    hang = next((one for one in findings if one.is_ongoing_hang), None)
    current = next((finding.message for finding in findings if finding.id != "hang"), None)
    causes = [one["cause"] for one in ranks if one["state"] == "silent"]
    cause = how_it_ended(causes[0] or "") if len(set(causes)) == 1 else ""
    if all(one["state"] in ("silent", "stopped") for one in ranks):
        how = (
            (cause or "has died or is frozen: it is silent")
            if silent
            else f"has stopped: {next(iter(ended.values()), 'it is done')}"
        )
        verdict = f"The job {how}." + (f" {hang.message}" if hang else f" {current}" if current else "")
    elif hang:
        verdict = hang.message
    elif silent and cause:
        verdict = f"{ranks_label(silent)}: silent. {'It' if len(silent) == 1 else 'Each'} {cause}."
    elif silent:
        verdict = f"{ranks_label(silent)}: silent. A silent rank is dead, frozen, or cut off from the control folder."
    elif findings:
        verdict = current or "The job is running again, after a hang."
    is_well = not (hang or silent or any(finding.id == "straggler" for finding in findings))
    return JobStatus(channel.run, verdict, ranks, findings, warnings, is_well, records, has_unreadable_record)


def _read_records(channel: JobChannel, statuses: dict[int, SeenStatus], warnings: list[str]) -> list[MonitorRecord]:
    """The folder may have been moved, or be mounted elsewhere than on the job's hosts."""
    job, said = channel.statuses.parent, next((seen.status.records for seen in statuses.values()), None)
    folders = [
        job / MONITOR_FOLDER,
        *(above / MONITOR_FOLDER / channel.run for above in job.absolute().parents[1:3]),
        said,
    ]
    folder = next((str(folder) for folder in folders if folder and os.path.isdir(folder)), None)
    records = []
    for path in sorted(glob.glob(f"{glob.escape(folder)}/*/*{MONITOR_SUFFIX}")) if folder else ():
        try:
            records.append(_thinned(read_monitor_record(path)))
        except (ProfilerError, OSError) as error:
            warnings.append(printable(describe(error)))
    return records


def _thinned(record: MonitorRecord) -> MonitorRecord:
    """A status has no charts or percentiles, and thousands of ranks' would take a gigabyte."""
    points, count = record.stretches, min(len(record.stretches), LEAST_GROWTH_POINTS)
    parts = [points[len(points) * at // count : len(points) * (at + 1) // count] for at in range(count)]
    record.stretches = [
        replace(part[-1], steps=sum(one.steps for one in part), total_us=sum(one.total_us for one in part))
        for part in parts
    ]
    for timer in record.timers.values():
        timer.buckets = {}
    record.recent, record.incidents, record.slow_steps = [], [], []
    return record


def _describe(rank: int, seen: SeenStatus | None, record: MonitorRecord | None) -> dict[str, Any]:
    shown = ("host", "pid", "step", "steps_per_second", "last_error", "cause")
    if seen is None:
        return {"rank": rank, "state": "silent", "age_seconds": None, **dict.fromkeys(shown)}
    # The record is written before the status, and before 0.5 SIGTERM left no time for the status.
    has_ended = record and record.ended and not record.was_killed and (seen.silent or record.step > seen.status.step)
    state = "stopped" if has_ended else "silent" if seen.silent else seen.status.state
    figures = {key: getattr(seen.status, key) for key in shown} | (
        {"steps_per_second": None} if state in ("stopped", "silent") else {}
    )
    figures["step"] = max(seen.status.step, record.step if record else 0)
    return {"rank": rank, "state": state, "age_seconds": seen.age_seconds, **figures}
