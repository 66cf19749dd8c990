"""Cut the journal's entries into steps, and keep the latest steps.

`StepParser` reads each entry once. Its result has the finished steps in two forms. `StepTable` has their durations and
timers as arrays, for the step figures. `Step` has what else a step holds, such as evaluation, a checkpoint or an
epoch's first batch, for the wall clock. All times are nanoseconds on the monotonic clock.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from profiler.records.journal import (
    BACKWARD,
    EPOCH,
    EPOCH_WITH_NEW_WORKERS,
    FORWARD,
    GC,
    IN_EVAL_MODE,
    LOADER,
    MODEL_INPUT,
    NO_GRAD,
    OPTIMIZER,
    PHASE_BEGINS,
    SAVE,
    STEP_BEGINS,
    TIMER,
    WALL_CLOCK_TIMERS,
    WITH_GRADIENTS,
    Entries,
)
from profiler.records.journal_notes import JobDescription
from profiler.records.monitor_record import RecentStep
from profiler.watcher.passes import MIN_ROLLOUT_PASSES, ModelInput, Passes, PassRun, Training, longer

KEPT_STEPS = 256
PERCENTILES = (50, 90, 99)
# These bound the watcher's memory.
_MAX_THREADS = 1024
_MAX_EDGES = 16_384
_MAX_SPANS = 64
_MAX_COMING_INPUTS = 1024
# This bounds the record's size.
_MAX_TIMERS_OF_RECENT_STEP = 16
# The usual time to fetch a batch is a moving average over about this many steps.
_FETCH_AVERAGE_STEPS = 4

_COLUMNS = ("kind", "name", "step", "thread", "at", "value")
_Entry = tuple[int, int, int, int, int, int]

Span = tuple[int, int]
"""A start and an end."""
SpanKind = Literal["save", "first_batch", "validation", "checkpoint"]
"""The last two are a trainer's own timers."""


@dataclass(slots=True)
class Step:
    """The time from one call of step() to the next, on any thread. Steps follow each other without a gap."""

    number: int
    began_ns: int
    end_ns: int = 0
    spans: dict[SpanKind, list[Span]] = field(default_factory=dict)
    passes: Passes | None = None
    """The longest run in the step."""
    backward_passes: int = 0
    first_backward_ns: int = 0

    def add_span(self, kind: SpanKind, start_ns: int, end_ns: int) -> None:
        """Add a span. Beyond a limit it is joined to the last one, so that their total length stays right."""
        spans = self.spans.setdefault(kind, [])
        if len(spans) >= _MAX_SPANS:
            earlier_start_ns, earlier_end_ns = spans.pop()
            start_ns -= earlier_end_ns - earlier_start_ns
        spans.append((start_ns, end_ns))


class StepTable(NamedTuple):
    """Finished steps whose duration is known. Each array has one item for each step."""

    steps: NDArray[np.int64]
    ends: NDArray[np.int64]
    durations: NDArray[np.int64]
    """The time since the same thread's step before."""
    gaps: NDArray[np.int64]
    """The time since any thread's step before."""
    timers: dict[str, dict[int, int]]
    """For each timer, its total by step."""

    def split(self, step: int) -> tuple["StepTable | None", "StepTable | None"]:
        """Return the steps before that one, and the rest. None stands for no steps."""
        is_before = self.steps < step
        if is_before.all():
            return self, None
        if not is_before.any():
            return None, self
        return self._select(is_before), self._select(~is_before)

    def _select(self, is_chosen: NDArray[np.bool_]) -> "StepTable":
        steps = set(self.steps[is_chosen].tolist())
        timers = {}
        for name, by_step in self.timers.items():
            timers[name] = {step: by_step[step] for step in steps & by_step.keys()}
        return StepTable(
            self.steps[is_chosen], self.ends[is_chosen], self.durations[is_chosen], self.gaps[is_chosen], timers
        )


class ParsedSteps(NamedTuple):
    """The steps that have finished since the last parse."""

    steps_by_reading: list[list[Step]]
    """All of them, in one list for each reading of the journal."""
    table: StepTable | None
    """Those whose duration is known, if there are any."""


