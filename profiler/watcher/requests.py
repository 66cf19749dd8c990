"""Keep a server's requests: choose the best evidence of their start and end, and add up their latencies.

A job that trains, or takes its batches from a DataLoader, has no requests, on however many threads it steps.
"""

from collections import deque
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from profiler.records.attempt import JobActivity, Spent, TimeSpent
from profiler.records.journal import REQUEST_ENDS, REQUEST_INPUT, Entries
from profiler.records.journal_notes import CaptureState, JobDescription, LineSamples, Message, Note, StackSample
from profiler.records.monitor_record import HANDLER_SCOPES, REQUEST_SCOPES, Requests, RequestScope
from profiler.watcher.request_finder import REQUEST, RequestFinder, RequestRows
from profiler.watcher.slow_requests import SlowRequests, time_inside
from profiler.watcher.steps import KEPT_STEPS, PERCENTILES, StepParser
from profiler.watcher.tally import Tally, histogram_of

# A scope is chosen once it has this many requests, and this share of the steps that any scope has.
_MIN_REQUESTS = 5
_MIN_SHARE_OF_STEPS = 0.5
# Handlers of these scopes are requests by themselves. Other scopes need several threads, or waits between the steps.
_SERVER_SCOPES: tuple[RequestScope, ...] = ("event_loop", "http", "connection", "work_item", "handed_on")
# A step is a request where there are no more steps than this for each.
_MAX_STEPS_PER_REQUEST = 1.1
# These bound the watcher's memory.
_MAX_KEPT_REQUESTS = 8192
_MAX_SAMPLE_BATCHES = 16

IsCounted = Callable[[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]], NDArray[np.bool_]]
"""It is given steps with their ends and their durations, and returns for each whether it counts."""


class _Account:
    """The requests of one scope."""

    def __init__(self, requests: Requests) -> None:
        self.requests = requests
        self.latest = np.empty(0, REQUEST)
        """The latest requests that count."""
        self._first_new_step = requests.counted_until_step
        self._ended_ns = 0

    def add(self, rows: RequestRows, is_counted: IsCounted) -> None:
        # A watcher that was started again reads the requests that are in the record already.
        rows = rows[(rows["step"] >= self._first_new_step) & (rows["ended"] >= rows["began"])]
        if not len(rows):
            return
        counts = is_counted(rows["step"], rows["ended"], rows["ended"] - rows["began"])
        requests = self.requests
        requests.counted_until_step = max(requests.counted_until_step, int(rows["step"].max()) + 1)
        self._add_busy_time(rows)
        # What holds one request up, such as the export of a capture, holds up those beside it too.
        ignored = rows[~counts]
        rows = rows[counts & (time_inside(rows, ignored["began"], ignored["ended"]) == 0)]
        if not len(rows):
            return
        requests.latency.add(histogram_of((rows["ended"] - rows["began"]) / 1e3))
        requests.steps += int(rows["steps"].sum())
        since_ns = self.latest["ended"].max() if len(self.latest) else rows["began"].min()
        requests.elapsed_us += max(int(rows["ended"].max() - since_ns), 0) / 1e3
        self.latest = np.concatenate([self.latest, rows])[-_MAX_KEPT_REQUESTS:]

    def _add_busy_time(self, rows: RequestRows) -> None:
        rows = np.sort(rows, order="began")
        covered_until_ns = np.maximum.accumulate(np.append(self._ended_ns, rows["ended"]))
        new_ns = rows["ended"] - np.maximum(rows["began"], covered_until_ns[:-1])
        self.requests.busy_us += int(np.maximum(new_ns, 0).sum()) / 1e3
        self._ended_ns = int(covered_until_ns[-1])


