"""A job's status as Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from profiler.analysis.findings.whole_job import ACTIVITY_NAMES
from profiler.analysis.loading.job_status import JobStatus
from profiler.analysis.states import STATES

_FINDINGS = ("hang", "straggler", "imbalance", "stall", "slowdown", "memory_growth", "data_loading", "gc_pause")


def registry_of(read: Callable[[], JobStatus]) -> CollectorRegistry:
    """`read` is called for each scrape."""
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_JobCollector(read))
    return registry


class _JobCollector(Collector):
    def __init__(self, read: Callable[[], JobStatus]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        status = self._read()

        def metric(
            name: str,
            text: str,
            labels: list[str],
            rows: list[tuple[list[object], float | None]],
            kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
        ) -> Metric:
            family = kind(f"step_profiler_{name}", text, labels=["run", *labels])
            for values, figure in rows:
                if figure is not None:
                    family.add_metric([status.job, *map(str, values)], figure)
            return family

        is_healthy = status.is_well and not status.has_unreadable_record
        yield metric(
            "healthy",
            "1 while it starts or runs, or has finished, with no straggler or damaged record.",
            [],
            [([], is_healthy)],
        )
        yield metric(
            "state", "1 for the job's state.", ["state"], [([state], state == status.state) for state in STATES]
        )
        yield metric("mfu", "Its share of the device's peak, after a capture.", [], [([], status.mfu)])
        if clock := status.wall_clock:
            spent: list[tuple[list[object], float | None]] = [
                ([name], clock.seconds_in(name)) for name in ACTIVITY_NAMES
            ]
            yield metric(
                "wall_clock_seconds", "By activity. Seconds can move from one to another.", ["activity"], spent
            )
        current = [finding for finding in status.findings if finding.id != "hang" or finding.is_ongoing_hang]
        shares = {name: max((one.share for one in current if one.id == name), default=0) for name in _FINDINGS}
        counts = {name: sum(one.id == name for one in current) for name in _FINDINGS}
        yield metric("findings", "Current findings.", ["finding"], [([name], counts[name]) for name in _FINDINGS])
        yield metric(
            "finding_share", "Their share of the time.", ["finding"], [([name], shares[name]) for name in shares]
        )
        blamed = sorted({(finding.id, rank) for finding in current for rank in finding.ranks})
        yield metric(
            "guilty", "1 for each rank that a finding names.", ["finding", "rank"], [([*one], 1) for one in blamed]
        )
        for name, key, text in (
            ("step", "step", "The rank's step."),
            ("steps_per_second", "steps_per_second", "Its present pace."),
            ("heard_seconds_ago", "age_seconds", "The age of its status."),
        ):
            yield metric(name, text, ["rank"], [([rank.rank], getattr(rank, key)) for rank in status.ranks])
        rows: list[tuple[list[object], float | None]]
        rows = [([rank.rank], rank.state == "silent") for rank in status.ranks]
        yield metric("silent", "1 if the rank has fallen silent.", ["rank"], rows)
        rows = [([record.rank], record.slow_step_count) for record in status.records]
        yield metric("slow_steps", "Its slow steps so far.", ["rank"], rows, CounterMetricFamily)
        rows = [([record.rank], sum(one.steps for one in record.stretches)) for record in status.records]
        yield metric("steps", "Its steps in this run.", ["rank"], rows, CounterMetricFamily)
        rows = [
            ([record.rank, place], getattr(latest, f"{place}_bytes"))
            for record in status.records
            for latest in record.stretches[-1:]
            for place in ("host", "device")
        ]
        rows += [
            ([record.rank, place], getattr(latest, place))
            for record in status.records
            for latest in (record.memory.chart[-1:] if record.memory else ())
            for place in ("workers", "children", "dev_shm")
        ]
        yield metric("memory_bytes", "Memory in use.", ["rank", "place"], rows)
        timers = SummaryMetricFamily("step_profiler_time_seconds", "Time by timer.", labels=["run", "rank", "timer"])
        for record in status.records:
            for name, timer in record.timers.items():
                timers.add_metric([status.job, str(record.rank), name], timer.count, timer.total / 1e6)
        yield timers