class Edge(NamedTuple):
    """The beginning or the end of a phase, or the beginning of a step. Without a GPU, both times are the host's."""

    host_ns: int
    device_ns: int
    kind: int
    name: int
    step: int


class StepParser:
    """Collects the journal's entries, and cuts them into steps when it is asked to."""

    def __init__(self, job: JobDescription, name_of: Callable[[int], str]) -> None:
        self.phases = PhaseTimers(keeps_edges=job.world_size > 1)
        self.on_device = False
        """The latest step was timed on a GPU."""
        self.has_data_loader = False
        self.restarts_workers = False
        """A DataLoader has started new workers for an epoch."""
        self.has_run_without_gradients = False
        self.training = Training()
        self.is_in_forward = False
        self.unparsed_entries = 0
        self.longest_unparsed_step_ns = 0
        self.latest_pace_ns = 0
        """The mean length of the steps in the latest reading that had any."""

        self._name_of = name_of
        self._readings: list[Entries] = []
        self._latest_read_mark_ns = job.began_ns
        # A mark is the entry that step() writes. These three come from the latest mark that has been parsed.
        self._open_step = Step(job.first_step, job.began_ns)
        self._mark_ns = job.began_ns
        self._thread = job.thread
        self._mark_ns_by_thread = {job.thread: job.began_ns}
        self._run = PassRun()
        self._input = ModelInput()
        self._coming_inputs: deque[tuple[int, ModelInput]] = deque(maxlen=_MAX_COMING_INPUTS)
        """Each with the host's time from which it holds. On a GPU, the entries of its passes come later."""
        self._latest_fetch: Span = (0, 0)
        self._usual_fetch_ns = 0
        self._is_new_epoch = False

    @property
    def has_trained(self) -> bool:
        """Whether a backward pass has finished."""
        return self.phases.has_timed_backward

    @property
    def has_begun_work(self) -> bool:
        """Whether the open step has taken a batch or run the model."""
        return bool(self._run.events or self._open_step.passes)

    def add(self, entries: Entries) -> None:
        """Keep one reading of the journal for `parse`, and note cheaply how long its steps are."""
        if not len(entries):
            return
        self._readings.append(entries)
        self.unparsed_entries += len(entries)
        marks_ns = entries["at"][entries["kind"] == STEP_BEGINS]
        if len(marks_ns):
            gaps = np.diff(marks_ns, prepend=self._latest_read_mark_ns)
            self._latest_read_mark_ns = int(marks_ns[-1])
            self.longest_unparsed_step_ns = max(self.longest_unparsed_step_ns, int(gaps.max()))
            self.latest_pace_ns = int(gaps.sum()) // len(gaps)

    def parse(self) -> ParsedSteps:
        """Parse the entries that have been added, and return the steps that have finished in them."""
        readings = self._readings
        if not readings:
            return ParsedSteps([], None)
        self._readings = []
        self.unparsed_entries = 0
        self.longest_unparsed_step_ns = 0

        entries = np.concatenate(readings)
        is_mark = entries["kind"] == STEP_BEGINS
        mark_threads = entries["thread"][is_mark]
        self.phases.prepare({self._thread, *mark_threads[-KEPT_STEPS:].tolist()})
        if len(self._mark_ns_by_thread) > _MAX_THREADS and (mark_threads != self._thread).any():
            self._mark_ns_by_thread.clear()

        rows = zip(*(entries[column].tolist() for column in _COLUMNS), strict=True)
        table_values: list[int] = []
        steps_by_reading = [self._parse_entries(islice(rows, len(reading)), table_values) for reading in readings]
        if not len(mark_threads):
            return ParsedSteps(steps_by_reading, None)
        self.on_device = bool(entries["value"][is_mark][-1])
        timers = self._take_finished_timers()
        if not table_values:
            return ParsedSteps(steps_by_reading, None)
        numbers, ends, durations, gaps = np.fromiter(table_values, np.int64).reshape(-1, 4).T
        return ParsedSteps(steps_by_reading, StepTable(numbers, ends, durations, gaps, timers))

    def open_step_until(self, now: int) -> Step:
        """Return the open step as it would be if it ended now."""
        step = self._open_step
        passes = longer(step.passes, self._run.passes())
        return replace(step, end_ns=max(now, step.began_ns), passes=passes)

    def _parse_entries(self, entries: Iterable[_Entry], table_values: list[int]) -> list[Step]:
        """Return the steps that finish in these entries, and append their rows to `table_values`."""
        finished = []
        add_edge = self.phases.add_edge
        for kind, name, step, thread, time_ns, value in entries:
            if kind == STEP_BEGINS:
                # On a GPU, the mark of a step is an edge too.
                if value > 0:
                    add_edge(kind, name, step, thread, time_ns, value)
                finished.append(self._begin_step(step, thread, time_ns, table_values))
            elif kind == TIMER:
                self._take_timer(name, step, thread, time_ns, value)
            elif kind == MODEL_INPUT:
                model_input = ModelInput(value, bool(name & IN_EVAL_MODE), bool(name & WITH_GRADIENTS))
                self._coming_inputs.append((time_ns, model_input))
            else:
                add_edge(kind, name, step, thread, time_ns, value)
                if name == FORWARD:
                    self.is_in_forward = kind == PHASE_BEGINS
                    self._run.add_event(FORWARD, time_ns, kind == PHASE_BEGINS)
                    if kind == PHASE_BEGINS:
                        self._take_input(value or time_ns)
                elif name == LOADER and thread == self._thread:
                    self._take_fetch(time_ns, kind == PHASE_BEGINS)
                elif name == BACKWARD and kind == PHASE_BEGINS:
                    self._begin_backward(time_ns)
        return finished

    def _begin_step(self, number: int, thread: int, time_ns: int, table_values: list[int]) -> Step:
        """Finish the open step and return it. If its duration is known, append its row to `table_values`."""
        if self._run.events:
            self._end_run()
        finished = self._open_step
        finished.end_ns = time_ns if time_ns > finished.began_ns else finished.began_ns

        # A full journal drops marks, and racing threads can swap them. Only two marks in order give a duration.
        gap_ns = time_ns - self._mark_ns
        if number == finished.number + 1 and gap_ns >= 0:
            duration_ns = gap_ns
            if thread != self._thread:
                # A step lasts from the same thread's step before. For a thread's first, another's is all there is.
                duration_ns = max(time_ns - self._mark_ns_by_thread.get(thread, self._mark_ns), 0)
            table_values += (finished.number, time_ns, duration_ns, gap_ns)

        self._open_step = Step(number, finished.end_ns)
        self._mark_ns = time_ns
        self._mark_ns_by_thread[thread] = time_ns
        self._thread = thread
        self.is_in_forward = False
        return finished

    def _take_timer(self, name: int, step: int, thread: int, end_ns: int, duration_ns: int) -> None:
        start_ns = end_ns - duration_ns
        if name not in WALL_CLOCK_TIMERS:
            self.phases.totals[name][step] += duration_ns
            timer = None if name == GC else self._name_of(name)
            if timer == "validation":
                self._open_step.add_span("validation", start_ns, end_ns)
            elif timer == "checkpoint":
                self._open_step.add_span("checkpoint", start_ns, end_ns)
        elif name == NO_GRAD:
            self._run.counts[NO_GRAD] += 1
            self.has_run_without_gradients = True
        elif name == SAVE:
            # A save on another thread holds nothing up, but is a checkpoint all the same.
            self._open_step.add_span("save", start_ns if thread == self._thread else end_ns, end_ns)
        elif thread == self._thread:
            self.restarts_workers |= name == EPOCH_WITH_NEW_WORKERS
            self._begin_epoch(start_ns, end_ns)

    def _begin_epoch(self, start_ns: int, end_ns: int) -> None:
        """Take the time in which a DataLoader has made its iterator."""
        events = self._run.events
        if events and events[-1][0] == LOADER and self._latest_fetch[1] <= start_ns:
            # The fetch that ended the last epoch also ended its workers.
            self._open_step.add_span("first_batch", *self._latest_fetch)
        self._open_step.add_span("first_batch", start_ns, end_ns)
        self._run.add_event(EPOCH, start_ns, begins=True)
        self._is_new_epoch = True

    def _take_fetch(self, time_ns: int, begins: bool) -> None:
        """Take the beginning or the end of the stepping thread's wait for a batch."""
        self._run.add_event(LOADER, time_ns, begins)
        if begins:
            self._latest_fetch = (time_ns, time_ns)
            return
        start_ns = self._latest_fetch[0] or time_ns
        self._latest_fetch = (start_ns, time_ns)
        if self._is_new_epoch:
            # Only what the first batch takes beyond a usual one is the cost of the new epoch.
            self._is_new_epoch = False
            self._open_step.add_span("first_batch", min(start_ns + self._usual_fetch_ns, time_ns), time_ns)
        elif self._run.counts[LOADER] == 1:
            self._usual_fetch_ns += (time_ns - start_ns - self._usual_fetch_ns) // _FETCH_AVERAGE_STEPS

    def _take_input(self, host_ns: int) -> None:
        """Note the input of the forward pass that the host began at that time."""
        while self._coming_inputs and self._coming_inputs[0][0] <= host_ns:
            _, self._input = self._coming_inputs.popleft()
        self._run.add_input(self._input)

    def _begin_backward(self, time_ns: int) -> None:
        step = self._open_step
        step.backward_passes += 1
        step.first_backward_ns = step.first_backward_ns or time_ns
        if not self._run.events:
            return
        training = self.training
        if self._input.has_gradients:
            training.latest_input = self._input
        if self.has_trained:
            training.takes_batches = self._run.counts[LOADER] > 0
        self._end_run(time_ns)
        if not self.has_trained and step.passes and step.passes.without_gradients >= MIN_ROLLOUT_PASSES:
            training.began_with_passes = True

    def _end_run(self, backward_ns: int | None = None) -> None:
        self._open_step.passes = longer(self._open_step.passes, self._run.passes(backward_ns))
        self._run.clear()

    def _take_finished_timers(self) -> dict[str, dict[int, int]]:
        """Return the timers of the steps before the open one, by name and step."""
        totals = self.phases.take_totals(before_step=self._open_step.number)
        timers = {self._name_of(number): by_step for number, by_step in totals.items()}
        self.has_data_loader |= "loader" in timers
        # A loader that is given to `timed` is seen twice.
        for step, nanoseconds in timers.pop("loader", {}).items():
            waits = timers.setdefault("data", {})
            waits[step] = max(waits.get(step, 0), nanoseconds)
        return timers


