"""Gather what a server's slow requests do and what its usual ones do, and notice when requests slow for good.

analysis/findings/requests.py draws the conclusions. Latency rises with the load, so an event or a slowdown is only
told where a request is slow among those that ran under a like load.
"""

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from profiler.common.ranks import with_rank_prefix
from profiler.common.stack_names import Spot, name_stack
from profiler.common.stacks import FileNames, Stack, is_user_code
from profiler.common.waits import ThreadState, WaitKind
from profiler.records.journal_notes import JobDescription, LineSamples, LogLine, Message, News
from profiler.records.monitor_record import GC_STALL, RequestGroup, RequestLine, Requests, Slowdown, SlowStep
from profiler.watcher.request_finder import RequestRows
from profiler.watcher.slow_steps import NormalPace
from profiler.watcher.steps import Span
from profiler.watcher.tally import Tally

# A request is judged this long after its end. By then its samples have come, and those beside it have ended.
_SETTLING_NS = 2_000_000_000
# Requests are judged in batches of this many, against the median of the larger number, once there are the fewest.
_BATCH_REQUESTS = 32
_BASELINE_REQUESTS = 512
_MIN_BASELINE_REQUESTS = 16
# One turn of another thread at the GIL can make a request this much longer.
_MIN_EXTRA_NS = 5_000_000
# After a pause this long, caches are cold and clocks are low, which makes a request slower.
_COLD_AFTER_NS = 20_000_000
# Garbage collection is the cause of an extra time of which it has this share.
_GC_SHARE = 0.5
# A thread that holds a lock or the GIL is at work, or in one of these waits. Any other wait is for the job itself.
_WAITS_OF_A_HOLDER = (None, "sleep", "file", "socket")
# A slowdown has a line if this many samples show that line, and it has this share of the growth.
_MIN_SLOWDOWN_SAMPLES = 5
_MIN_SHARE_OF_GROWTH = 0.3
# These bound the watcher's memory and the record's size.
_MAX_SAMPLES = 8192
_MAX_JUDGED_SAMPLES = 2048
_MAX_LINES = 96
_MAX_LOADS = 24
_NOT_SAMPLED = "not sampled: the request was too short, or native code held the GIL"


class _Place(NamedTuple):
    spot: Spot
    waits_for: WaitKind | None


class _Sample(NamedTuple):
    time_ns: int
    thread: int
    place: _Place | None
    """None where an event loop runs none of the user's code."""
    beside: list[tuple[int, _Place]]
    """The threads that may have held others up at that moment, with their places."""


class _Load(NamedTuple):
    """Requests with the same load differ by less than `slowdown_factor` in how many others run beside them."""

    level: int
    is_cold: bool


class _Judged(NamedTuple):
    """What is known of one request."""

    step: int
    ended_ns: int
    latency_ns: int
    in_flight: float
    gc_ns: float
    input_size: int
    load: _Load
    samples: list[_Sample]


