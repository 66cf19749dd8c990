"""Summarise a monitored run from its ranks' records."""

from collections.abc import Container

from msgspec.structs import replace

from profiler.analysis.monitored.hang import find_hangs, idle_ranks
from profiler.analysis.monitored.lateness import find_late_ranks
from profiler.analysis.monitored.over_time import find_growth, find_slowdowns, find_stalls, find_timed_causes
from profiler.analysis.summary import Finding, MonitoredRank, MonitoredRun, Timer
from profiler.analysis.wording import ranks_label
from profiler.store.monitor_record import QUIET_STATES, Histogram, MonitorRecord

_TIMER_ORDER = ("step", "data", "forward", "backward", "optimizer", "gc")


def summarise_run(name: str, records: list[MonitorRecord]) -> MonitoredRun:
    run = judge_run(name, records)
    owned = {slow.step for record in records for slow in record.slow_steps if slow.stack and not slow.only_waited}
    return replace(run, ranks=[_summarise(record, owned) for record in sorted(records, key=lambda one: one.rank)])


def judge_run(name: str, records: list[MonitorRecord], alive: Container[int] = ()) -> MonitoredRun:
    """The findings, without the ranks' figures. The `alive` ranks are known to be running at this moment."""
    records = sorted(records, key=lambda record: record.rank)
    late, warnings = find_late_ranks(records)
    others = [
        *late,
        *find_slowdowns(records),
        *find_stalls(records),
        *find_timed_causes(records),
        *find_growth(records),
    ]
    hangs = find_hangs(records, alive)
    findings = hangs + sorted(others, key=lambda finding: -finding.gain_us)
    if not hangs and (idle := idle_ranks(records)):
        warnings.append(idle)
    if missing := sorted(set(range(max(record.world_size for record in records))) - {one.rank for one in records}):
        warnings.append(f"{ranks_label(missing)}: no monitor record. A missing rank may be the slow one.")
    began_at = min(record.began_at for record in records)
    return MonitoredRun(name, [], findings, _verdict(records, findings, warnings), warnings, began_at, missing)


def _verdict(records: list[MonitorRecord], findings: list[Finding], warnings: list[str]) -> str:
    killed = min((one for one in records if one.was_killed), key=lambda one: one.written_at, default=None)
    if killed and killed.ended and not (findings and findings[0].id == "hang"):
        who = f"Rank {killed.rank}" if killed.world_size > 1 else "The job"
        how = f"{who} {killed.ended.removeprefix('the job ')}, in step {killed.step}."
        return " ".join([how, *(finding.message for finding in findings[:1])])
    if findings:
        return findings[0].message
    return "The monitor has found nothing wrong" + (", in what it can tell." if warnings else ".")


def _summarise(record: MonitorRecord, owned: set[int]) -> MonitoredRank:
    """`owned` are the slow steps that some rank spent on its own work. The others only waited then."""
    names = [name for name in _TIMER_ORDER if name in record.timers] + sorted(set(record.timers) - set(_TIMER_ORDER))
    steps = record.timers.get("step", Histogram())
    speed = steps.count / (record.busy_us or steps.total) * 1e6 if steps.total else None
    slow_steps = [
        slow
        for slow in record.slow_steps
        if (slow.stack and not slow.only_waited)
        or slow.where.startswith("garbage")
        or owned.isdisjoint(range(slow.step - 1, slow.step + 2))
    ]
    return MonitoredRank(
        rank=record.rank,
        host=record.host,
        timers=[_timer(name, record.timers[name]) for name in names if record.timers[name].count],
        steps_per_second=speed,
        samples_per_second=speed * record.samples_per_step if speed and record.samples_per_step else None,
        peak_host_bytes=record.peak_host_bytes,
        peak_device_bytes=record.peak_device_bytes,
        slow_step_count=record.slow_step_count - len(record.slow_steps) + len(slow_steps),
        slow_steps=slow_steps,
        hangs=[hang for hang in record.hangs if hang.state not in QUIET_STATES],
        captures=record.captures,
        stretches=record.stretches,
        incidents=record.incidents,
        recent_steps=record.recent,
        ended=record.ended,
        capture_sources=record.capture_sources,
    )


def _timer(name: str, histogram: Histogram) -> Timer:
    p50, p90, p99 = (histogram.percentile(percent) for percent in (50, 90, 99))
    return Timer(name, histogram.count, histogram.total / histogram.count, p50, p90, p99, histogram.largest)
