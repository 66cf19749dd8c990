"""A job's status as Prometheus metrics. Each name begins with `step_profiler_`, and each sample has a `run` label."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from profiler.analysis.findings.whole_job import ACTIVITY_NAMES
from profiler.analysis.ids import FindingId
from profiler.analysis.loading.job_status import JobStatus
from profiler.analysis.states import STATES
from profiler.records.monitor_record import MonitorRecord

_COUNTED_FINDINGS: tuple[FindingId, ...] = (
    "hang",
    "straggler",
    "imbalance",
    "stall",
    "slowdown",
    "memory_growth",
    "data_loading",
    "gc_pause",
    "slow_requests",
)
"""These findings have a count and a share in every scrape, which are 0 while the job does not have them."""

_LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0)
"""The upper bounds of a latency's buckets, in seconds. They reach from a small model to a long generation."""

_Sample = tuple[Sequence[object], float | None]
"""The values of a metric's labels, and its figure. A figure that is None is left out."""


def registry_of(read_status: Callable[[], JobStatus]) -> CollectorRegistry:
    """Return a registry that calls `read_status` for each scrape."""
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_JobCollector(read_status))
    return registry


class _JobCollector(Collector):
    def __init__(self, read_status: Callable[[], JobStatus]) -> None:
        self._read_status = read_status

    def collect(self) -> Iterator[Metric]:
        status = self._read_status()
        scrape = _Scrape(status)
        yield from scrape.job_metrics()
        yield from scrape.finding_metrics()
        # Each run of a job has its own label, and a metric may only be declared once.
        metrics: dict[str, Metric] = {}
        for run_scrape in map(_Scrape, status.runs or [status]):
            for metric in (*run_scrape.rank_metrics(), *run_scrape.monitor_metrics(), *run_scrape.request_metrics()):
                if metrics.setdefault(metric.name, metric) is not metric:
                    metrics[metric.name].samples += metric.samples
        yield from metrics.values()


