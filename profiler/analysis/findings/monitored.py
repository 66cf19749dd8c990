"""Summarise what the monitor recorded, which needs no trace."""

from itertools import pairwise
from statistics import median

from profiler.analysis.findings.causes import CAUSES, LEAST_HOST_GAIN_US
from profiler.analysis.findings.memory_growth import GROWTH_ADVICE
from profiler.analysis.summary import Finding, MonitoredRank, MonitoredRun, Timer
from profiler.analysis.wording import duration, ranks_label, size
from profiler.store.monitor_record import Histogram, MonitorRecord

_TIMER_ORDER = ("step", "data", "forward", "backward", "optimizer", "gc")
_LEAST_SHARES = {"data_loading": 0.15, "gc_pause": 0.05}
_MIN_GROWTH_BYTES = 100e6
_MIN_GROWTH_POINTS = 50


def summarise_run(name: str, records: list[MonitorRecord]) -> MonitoredRun:
    records = sorted(records, key=lambda record: record.rank)
    findings = [
        *_time_finding(records, "data_loading", "data"),
        *_time_finding(records, "gc_pause", "gc"),
        *_growth_finding(records),
    ]
    return MonitoredRun(
        name, [_summarise(record) for record in records], sorted(findings, key=lambda finding: -finding.share)
    )


def _summarise(record: MonitorRecord) -> MonitoredRank:
    names = [name for name in _TIMER_ORDER if name in record.timers] + sorted(set(record.timers) - set(_TIMER_ORDER))
    steps = record.timers.get("step", Histogram())
    speed = steps.count / steps.total * 1e6 if steps.total else None
    return MonitoredRank(
        rank=record.rank,
        host=record.host,
        timers=[_timer(name, record.timers[name]) for name in names if record.timers[name].count],
        steps_per_second=speed,
        samples_per_second=speed * record.samples_per_step if speed and record.samples_per_step else None,
        peak_host_bytes=record.peak_host_bytes,
        peak_device_bytes=record.peak_device_bytes,
        slow_step_count=record.slow_step_count,
        slow_steps=record.slow_steps,
        hangs=record.hangs,
        captures=record.captures,
        stretches=record.stretches,
    )


def _timer(name: str, histogram: Histogram) -> Timer:
    p50, p90, p99 = (histogram.percentile(percent) for percent in (50, 90, 99))
    return Timer(name, histogram.count, histogram.total / histogram.count, p50, p90, p99, histogram.largest)


def _time_finding(records: list[MonitorRecord], name: str, timer: str) -> list[Finding]:
    rule, affected = CAUSES[name], []
    for record in records:
        steps, part = record.timers.get("step"), record.timers.get(timer)
        if (
            steps
            and steps.total
            and part
            and part.total / steps.total >= _LEAST_SHARES[name]
            and part.total >= LEAST_HOST_GAIN_US * steps.count
        ):
            evidence = (
                f"Rank {record.rank}: {duration(part.total / steps.count)} of a {duration(steps.total / steps.count)} "
                f"step, over {steps.count:,} steps."
            )
            affected.append((min(part.total / steps.total, 1.0), record.rank, evidence))
    if not affected:
        return []
    affected.sort(reverse=True)
    share, ranks = affected[0][0], sorted(rank for _, rank, _ in affected)
    message = f"{ranks_label(ranks)}: {'up to ' * (len(ranks) > 1)}{share:.0%} of the step is spent {rule.doing}."
    return [Finding(name, ranks, share, message, rule.advice, [evidence for _, _, evidence in affected[:4]])]


def _growth_finding(records: list[MonitorRecord]) -> list[Finding]:
    evidence = {}
    for record in records:
        for place in ("host", "device"):
            levels = [getattr(stretch, f"{place}_bytes") or 0 for stretch in record.stretches]
            if len(levels) >= _MIN_GROWTH_POINTS:
                # Steady growth shows in every fifth of the run. Start-up and a single capture do not.
                fifths = [median(levels[len(levels) * at // 5 : len(levels) * (at + 1) // 5]) for at in range(5)]
                if min(after - before for before, after in pairwise(fifths)) >= _MIN_GROWTH_BYTES / 4:
                    evidence[record.rank] = (
                        f"Rank {record.rank}, {place} memory through the run: {', '.join(map(size, fifths))}."
                    )
    if not evidence:
        return []
    message = f"{ranks_label(list(evidence))}: memory keeps growing through the run."
    return [Finding("memory_growth", list(evidence), 0.0, message, GROWTH_ADVICE, list(evidence.values())[:4])]