class PhaseTimers:
    """Pairs the beginnings and the ends of phases on each thread, and adds up their times by step."""

    def __init__(self, keeps_edges: bool) -> None:
        self.totals: defaultdict[int, defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))
        """The time so far, by the number of the timer's name and then by step."""
        self.edges: deque[Edge] = deque(maxlen=_MAX_EDGES)
        """The latest edges. Only a job with several ranks needs them."""
        self.has_timed_backward = False
        self._keeps_edges = keeps_edges
        self._stepping_threads: set[int] = set()
        self._began_ns: dict[tuple[int, int], int] = {}
        """When each open phase began, by its thread and its name."""
        self._backward_depths: dict[int, int] = {}

    @property
    def is_in_a_phase(self) -> bool:
        return bool(self._began_ns)

    def prepare(self, stepping_threads: set[int]) -> None:
        """Get ready for more edges, among which these threads call step()."""
        self._stepping_threads = stepping_threads
        # Threads that end in the middle of a phase leave it open for good.
        if len(self._began_ns) > _MAX_THREADS:
            self._began_ns.clear()

    def add_edge(self, kind: int, name: int, step: int, thread: int, time_ns: int, host_ns: int) -> None:
        """Take an entry that is no timer. `host_ns` is 0 unless `time_ns` is a GPU's."""
        # Activation checkpointing runs models and backward passes inside a backward pass. Those do not count again.
        is_nested = thread in self._backward_depths
        if name == BACKWARD:
            depth = self._backward_depths.pop(thread, 0) + (1 if kind == PHASE_BEGINS else -1)
            if depth > 0:
                self._backward_depths[thread] = depth
            else:
                is_nested = False
        if is_nested:
            return
        # A loader on another thread holds nothing up.
        if name == LOADER and kind != STEP_BEGINS and thread not in self._stepping_threads:
            return

        if self._keeps_edges:
            self.edges.append(Edge(host_ns or time_ns, time_ns, kind, name, step))
        if kind == PHASE_BEGINS:
            self._began_ns[thread, name] = time_ns
            return
        if kind == STEP_BEGINS:
            return
        start_ns = self._began_ns.pop((thread, name), None)
        if start_ns is None:
            return
        self.totals[name][step] += time_ns - start_ns if time_ns > start_ns else 0
        if name == BACKWARD:
            self.has_timed_backward = True
            # With a closure, forward and backward run inside the optimizer's step.
            if (thread, OPTIMIZER) in self._began_ns:
                self._began_ns[thread, OPTIMIZER] = time_ns

    def take_totals(self, before_step: int) -> dict[int, dict[int, int]]:
        """Remove and return the totals of the steps before that one."""
        finished = {}
        for name in list(self.totals):
            by_step = dict(self.totals.pop(name))
            open_steps = [step for step in by_step if step >= before_step]
            for step in open_steps:
                self.totals[name][step] = by_step.pop(step)
            finished[name] = by_step
        return finished