class RequestWatch:
    """Keeps `MonitorRecord.requests` up to date. `take` is cheap, and `count` and `judge` do the work."""

    def __init__(
        self,
        job: JobDescription,
        tally: Tally,
        parser: StepParser,
        name_of: Callable[[int], str],
        is_counted: IsCounted,
        send: Callable[[Message], object],
    ) -> None:
        self._record = tally.record
        self._parser = parser
        self._is_counted = is_counted
        self._finder = RequestFinder(job.first_step, name_of)
        self._slow_requests = SlowRequests(job, tally, send)
        self._is_publishing = False
        self._has_published = False
        """A trace has been published at some time since requests were last judged."""
        self._readings: list[Entries] = []
        self._sample_batches: deque[LineSamples] = deque(maxlen=_MAX_SAMPLE_BATCHES)
        self._accounts: dict[RequestScope, _Account] = {}
        if earlier := self._record.requests:
            self._accounts[earlier.scope] = _Account(earlier)

    @property
    def is_server(self) -> bool:
        return self._record.requests is not None

    @property
    def _can_be_server(self) -> bool:
        return not (self._parser.has_trained or self._parser.has_data_loader)

    def take(self, entries: Entries, notes: list[Note]) -> Entries:
        """Take one reading of the journal, and return its entries without those that only concern requests."""
        if self._can_be_server:
            if len(entries):
                self._readings.append(entries)
            for note in notes:
                if isinstance(note, StackSample):
                    self._finder.take_sample(note)
                elif isinstance(note, LineSamples):
                    self._sample_batches.append(note)
                elif isinstance(note, CaptureState):
                    self._is_publishing = note.state == "publishing"
                    self._has_published |= self._is_publishing
        is_for_requests = (entries["kind"] == REQUEST_ENDS) | (entries["kind"] == REQUEST_INPUT)
        return entries[~is_for_requests] if is_for_requests.any() else entries

    def count(self) -> None:
        """Add the requests that have ended since the last call. Call this after the parser has parsed their steps."""
        readings = self._readings
        self._readings = []
        record = self._record
        if not self._can_be_server:
            record.requests = None
            self._accounts.clear()
            self._sample_batches.clear()
            return
        if readings:
            for scope, rows in self._finder.find(np.concatenate(readings)).items():
                self._accounts.setdefault(scope, _Account(Requests(scope))).add(rows, self._is_counted)
        chosen = self._choose()
        if chosen and not self.is_server:
            # These were judged by steps that held the waits for requests.
            record.slow_step_count = 0
            record.slow_steps = []
            record.stalls = {}
            record.slowdowns = []
        record.requests = chosen or record.requests

    def judge(self, now: int, has_ended: bool) -> bool:
        """Set the slow requests against the usual ones, and return whether requests have just slowed for good."""
        requests = self._record.requests
        if requests is None:
            return False
        if self._has_published:
            self._slow_requests.disturbed_until_ns = now
            self._has_published = self._is_publishing
        while self._sample_batches:
            self._slow_requests.add_samples(self._sample_batches.popleft())
        latest = self._accounts[requests.scope].latest
        return self._slow_requests.judge(requests, latest, list(self._finder.collections), now, has_ended)

    def figures(self) -> dict[str, float]:
        """Return the latest requests' percentiles and rate, under their names in `metrics()` and in TensorBoard."""
        requests = self._record.requests
        latest = self._accounts[requests.scope].latest[-KEPT_STEPS:] if requests else None
        if requests is None or latest is None or not len(latest):
            return {}
        milliseconds = np.sort(latest["ended"] - latest["began"]) / 1e6
        figures = {}
        for timer in ("request", "step") if _is_one_step_each(requests) else ("request",):
            for percent in PERCENTILES:
                figures[f"{timer}_ms/p{percent}"] = float(milliseconds[percent * len(latest) // 100])
        elapsed_ns = max(int(latest["ended"].max() - latest["began"].min()), 1)
        figures["throughput/requests_per_second"] = len(latest) / elapsed_ns * 1e9
        if _is_one_step_each(requests):
            figures["throughput/steps_per_second"] = figures["throughput/requests_per_second"]
        return figures

    def prepare_writing(self) -> None:
        """Take the waits for requests out of the record's steps, which run from one call of step() to the next."""
        record = self._record
        requests = record.requests
        if requests is None:
            return
        if _is_one_step_each(requests):
            record.timers["step"] = replace(requests.latency, buckets=dict(requests.latency.buckets))
            record.busy_us = requests.elapsed_us
        if record.spent:
            _split_off_idle_time(record.spent, requests)

    def _choose(self) -> Requests | None:
        """Return the requests of the best scope, or None if nothing shows that the job is a server."""
        finder = self._finder
        is_serving = self.is_server or finder.steps_on_several_threads or finder.waits_between_steps
        candidates = [self._accounts[scope].requests for scope in REQUEST_SCOPES if scope in self._accounts]
        most_steps = max((requests.steps for requests in candidates), default=0)
        for requests in candidates:
            count = requests.latency.count
            if count < _MIN_REQUESTS or requests.steps < _MIN_SHARE_OF_STEPS * most_steps:
                continue
            # A few work items with many steps each are loops, as those of a pool of clients are.
            if requests.scope in ("work_item", "queue") and requests.steps / count > count:
                continue
            if requests.scope == "step" and not finder.steps_on_several_threads:
                continue
            if is_serving or requests.scope in _SERVER_SCOPES:
                return requests
        return None


def _is_one_step_each(requests: Requests) -> bool:
    return requests.scope != "handed_on" and requests.steps <= _MAX_STEPS_PER_REQUEST * requests.latency.count


def _split_off_idle_time(spent: TimeSpent, requests: Requests) -> None:
    """Count the time without a request as idle, and none as a stall, since a long step may only have had none."""
    activities: tuple[JobActivity, ...] = ("training", "stall", "idle")
    total = spent.seconds_in(*activities)
    if not total:
        return
    # Outside a span or the model's call, a thread may still be at work on its request.
    if requests.scope in HANDLER_SCOPES:
        busy = min(requests.busy_us / 1e6, total)
    else:
        busy = total - spent.seconds_in("idle")
    waits = [part for part in spent.parts if part.activity == "idle"]
    longest_wait = max(waits, key=lambda part: part.seconds, default=Spent("idle", 0))
    new_parts = [Spent("training", busy), replace(longest_wait, seconds=max(total - busy, 0))]
    spent.parts = [part for part in spent.parts if part.activity not in activities]
    spent.parts += [part for part in new_parts if part.seconds]

    # In the chart, the stretches that are known to be idle stay so, and the others share the rest.
    in_steps = sum(time_slice.get("training", 0) + time_slice.get("stall", 0) for time_slice in spent.slices)
    busy_share = min(busy / in_steps, 1) if in_steps else 0
    for time_slice in spent.slices:
        seconds = time_slice.pop("training", 0) + time_slice.pop("stall", 0)
        if seconds:
            time_slice["training"] = seconds * busy_share
            time_slice["idle"] = time_slice.get("idle", 0) + seconds * (1 - busy_share)
