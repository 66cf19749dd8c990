"""
Cut the journal into steps, each with what else it holds: evaluation, a checkpoint, or an epoch's first batch.

Turn the journal's entries into finished steps, and keep the latest.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from profiler.records import journal
from profiler.records.journal import (
    BACKWARD,
    FORWARD,
    LOADER,
    OPTIMIZER,
    PHASE_BEGINS,
    STEP_BEGINS,
    TIMELINE_ONLY,
    TIMER,
    Entries,
)
from profiler.records.journal_notes import JobDescription
from profiler.records.monitor_record import RecentStep

KEPT_STEPS = 256
_MAX_THREADS, _MAX_EDGES = 1024, 16_384
_PERCENTS = (50, 90, 99)
_COLUMNS = ("kind", "name", "step", "thread", "at", "value")


class Finished(NamedTuple):
    """Times are monotonic nanoseconds."""

    steps: NDArray[np.int64]
    ends: NDArray[np.int64]
    durations: NDArray[np.int64]
    gaps: NDArray[np.int64]
    """Since any thread's step before."""
    timers: dict[str, dict[int, int]]

    def split(self, step: int) -> tuple["Finished | None", "Finished | None"]:
        """Those before that step, and the rest."""
        is_before = self.steps < step
        if is_before.all() or not is_before.any():
            return (self, None) if is_before.all() else (None, self)
        return self._only(is_before), self._only(~is_before)

    def _only(self, is_chosen: NDArray[np.bool_]) -> "Finished":
        steps = set(self.steps[is_chosen].tolist())
        timers = {name: {step: own[step] for step in steps & own.keys()} for name, own in self.timers.items()}
        return Finished(
            self.steps[is_chosen], self.ends[is_chosen], self.durations[is_chosen], self.gaps[is_chosen], timers
        )


class KeptStep(NamedTuple):
    step: int
    end: int
    duration: int
    gap: int
    timers: dict[str, int]
    is_counted: bool
    is_slow: bool


class Edge(NamedTuple):
    """Of a phase or a step. Without a device, both times are the host's."""

    on_host: int
    on_device: int
    kind: int
    name: int
    step: int