class KeptStep(NamedTuple):
    """One row of a `StepTable`, with what the monitor has made of it."""

    step: int
    end_ns: int
    duration_ns: int
    gap_ns: int
    timers: dict[str, int]
    is_counted: bool
    is_slow: bool

    @property
    def began_ns(self) -> int:
        return self.end_ns - self.duration_ns

    @property
    def is_usual(self) -> bool:
        return self.is_counted and not self.is_slow


class StepLog:
    """The latest finished steps."""

    def __init__(self, job: JobDescription) -> None:
        self.kept: deque[KeptStep] = deque(maxlen=KEPT_STEPS)
        self._job = job

    def keep(self, table: StepTable, is_counted: NDArray[np.bool_], is_slow: NDArray[np.bool_]) -> None:
        arrays = (table.steps, table.ends, table.durations, table.gaps, is_counted, is_slow)
        columns = [array[-KEPT_STEPS:].tolist() for array in arrays]
        for step, end_ns, duration_ns, gap_ns, was_counted, was_slow in zip(*columns, strict=True):
            timers = {name: by_step[step] for name, by_step in table.timers.items() if step in by_step}
            self.kept.append(KeptStep(step, end_ns, duration_ns, gap_ns, timers, was_counted, was_slow))

    def recent(self, count: int, where_by_step: dict[int, str], until_step: int | None = None) -> list[RecentStep]:
        """Return the latest `count` steps up to `until_step`, as the record has them."""
        steps = [kept for kept in self.kept if until_step is None or kept.step <= until_step]
        recent = []
        for kept in steps[-count:]:
            timers = islice(kept.timers.items(), _MAX_TIMERS_OF_RECENT_STEP)
            recent.append(
                RecentStep(
                    step=kept.step,
                    at=round(self._job.unix_seconds(kept.began_ns), 3),
                    duration_us=kept.duration_ns // 1000,
                    timers={name: nanoseconds // 1000 for name, nanoseconds in timers},
                    where=where_by_step.get(kept.step),
                )
            )
        return recent

    def figures(self) -> dict[str, float]:
        """Return percentiles and throughput over the kept steps that count, or over all while none does."""
        steps = [kept for kept in self.kept if kept.is_counted] or list(self.kept)
        milliseconds_by_timer = defaultdict(list)
        for kept in steps:
            milliseconds_by_timer["step"].append(kept.duration_ns / 1e6)
            for name, nanoseconds in kept.timers.items():
                milliseconds_by_timer[name].append(nanoseconds / 1e6)

        figures = {}
        for name, milliseconds in milliseconds_by_timer.items():
            milliseconds.sort()
            for percent in PERCENTILES:
                figures[f"{name}_ms/p{percent}"] = milliseconds[percent * len(milliseconds) // 100]
        busy_ns = sum(kept.gap_ns for kept in steps)
        if busy_ns:
            figures |= throughput_figures(len(steps) / busy_ns * 1e9, self._job.monitor.samples_per_step)
        return figures


def throughput_figures(steps_per_second: float, samples_per_step: float | None) -> dict[str, float]:
    """Return the throughput under the names that it has in `metrics()` and in TensorBoard."""
    figures = {"throughput/steps_per_second": steps_per_second}
    if samples_per_step:
        figures["throughput/samples_per_second"] = steps_per_second * samples_per_step
    return figures