class _Scrape:
    """The metrics of one status."""

    def __init__(self, status: JobStatus) -> None:
        self._status = status

    def job_metrics(self) -> Iterator[Metric]:
        status = self._status
        is_healthy = status.is_well and not status.has_unreadable_record
        description = "1 while it starts or runs, or has finished, with no straggler or damaged record."
        yield self._metric("healthy", description, [], [([], is_healthy)])
        states = [([state], state == status.state) for state in STATES]
        yield self._metric("state", "1 for the job's state.", ["state"], states)
        yield self._metric("mfu", "Its share of the device's peak, after a capture.", [], [([], status.mfu)])
        if status.wall_clock:
            seconds = [([activity], status.wall_clock.seconds_in(activity)) for activity in ACTIVITY_NAMES]
            description = "By activity. Seconds can move from one to another."
            yield self._metric("wall_clock_seconds", description, ["activity"], seconds)

    def finding_metrics(self) -> Iterator[Metric]:
        current = [finding for finding in self._status.findings if finding.id != "hang" or finding.is_ongoing_hang]
        counts = []
        largest_shares = []
        for finding_id in _COUNTED_FINDINGS:
            shares = [finding.share for finding in current if finding.id == finding_id]
            counts.append(([finding_id], len(shares)))
            largest_shares.append(([finding_id], max(shares, default=0)))
        yield self._metric("findings", "Current findings.", ["finding"], counts)
        yield self._metric("finding_share", "Their share of the time.", ["finding"], largest_shares)

        blamed = sorted({(finding.id, rank) for finding in current for rank in finding.ranks})
        samples = [(id_and_rank, 1) for id_and_rank in blamed]
        yield self._metric("guilty", "1 for each rank that a finding names.", ["finding", "rank"], samples)

    def rank_metrics(self) -> Iterator[Metric]:
        """Yield what each rank's status says, which a job has even without the monitor."""
        ranks = self._status.ranks
        roles = [([rank.rank, rank.role, rank.state], 1) for rank in ranks]
        yield self._metric("process", "1 for the rank's role and state.", ["rank", "role", "state"], roles)
        steps = [([rank.rank], rank.step) for rank in ranks]
        yield self._metric("step", "The rank's step.", ["rank"], steps)
        paces = [([rank.rank], rank.steps_per_second) for rank in ranks]
        yield self._metric("steps_per_second", "Its present pace.", ["rank"], paces)
        ages = [([rank.rank], rank.age_seconds) for rank in ranks]
        yield self._metric("heard_seconds_ago", "The age of its status.", ["rank"], ages)
        silent = [([rank.rank], rank.state == "silent") for rank in ranks]
        yield self._metric("silent", "1 if the rank has fallen silent.", ["rank"], silent)

    def monitor_metrics(self) -> Iterator[Metric]:
        """Yield what each rank's monitor record says."""
        records = self._status.records
        slow_steps = [([record.rank], record.slow_step_count) for record in records]
        yield self._metric("slow_steps", "Its slow steps so far.", ["rank"], slow_steps, CounterMetricFamily)
        steps = [([record.rank], sum(stretch.steps for stretch in record.stretches)) for record in records]
        yield self._metric("steps", "Its steps in this run.", ["rank"], steps, CounterMetricFamily)
        yield self._metric("memory_bytes", "Memory in use.", ["rank", "place"], _memory_samples(records))

        timers = SummaryMetricFamily("step_profiler_time_seconds", "Time by timer.", labels=["run", "rank", "timer"])
        for record in records:
            for name, timer in record.timers.items():
                timers.add_metric([self._status.job, str(record.rank), name], timer.count, timer.total / 1e6)
        yield timers

    def request_metrics(self) -> Iterator[Metric]:
        """Yield a server's latency: each rank's as a histogram, and the whole run's percentiles."""
        status = self._status
        if status.requests is None:
            return
        histogram = HistogramMetricFamily(
            "step_profiler_request_latency_seconds",
            "The latency of its requests. The scope says what that covers.",
            labels=["run", "rank", "scope"],
        )
        for record in status.records:
            if record.requests:
                latency = record.requests.latency
                buckets = [(str(bound), latency.count_up_to(bound * 1e6)) for bound in _LATENCY_BOUNDS]
                labels = [status.job, str(record.rank), record.requests.scope]
                histogram.add_metric(labels, [*buckets, ("+Inf", latency.count)], latency.total / 1e6)
        yield histogram

        percentiles_us = {50: status.requests.p50_us, 90: status.requests.p90_us, 99: status.requests.p99_us}
        samples = [([percent], time_us / 1e6) for percent, time_us in percentiles_us.items()]
        yield self._metric("request_latency_percentile_seconds", "Over the whole run.", ["percentile"], samples)

    def _metric(
        self,
        name: str,
        description: str,
        labels: list[str],
        samples: Sequence[_Sample],
        kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
    ) -> Metric:
        metric = kind(f"step_profiler_{name}", description, labels=["run", *labels])
        for label_values, figure in samples:
            if figure is not None:
                metric.add_metric([self._status.job, *map(str, label_values)], figure)
        return metric


def _memory_samples(records: list[MonitorRecord]) -> list[_Sample]:
    """Return the latest memory of each rank's own process, and then what each rank holds outside of it."""
    samples: list[_Sample] = []
    for record in records:
        if record.stretches:
            stretch = record.stretches[-1]
            samples.append(([record.rank, "host"], stretch.host_bytes))
            samples.append(([record.rank, "device"], stretch.device_bytes))
    for record in records:
        if record.memory and record.memory.chart:
            point = record.memory.chart[-1]
            samples.append(([record.rank, "workers"], point.workers))
            samples.append(([record.rank, "children"], point.children))
            samples.append(([record.rank, "dev_shm"], point.dev_shm))
    return samples