def time_inside(rows: RequestRows, starts_ns: NDArray[np.int64], ends_ns: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return, for each request, how much of these stretches lies in it, all together."""
    if not len(starts_ns):
        return np.zeros(len(rows), np.int64)
    edges_ns = np.concatenate([starts_ns, ends_ns])
    order = np.argsort(edges_ns, kind="stable")
    edges_ns = edges_ns[order]
    open_counts = np.cumsum(np.where(order < len(starts_ns), 1, -1))
    totals_ns = np.append(0, np.cumsum(open_counts[:-1] * np.diff(edges_ns)))

    def total_until(times_ns: NDArray[np.int64]) -> NDArray[np.int64]:
        times_ns = np.maximum(times_ns, edges_ns[0])
        edge = np.searchsorted(edges_ns, times_ns, side="right") - 1
        total_ns: NDArray[np.int64] = totals_ns[edge] + open_counts[edge] * (times_ns - edges_ns[edge])
        return total_ns

    return total_until(rows["ended"]) - total_until(rows["began"])


class SlowRequests:
    """Sorts requests into slow and usual ones, and adds up each kind's samples, collections, inputs and overlap."""

    def __init__(self, job: JobDescription, tally: Tally, send: Callable[[Message], object]) -> None:
        self.disturbed_until_ns = 0
        """Our own worker has competed for the cores until then, which is no slowdown of the job's."""
        self._job = job
        self._tally = tally
        self._send = send
        self._samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)
        self._judged_samples: deque[tuple[int, _Place | None]] = deque(maxlen=_MAX_JUDGED_SAMPLES)
        """The latest samples inside requests, each with the step of its request."""
        self._scope = ""
        self._judged_until_ns = 0
        self._latencies_ns: deque[int] = deque(maxlen=_BASELINE_REQUESTS)
        self._paces: dict[_Load, NormalPace] = {}
        self._logged_places: set[str] = set()

    def add_samples(self, batch: LineSamples) -> None:
        samples = batch.samples
        readings = list(zip(range(len(samples.stack)), samples.thread, samples.stack, samples.state, strict=True))
        readings += [(other.sample, other.thread, other.stack, other.state) for other in samples.other_threads]
        places: dict[tuple[int, ThreadState], _Place | None] = {}
        beside: defaultdict[int, list[tuple[int, _Place]]] = defaultdict(list)
        for index, thread, stack, state in sorted(readings):
            if (stack, state) not in places:
                places[stack, state] = _place_of(samples.stacks.stack(stack), state)
            place = places[stack, state]
            if place and place.waits_for in _WAITS_OF_A_HOLDER:
                beside[index].append((thread, place))
            self._samples.append(_Sample(batch.at + samples.after_ns[index], thread, place, beside[index]))

    def judge(self, requests: Requests, latest: RequestRows, collections: list[Span], now: int, is_last: bool) -> bool:
        """Judge those of the latest requests that have settled, and return whether they show a new slowdown."""
        if requests.scope != self._scope:
            self._scope = requests.scope
            self._judged_until_ns = 0
            self._latencies_ns.clear()
            self._paces.clear()
        is_due = latest["ended"] > self._judged_until_ns
        if not is_last:
            is_due &= latest["ended"] < now - _SETTLING_NS
        due = np.sort(latest[is_due], order="ended")
        if not len(due) or len(due) + len(self._latencies_ns) < _MIN_BASELINE_REQUESTS:
            return False
        self._judged_until_ns = int(due["ended"][-1])

        judged = self._look_into(due, latest, collections)
        has_slowed = False
        for start in range(0, len(judged), _BATCH_REQUESTS):
            batch = judged[start : start + _BATCH_REQUESTS]
            self._add_to_groups(requests, batch)
            # From step to step, a request holds its wait for the next, so its length says little.
            if requests.scope != "step":
                has_slowed |= self._compare_at_like_load(requests, batch)
        if requests.slowdown:
            self._review_slowdown(requests, requests.slowdown, is_new=has_slowed)
        return has_slowed

    def _look_into(self, due: RequestRows, latest: RequestRows, collections: list[Span]) -> list[_Judged]:
        latencies_ns = np.maximum(due["ended"] - due["began"], 1)
        in_flight = np.maximum(time_inside(due, latest["began"], latest["ended"]) / latencies_ns, 1)
        gc_starts_ns, gc_ends_ns = np.array(collections, np.int64).reshape(-1, 2).T
        gc_ns = time_inside(due, gc_starts_ns, gc_ends_ns)
        just_before = due.copy()
        just_before["ended"] = due["began"]
        just_before["began"] -= _COLD_AFTER_NS
        is_cold = time_inside(just_before, latest["began"], latest["ended"]) == 0

        samples = list(self._samples)
        times_ns = np.array([sample.time_ns for sample in samples], np.int64)
        firsts = np.searchsorted(times_ns, due["began"])
        lasts = np.searchsorted(times_ns, due["ended"])
        judged = []
        for index, (_, ended_ns, thread, step, _, input_size) in enumerate(due.tolist()):
            level = int(math.log(in_flight[index], self._job.monitor.slowdown_factor))
            own_samples = [sample for sample in samples[firsts[index] : lasts[index]] if sample.thread == thread]
            judged.append(
                _Judged(
                    step=step,
                    ended_ns=ended_ns,
                    latency_ns=int(latencies_ns[index]),
                    in_flight=float(in_flight[index]),
                    gc_ns=float(gc_ns[index]),
                    input_size=input_size,
                    load=_Load(min(level, _MAX_LOADS), bool(is_cold[index])),
                    samples=own_samples,
                )
            )
        return judged

    def _add_to_groups(self, requests: Requests, batch: list[_Judged]) -> None:
        self._latencies_ns.extend(request.latency_ns for request in batch)
        median_ns = sorted(self._latencies_ns)[len(self._latencies_ns) // 2]
        slow_ns = max(median_ns * self._job.monitor.slow_factor, median_ns + _MIN_EXTRA_NS)
        for request in batch:
            is_slow = request.latency_ns > slow_ns
            _add_to_group(requests.slow if is_slow else requests.usual, request)
            for sample in request.samples:
                self._judged_samples.append((request.step, sample.place))
                if sample.place:
                    _count_sample(requests, sample.place, is_slow, is_beside=False)
                for place in {place for thread, place in sample.beside if thread != sample.thread}:
                    _count_sample(requests, place, is_slow, is_beside=True)

    def _compare_at_like_load(self, requests: Requests, batch: list[_Judged]) -> bool:
        """Tell of the requests that are slow for their load, and return whether there is a new slowdown."""
        by_load: defaultdict[_Load, list[_Judged]] = defaultdict(list)
        for request in batch:
            by_load[request.load].append(request)
        has_slowed = False
        for load, alike in by_load.items():
            pace = self._paces.setdefault(load, NormalPace(self._job.monitor))
            for request in alike:
                if pace.normal_ns and pace.slow_ns and request.latency_ns > pace.slow_ns:
                    self._note_slow_request(request, pace.normal_ns)
            change = pace.observe(np.array([request.latency_ns for request in alike], np.int64))
            if change and requests.slowdown is None and alike[-1].ended_ns > self.disturbed_until_ns:
                has_slowed = True
                # Only some of the requests since then have had this load.
                step = max(alike[-1].step + 1 - change.steps * len(batch) // len(alike), 0)
                began_at = self._job.unix_seconds(alike[-1].ended_ns)
                requests.slowdown = Slowdown(step, began_at, change.before_ns / 1e3, change.after_ns / 1e3)
        return has_slowed

    def _review_slowdown(self, requests: Requests, slowdown: Slowdown, is_new: bool) -> None:
        """Drop the slowdown if the old latency is back. Otherwise find the line that has grown."""
        latest_ns = sorted(list(self._latencies_ns)[-_MIN_BASELINE_REQUESTS:])
        if not is_new and latest_ns[len(latest_ns) // 2] / 1e3 < (slowdown.before_us + slowdown.after_us) / 2:
            requests.slowdown = None
            return
        before = Counter(place for step, place in self._judged_samples if step < slowdown.step)
        after = Counter(place for step, place in self._judged_samples if step >= slowdown.step)
        growth_us = {
            place: count / after.total() * slowdown.after_us - before[place] / before.total() * slowdown.before_us
            for place, count in after.items()
            if place and before and count >= _MIN_SLOWDOWN_SAMPLES
        }
        extra_us = slowdown.after_us - slowdown.before_us
        place = max(growth_us, key=growth_us.__getitem__, default=None)
        if place and growth_us[place] >= _MIN_SHARE_OF_GROWTH * extra_us:
            slowdown.where = place.spot.where
            slowdown.location = place.spot.location
            slowdown.grew_us = min(growth_us[place], extra_us)
        if is_new:
            latencies = f"from {slowdown.before_us / 1e3:.1f} ms to {slowdown.after_us / 1e3:.1f} ms"
            predicate = f"have slowed {latencies} under the same load, as of step {slowdown.step}."
            self._warn(f"requests {predicate}")
            self._send(News("slowdown", slowdown.step, f"Requests {predicate}", slowdown.where))

    def _note_slow_request(self, request: _Judged, normal_ns: float) -> None:
        spots = Counter(sample.place.spot for sample in request.samples if sample.place)
        spot = max(spots, key=spots.__getitem__, default=None)
        if request.gc_ns > _GC_SHARE * (request.latency_ns - normal_ns):
            spot = None
            where = GC_STALL
        else:
            where = spot.where if spot else _NOT_SAMPLED
        slow_step = SlowStep(
            rank=self._job.rank,
            step=request.step,
            duration_us=request.latency_ns / 1e3,
            where=where,
            normal_us=normal_ns / 1e3,
            gc_us=request.gc_ns / 1e3,
            stack=[*spot.callers, spot.where] if spot else [],
            location=spot.location if spot else None,
        )
        self._tally.add_slow_step(slow_step)
        times = f"took {request.latency_ns / 1e6:.0f} ms, where {normal_ns / 1e6:.1f} ms is normal"
        text = f"request of step {request.step} {times}: {where}"
        self._send(News("slow_step", request.step, f"The {text}", spot.where if spot else None))
        if where not in self._logged_places and len(self._logged_places) < _MAX_LINES:
            self._logged_places.add(where)
            self._warn(f"the {text}")

    def _warn(self, text: str) -> None:
        self._send(LogLine(logging.WARNING, with_rank_prefix(self._job.rank, self._job.world_size, text)))


def _place_of(stack: Stack, state: ThreadState) -> _Place | None:
    if not stack:
        return None
    for frame in reversed(stack):
        if is_user_code(frame.file):
            break
        # The user's line beyond an event loop has only started the server.
        if frame.file.endswith("/asyncio/runners.py") or frame.function == "run_forever":
            return None
    waits_for = None if state == "python" or state == "operators" else state
    return _Place(name_stack(stack, FileNames()), waits_for)


def _add_to_group(group: RequestGroup, request: _Judged) -> None:
    group.count += 1
    group.total_us += request.latency_ns / 1e3
    group.gc_us += request.gc_ns / 1e3
    group.in_flight += request.in_flight
    group.samples += len(request.samples)
    if request.input_size:
        group.measured_inputs += 1
        group.input_size += request.input_size


def _count_sample(requests: Requests, place: _Place, is_slow: bool, is_beside: bool) -> None:
    """Add a sample to the record's line. Once there are too many lines, the one with the fewest samples makes room."""
    spot = place.spot
    lines = requests.lines
    key = (spot.location, place.waits_for, is_beside)
    line = next((line for line in lines if (line.location, line.waits_for, line.is_beside) == key), None)
    if line is None:
        if len(lines) >= _MAX_LINES:
            lines.remove(min(lines, key=lambda line: line.slow_samples + line.usual_samples))
        line = RequestLine(spot.where, spot.function, spot.location, list(spot.callers), place.waits_for, is_beside)
        lines.append(line)
    if is_slow:
        line.slow_samples += 1
    else:
        line.usual_samples += 1