class StepLog:
    def __init__(self, job: JobDescription, name_of: Callable[[int], str]) -> None:
        self.kept: deque[KeptStep] = deque(maxlen=KEPT_STEPS)
        self.edges: deque[Edge] = deque(maxlen=_MAX_EDGES)
        self.on_device = self.has_trained = self.has_data_loader = False
        self.waiting = self.longest_waiting_ns = self.latest_pace_ns = 0
        """How many entries wait for `take_finished`, the longest step among them, and the mean of the latest."""
        self._job, self._name_of = job, name_of
        self._batches: list[Entries] = []
        self._last_mark, self._latest_at = (job.first_step, job.began_ns, job.thread), job.began_ns
        self._last_of_thread = {job.thread: job.began_ns}
        self._phase_began: dict[tuple[int, int], int] = {}
        self._backward_depth: dict[int, int] = {}
        self._unfinished: defaultdict[int, defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))

    def take(self, entries: Entries) -> None:
        if len(entries):
            self._batches.append(entries)
            self.waiting += len(entries)
            if len(marks := entries["at"][entries["kind"] == STEP_BEGINS]):
                gaps, self._latest_at = np.diff(marks, prepend=self._latest_at), int(marks[-1])
                self.longest_waiting_ns = max(self.longest_waiting_ns, int(gaps.max()))
                self.latest_pace_ns = int(gaps.sum()) // len(gaps)

    def take_finished(self) -> Finished | None:
        if not self._batches:
            return None
        entries, self._batches, self.waiting, self.longest_waiting_ns = np.concatenate(self._batches), [], 0, 0
        is_mark = entries["kind"] == STEP_BEGINS
        marks = entries[is_mark]
        # Beside a device, the mark of a step is an edge too.
        self._add_timers(entries[~is_mark | (entries["value"] > 0)], self._last_mark[2], marks)
        if not len(marks):
            return None
        self.on_device = bool(marks["value"][-1])
        numbers, times, threads = (
            np.append(last, marks[column])
            for last, column in zip(self._last_mark, ("step", "at", "thread"), strict=True)
        )
        self._last_mark, gaps = (int(numbers[-1]), int(times[-1]), int(threads[-1])), np.diff(times)
        # A full journal drops marks, and racing threads can swap them. Only two marks in order make a step.
        is_step = (np.diff(numbers) == 1) & (gaps >= 0)
        durations = self._own_durations(times, threads) if (threads != threads[0]).any() else gaps
        self._last_of_thread[self._last_mark[2]] = self._last_mark[1]
        timers = self._take_timers(before_step=self._last_mark[0])
        if not is_step.any():
            return None
        return Finished(numbers[:-1][is_step], times[1:][is_step], durations[is_step], gaps[is_step], timers)

    def keep(self, finished: Finished, is_counted: NDArray[np.bool_], is_slow: NDArray[np.bool_]) -> None:
        columns = (values[-KEPT_STEPS:].tolist() for values in (*finished[:4], is_counted, is_slow))
        for step, end, duration, gap, counts, was_slow in zip(*columns, strict=True):
            timers = {name: by_step[step] for name, by_step in finished.timers.items() if step in by_step}
            self.kept.append(KeptStep(step, end, duration, gap, timers, counts, was_slow))

    def recent(self, count: int, places: dict[int, str], until_step: int | None = None) -> list[RecentStep]:
        kept = [one for one in self.kept if until_step is None or one.step <= until_step]
        return [
            RecentStep(
                step=one.step,
                at=round(self._job.unix_seconds(one.end - one.duration), 3),
                duration_us=one.duration // 1000,
                timers={name: nanoseconds // 1000 for name, nanoseconds in list(one.timers.items())[:16]},
                where=places.get(one.step),
            )
            for one in kept[-count:]
        ]

    def figures(self) -> dict[str, float]:
        """Over the kept steps that count, or over all while none does."""
        kept = [one for one in self.kept if one.is_counted] or list(self.kept)
        by_timer = defaultdict(list)
        for one in kept:
            for name, nanoseconds in (("step", one.duration), *one.timers.items()):
                by_timer[name].append(nanoseconds / 1e6)
        figures = {
            f"{name}_ms/p{percent}": sorted(times)[percent * len(times) // 100]
            for name, times in by_timer.items()
            for percent in _PERCENTS
        }
        if busy := sum(one.gap for one in kept):
            figures["throughput/steps_per_second"] = speed = len(kept) / busy * 1e9
            if samples_per_step := self._job.monitor.samples_per_step:
                figures["throughput/samples_per_second"] = speed * samples_per_step
        return figures

    def _add_timers(self, entries: Entries, stepping_thread: int, marks: Entries) -> None:
        """Pair the beginnings and the ends of phases."""
        began, depths, totals = self._phase_began, self._backward_depth, self._unfinished
        if len(began) > _MAX_THREADS:
            began.clear()  # Of threads that have ended in the middle of a phase.
        stepping_threads = {stepping_thread, *marks["thread"][-KEPT_STEPS:].tolist()}
        edges = self.edges if self._job.world_size > 1 else None
        for kind, name, step, thread, at, value in zip(*(entries[column].tolist() for column in _COLUMNS), strict=True):
            if kind == TIMER:
                if name not in TIMELINE_ONLY:
                    totals[name][step] += value
                continue
            # Checkpointing runs models and backward passes inside one. A loader on another thread holds nothing up.
            is_nested = thread in depths
            if name == BACKWARD:
                if (depth := depths.pop(thread, 0) + (1 if kind == PHASE_BEGINS else -1)) > 0:
                    depths[thread] = depth
                is_nested = is_nested and depth > 0
            if is_nested or (name == LOADER and kind != STEP_BEGINS and thread not in stepping_threads):
                continue
            if edges is not None:
                edges.append(Edge(value or at, at, kind, name, step))
            if kind == PHASE_BEGINS:
                began[thread, name] = at
            elif kind != STEP_BEGINS and (start := began.pop((thread, name), None)) is not None:
                totals[name][step] += at - start if at > start else 0
                if name == BACKWARD:
                    self.has_trained = True
                    # With a closure, forward and backward run inside the optimizer's step.
                    if (thread, OPTIMIZER) in began:
                        began[thread, OPTIMIZER] = at

    def _take_timers(self, before_step: int) -> dict[str, dict[int, int]]:
        timers = {}
        for number, by_step in list(self._unfinished.items()):
            own = timers[self._name_of(number)] = dict(self._unfinished.pop(number))
            for step in [step for step in by_step if step >= before_step]:
                self._unfinished[number][step] = own.pop(step)
        self.has_data_loader |= "loader" in timers
        # A loader that is given to `timed` is seen twice.
        for step, nanoseconds in timers.pop("loader", {}).items():
            waits = timers.setdefault("data", {})
            waits[step] = max(waits.get(step, 0), nanoseconds)
        return timers

    def _own_durations(self, times: NDArray[np.int64], threads: NDArray[np.int64]) -> NDArray[np.int64]:
        """A step lasts from the same thread's step before. For a thread's first, another's is all there is."""
        durations = []
        if len(self._last_of_thread) > _MAX_THREADS:
            self._last_of_thread.clear()
        for before, at, thread in zip(times.tolist(), times[1:].tolist(), threads[1:].tolist(), strict=False):
            durations.append(max(at - self._last_of_thread.get(thread, before), 0))
            self._last_of_thread[thread] = at
        return np.array(durations, np.int64)


Span = tuple[int, int]
_COLUMNS_OF_STEP_PARTS = ("kind", "name", "step", "thread", "at", "value")
_MAX_SPANS = 64


@dataclass(slots=True)
class Passes:
    """Batches and forward passes that no backward pass has followed."""

    span: Span = (0, 0)
    count: int = 0
    without_gradients: int = 0


@dataclass(slots=True)
class StepParts:
    number: int
    began: int
    end: int = 0
    spans: dict[str, list[Span]] = field(default_factory=dict)
    """Of `save`, `first_batch`, and a trainer's `validation` and `checkpoint`."""
    passes: Passes | None = None
    """The longest run of them."""

    def add(self, name: str, start: int, end: int) -> None:
        spans = self.spans.setdefault(name, [])
        if len(spans) >= _MAX_SPANS:
            earlier_start, earlier_end = spans.pop()
            start -= earlier_end - earlier_start
        spans.append((start, end))


class StepCutter:
    def __init__(self, job: JobDescription, name_of: Callable[[int], str]) -> None:
        self.open = StepParts(job.first_step, job.began_ns)
        self.restarts_workers = self.has_served = self.is_in_forward = False
        """`has_served` says that the model has run without gradients."""
        self._name_of, self._thread = name_of, job.thread
        self._events: deque[tuple[int, int]] = deque(maxlen=4)
        """The latest since the last backward pass or step, with when they began."""
        self._counts, self._first_at, self._last_at = Counter[int](), 0, 0
        self._fetch: Span = (0, 0)
        self._usual_fetch_ns, self._is_new_epoch = 0, False

    @property
    def has_begun_work(self) -> bool:
        """Whether the open step has taken a batch or run the model."""
        return bool(self._events or self.open.passes)

    def take(self, entries: Entries) -> Iterator[StepParts]:
        """Yields the steps that have finished."""
        for kind, name, step, thread, at, value in zip(
            *(entries[column].tolist() for column in _COLUMNS_OF_STEP_PARTS), strict=True
        ):
            if kind == STEP_BEGINS:
                self._end_run(is_trained_on=False)
                finished, self._thread, self.is_in_forward = self.open, thread, False
                finished.end = max(at, finished.began)
                self.open = StepParts(step, finished.end)
                yield finished
            elif kind == TIMER:
                if name != journal.GC:
                    self._take_timer(name, thread, at - value, at)
            elif name == FORWARD:
                self.is_in_forward = kind == PHASE_BEGINS
                self._note(name, at, begins=self.is_in_forward)
            elif name == LOADER and thread == self._thread:
                self._take_fetch(at, begins=kind == PHASE_BEGINS)
            elif name == BACKWARD and kind == PHASE_BEGINS:
                self._end_run(is_trained_on=True)

    def open_until(self, now: int) -> StepParts:
        step = self.open
        return StepParts(
            step.number, step.began, max(now, step.began), step.spans, _longer(step.passes, self._run(False))
        )

    def _take_timer(self, name: int, thread: int, start: int, end: int) -> None:
        if name == journal.NO_GRAD:
            self._counts[name] += 1
            self.has_served = True
        elif name == journal.SAVE:
            # A save on another thread holds nothing up, but is a checkpoint all the same.
            self.open.add("save", start if thread == self._thread else end, end)
        elif name in (journal.EPOCH, journal.EPOCH_WITH_NEW_WORKERS) and thread == self._thread:
            self.restarts_workers |= name == journal.EPOCH_WITH_NEW_WORKERS
            if self._events and self._events[-1][0] == LOADER and self._fetch[1] <= start:
                self.open.add(
                    "first_batch", *self._fetch
                )  # The fetch that ended the last epoch also ended its workers.
            self.open.add("first_batch", start, end)
            self._note(journal.EPOCH, start, begins=True)
            self._is_new_epoch = True
        elif (timer := self._name_of(name)) in ("validation", "checkpoint"):
            self.open.add(timer, start, end)

    def _take_fetch(self, at: int, begins: bool) -> None:
        self._note(LOADER, at, begins)
        start, end = self._fetch = (at, at) if begins else (self._fetch[0] or at, at)
        if not begins and self._is_new_epoch:
            self._is_new_epoch = False
            self.open.add("first_batch", min(start + self._usual_fetch_ns, end), end)
        elif not begins and self._counts[LOADER] == 1:
            self._usual_fetch_ns += (end - start - self._usual_fetch_ns) // 4

    def _note(self, name: int, at: int, begins: bool) -> None:
        if begins:
            self._first_at = self._first_at or at
            self._events.append((name, at))
            self._counts[name] += 1
        self._last_at = at

    def _end_run(self, is_trained_on: bool) -> None:
        if self._events:
            self.open.passes = _longer(self.open.passes, self._run(is_trained_on))
            self._events.clear()
            self._counts.clear()
            self._first_at = 0

    def _run(self, is_trained_on: bool) -> Passes | None:
        """Without the last batch and forward pass, if the backward pass is theirs."""
        events, counts, end = list(self._events), self._counts, self._last_at
        fetches, forwards = counts[LOADER], counts[FORWARD]
        for name in (FORWARD, LOADER, journal.EPOCH) if is_trained_on else ():
            if events and events[-1][0] == name:
                end = events.pop()[1]
                fetches, forwards = fetches - (name == LOADER), forwards - (name == FORWARD)
        if (count := max(fetches, forwards)) <= 0:
            return None
        if count > 1 and events:
            # The last one takes about as long as the others. What comes after that is something else.
            each = (events[-1][1] - self._first_at) // (count - 1)
            end = min(end, events[-1][1] + 2 * each) if is_trained_on else end + each
        return Passes((self._first_at, end), count, counts[journal.NO_GRAD])


def _longer(one: Passes | None, other: Passes | None) -> Passes | None:
    return other if one is None or (other and other.count > one.count) else one
