"""Give every second since the process's start one activity.

What the probes have timed comes first. Of the rest of a step, its usual length is training. Only what it takes beyond
that is evaluation, or is told from the stack samples. A step that is long because it does more of the job's own work,
as one with a rollout does, is training too.
"""

import dataclasses
from collections import Counter, deque
from collections.abc import Callable
from itertools import zip_longest
from typing import Literal, NamedTuple

from msgspec.structs import replace

from profiler.common.stack_names import NameLine
from profiler.common.stacks import Stack
from profiler.records.attempt import ActivityDetail, JobActivity, Spent, TimeSpent
from profiler.records.journal_notes import JobDescription
from profiler.records.monitor_record import Cycle
from profiler.watcher.activities import Activity
from profiler.watcher.cycle import CycleLog, Path, path_of
from profiler.watcher.passes import MIN_ROLLOUT_PASSES, is_evaluation
from profiler.watcher.samples import NamedStack
from profiler.watcher.steps import Span, SpanKind, Step, StepParser

# These bound the record's size.
_MAX_PARTS = 60
_MAX_SLICES = 120
# This bounds the watcher's memory.
_MAX_SAMPLES = 4096
# The usual step is told from this many. The first steps wait until the smaller number have finished.
_USUAL_STEPS = 33
_MIN_USUAL_STEPS = 5
# It lies a little below their median, so that it stays the short one where long and short steps alternate.
_USUAL_QUANTILE = 0.45
# A step that is less than this beyond the usual length is all training.
_MIN_EXTRA_NS = 20_000_000
# Until the monitor knows which steps are slow, those of this many times the usual length are.
_DEFAULT_SLOW_FACTOR = 2
# If compiling, saving and idling explain this share of a slow step's extra time, the rest is no stall either.
_EXPLAINED_SHARE = 0.5
# A step with this many more passes than usual may hold an evaluation.
_MIN_EXTRA_PASSES = 2
# Work between bursts has this many times the usual step's passes. Episodes that each step has vary by less.
_MIN_PASSES_FACTOR = 6
# Before the first step, this many batches that the model never sees are being skipped.
_MIN_SKIPPED_BATCHES = 16
# These are start-up even in a job that never steps. Reading data or calling a model may be the job itself.
_SURE_STARTUP = ("imports", "process_group", "loading", "skipping_batches")

_TRAINING = Activity("training")
# On the wall clock these two are training too. They are the work between two bursts of steps, and what a step takes
# beyond the usual because it has more passes, as one that also updates a generator does.
_BETWEEN_BURSTS = Activity("training", "between bursts")
_MORE_PASSES = Activity("training", "more passes")
_TimedKind = SpanKind | Literal["hang", "passes"]
# A span that comes earlier here takes its time from the later ones.
_ACTIVITY_OF_SPAN: dict[_TimedKind, JobActivity] = {
    "hang": "stall",
    "save": "checkpoint",
    "validation": "evaluation",
    "passes": "evaluation",
    "first_batch": "first_batch",
    "checkpoint": "checkpoint",
}


class _StepShape(NamedTuple):
    """What tells a usual step from one with other work in it."""

    untimed_ns: float = 0
    """Its length without its spans."""
    passes: float = 0
    passes_without_gradients: float = 0
    backward_passes: float = 0


class _Sample(NamedTuple):
    time_ns: int
    weight_ns: int
    stack: NamedStack
    path: Path


class _FirstPasses(NamedTuple):
    """The passes before the first backward pass. They are `other` work until such passes come again."""

    parts: Counter[Activity]
    passes: int


class WallClock:
    """Splits each step of one rank into activities, and adds them up."""

    def __init__(
        self,
        job: JobDescription,
        parser: StepParser,
        is_captured: Callable[[int], bool],
        hangs: list[Span],
        earlier: TimeSpent | None,
        earlier_cycle: Cycle | None,
    ) -> None:
        """The caller keeps `hangs` up to date. The last two are what a watcher before this one has counted."""
        self.interludes: dict[int, Counter[str]] = {}
        """For the steps that have any, the nanoseconds in evaluation, checkpoints, first batches and stalls.

        Under `training` is what a step takes beyond the usual because it does more of the job's own work, and under
        `cycle` the part of that which lies between two bursts. The first step with that has the work before the first
        burst under `first_cycle`.
        """
        self._first_step = job.first_step
        self._parser = parser
        self._is_captured = is_captured
        self._hangs = hangs
        self._cycle_log = CycleLog(earlier_cycle)
        self._first_passes: _FirstPasses | None = None

        process_began_ns = job.began_ns - int(sum(part.seconds for part in job.before_start) * 1e9)
        if earlier:
            self._totals = _Totals(earlier)
        else:
            began_at = job.unix_seconds(process_began_ns)
            self._totals = _Totals(TimeSpent(began_at=began_at, launch=job.launch, first_step=job.first_step))
            for part in job.before_start:
                self._totals.add(_activity_of_part(part), part.seconds)
        self._counted_until_ns = process_began_ns + int(self._totals.seconds * 1e9)
        """The time before this was in the totals when this watcher began."""
        self._pending_steps: list[Step] = []
        self._latest_shapes: deque[tuple[int, int, int, int]] = deque(maxlen=_USUAL_STEPS)
        self._samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)

    def add_sample(self, time_ns: int, weight_ns: int, named: NamedStack, stack: Stack) -> None:
        self._samples.append(_Sample(time_ns, weight_ns, named, path_of(stack)))

    def cycle(self, name_line: NameLine) -> Cycle | None:
        """Return the work between bursts of steps so far, if there has been any."""
        if not self._cycle_log.cycle.count:
            return None
        self._cycle_log.name_work(name_line)
        return self._cycle_log.cycle

    def add_steps(self, steps: list[Step], slow_ns: float | None) -> None:
        """Count finished steps, whose samples have been added. `slow_ns` is the length from which a step is slow."""
        for step in steps:
            self._pending_steps.append(step)
            if step.number != self._first_step:
                self._latest_shapes.append(_shape_of(step))
            if len(self._pending_steps) >= _USUAL_STEPS:
                self._count_pending_steps(slow_ns)
        if self._pending_steps and len(self._latest_shapes) >= _MIN_USUAL_STEPS:
            self._count_pending_steps(slow_ns)

    def spent_until(self, now: int, slow_ns: float | None, is_finished: bool, stopping_ns: int = 0) -> TimeSpent:
        """Return the totals, with the open step as it looks so far.

        `stopping_ns` is how long stop() has waited for traces.
        """
        totals = self._totals.copy()
        usual = self._usual_shape()
        for step in self._pending_steps:
            self._count_step(totals, step, self._split(step, usual, slow_ns))

        open_step = self._parser.open_step_until(now)
        for part, nanoseconds in self._split(open_step, usual, slow_ns, is_open=True).items():
            # What a job that has finished did after its last step is neither training nor a stall.
            if part.activity == "training":
                part = Activity("other") if is_finished else _TRAINING
            elif part.activity == "stall" and is_finished:
                part = dataclasses.replace(part, activity="other")
            totals.add(part, nanoseconds / 1e9)
        if open_step.number == self._first_step:
            # Only a first step shows that the time before it was a start-up. It may be all that the job does.
            totals.count_startup_as_other()
        if "save" in open_step.spans:
            totals.add_checkpoint()
        totals.add(Activity("profiling"), stopping_ns / 1e9)
        totals.spent.has_trained |= self._parser.has_trained
        totals.spent.restarts_workers |= self._parser.restarts_workers
        return totals.spent

    def _usual_shape(self) -> _StepShape:
        index = int(_USUAL_QUANTILE * len(self._latest_shapes))
        return _StepShape(*(sorted(values)[index] for values in zip(*self._latest_shapes, strict=True)))

    def _count_pending_steps(self, slow_ns: float | None) -> None:
        usual = self._usual_shape()
        steps = self._pending_steps
        self._pending_steps = []
        # Steps that are all training are the most, so each run of them is added at once.
        plain_limit_ns = usual.untimed_ns + _MIN_EXTRA_NS
        plain_ns = 0
        plain_steps = 0
        other_spans = []
        for step in steps:
            length_ns = step.end_ns - step.began_ns
            if not step.spans and length_ns < plain_limit_ns and step.began_ns >= self._counted_until_ns:
                plain_ns += length_ns
                plain_steps += 1
                continue
            self._totals.add_training(plain_ns, plain_steps)
            plain_ns = 0
            plain_steps = 0
            parts = self._split(step, usual, slow_ns)
            self._count_step(self._totals, step, parts)
            self._note_interludes(step, parts)
            self._note_cycle(step, parts, usual)
            other_spans.append((step.began_ns, step.end_ns))
        self._totals.add_training(plain_ns, plain_steps)
        while self._samples and self._samples[0].time_ns < steps[-1].end_ns:
            sample = self._samples.popleft()
            if sample.time_ns > steps[0].began_ns and not _is_in_any(sample, other_spans):
                self._cycle_log.add_usual_sample(sample.path)

    def _note_interludes(self, step: Step, parts: Counter[Activity]) -> None:
        if step.number == self._first_step:
            return
        for part, nanoseconds in parts.items():
            if part.activity in _ACTIVITY_OF_SPAN.values() or part in (_BETWEEN_BURSTS, _MORE_PASSES):
                self.interludes.setdefault(step.number, Counter())[part.activity] += nanoseconds

    def _note_cycle(self, step: Step, parts: Counter[Activity], usual: _StepShape) -> None:
        """Add the step's work between bursts. The passes of the first step are such work too, once it has recurred."""
        passes = step.passes
        if passes is None:
            return
        if step.number == self._first_step:
            own_parts = Counter({part: time_ns for part, time_ns in parts.items() if part.activity == "other"})
            if own_parts.total():
                self._first_passes = _FirstPasses(own_parts, passes.count)
            if usual.passes >= MIN_ROLLOUT_PASSES:
                self._count_first_passes_as_training()
        elif work_ns := parts[_BETWEEN_BURSTS]:
            if first := self._first_passes:
                self._cycle_log.add_work(self._first_step, first.parts.total(), first.passes, [])
                self.interludes[step.number]["first_cycle"] = first.parts.total()
                self._count_first_passes_as_training()
            samples = _samples_in(self._samples, (step.began_ns, step.end_ns))
            paths = [(sample.path, sample.weight_ns) for sample in samples]
            self._cycle_log.add_work(step.number, work_ns, passes.count, paths)
            self.interludes[step.number]["cycle"] = work_ns
            if self._is_captured(step.number):
                self._cycle_log.note_captured(step.number)

    def _count_first_passes_as_training(self) -> None:
        if self._first_passes:
            for part, nanoseconds in self._first_passes.parts.items():
                self._totals.move(part, _TRAINING, nanoseconds / 1e9)
            self._first_passes = None

    def _count_step(self, totals: "_Totals", step: Step, parts: Counter[Activity]) -> None:
        """Add a step's parts in an order that says whether a checkpoint in it has saved its training."""
        # A step is saved after its optimizer has run. With step() at the end of the loop, that is inside the step.
        saves = [*step.spans.get("save", ()), *step.spans.get("checkpoint", ())]
        saves_first = bool(saves) and saves[0][0] - step.began_ns < step.end_ns - saves[-1][1]
        activities = {part.activity for part in parts}
        trains_last = saves_first or "startup" in activities
        training_ns = parts[_TRAINING] + parts[_BETWEEN_BURSTS] + parts[_MORE_PASSES]

        if not trains_last:
            totals.add_training(training_ns, 1)
        for part, nanoseconds in parts.items():
            if part.activity != "training":
                totals.add(part, nanoseconds / 1e9)
        if step.end_ns > self._counted_until_ns and (saves or "checkpoint" in activities):
            totals.add_checkpoint()
        if trains_last:
            totals.add_training(training_ns, 1)

    def _split(self, step: Step, usual: _StepShape, slow_ns: float | None, is_open: bool = False) -> Counter[Activity]:
        """Return the nanoseconds of each activity in the part of a step that has not been counted."""
        is_first = step.number == self._first_step
        began_ns = min(max(step.began_ns, self._counted_until_ns), step.end_ns)
        samples = _samples_in(self._samples, (began_ns, step.end_ns))
        usual_ns = 0 if is_first and is_open else int(usual.untimed_ns)

        parts = Counter[Activity]()
        taken: list[Span] = []
        left_ns = step.end_ns - began_ns
        for kind, activity in _ACTIVITY_OF_SPAN.items():
            for start_ns, end_ns in self._spans(step, kind, usual):
                span = (max(start_ns, began_ns), min(end_ns, step.end_ns))
                # Passes are only an estimate, so they leave the step its usual length.
                available_ns = left_ns - usual_ns if kind == "passes" else left_ns
                span_ns = min(_length_outside(span, taken), available_ns)
                if span_ns <= 0:
                    continue
                if kind == "passes" and self._is_skipping_batches(step):
                    part = _at_most_sampled_line("startup", _samples_in(samples, span), "skipping_batches")
                else:
                    part = _at_most_sampled_line(activity, _samples_in(samples, span))
                parts[part] += span_ns
                taken.append(span)
                left_ns -= span_ns

        extra_ns = left_ns - usual_ns
        if extra_ns >= _MIN_EXTRA_NS or (is_first and extra_ns > 0):
            other_samples = [sample for sample in samples if not _is_in_any(sample, taken)]
            slow_ns = slow_ns or _DEFAULT_SLOW_FACTOR * usual_ns
            is_slow = left_ns > slow_ns
            own_work = self._own_work_of(step, usual, left_ns, slow_ns)
            parts += self._split_by_samples(step, other_samples, left_ns, extra_ns, is_slow, own_work)
        parts[_TRAINING] += step.end_ns - began_ns - parts.total()
        return parts

    def _spans(self, step: Step, kind: _TimedKind, usual: _StepShape) -> list[Span]:
        if kind == "hang":
            return self._hangs
        if kind != "passes":
            return step.spans.get(kind, [])
        passes = step.passes
        if passes is None:
            return []
        if self._is_skipping_batches(step):
            return [passes.span]
        # Passes that every step has are training, as a target network's or a discriminator's are.
        is_unusual = (
            passes.count >= usual.passes + _MIN_EXTRA_PASSES
            or passes.without_gradients > usual.passes_without_gradients
        )
        is_setting_up = step.number == self._first_step and not passes.without_gradients
        may_be_evaluation = is_unusual and self._parser.has_trained and not is_setting_up
        return [passes.span] if may_be_evaluation and is_evaluation(passes, self._parser.training) else []

    def _own_work_of(self, step: Step, usual: _StepShape, untimed_ns: int, slow_ns: float) -> Activity | None:
        """Return what a long step's extra time counts as, if its passes explain it."""
        if not self._parser.has_trained or step.number == self._first_step:
            return None
        if "validation" in step.spans or self._spans(step, "passes", usual):
            return None
        count = step.passes.count if step.passes else 0
        if count >= max(usual.passes + MIN_ROLLOUT_PASSES, _MIN_PASSES_FACTOR * usual.passes):
            return _BETWEEN_BURSTS
        # The fetch that ends an epoch is no work.
        forwards = step.passes.forwards if step.passes else 0
        times_the_work = (forwards + step.backward_passes) / max(usual.passes + usual.backward_passes, 1)
        return _MORE_PASSES if slow_ns < untimed_ns <= times_the_work * slow_ns else None

    def _first_passes_of(self, step: Step) -> list[Span]:
        """Return when the model ran again and again before it was first trained. That may be the first rollout."""
        passes = step.passes
        if passes is None or passes.forwards < MIN_ROLLOUT_PASSES or not self._parser.has_trained:
            return []
        return [(passes.span[0], passes.until_ns)]

    def _is_skipping_batches(self, step: Step) -> bool:
        if step.number != self._first_step or step.passes is None:
            return False
        skipped = step.passes.fetches - step.passes.forwards
        return not step.passes.without_gradients and skipped >= _MIN_SKIPPED_BATCHES

    def _split_by_samples(
        self,
        step: Step,
        samples: list[_Sample],
        sampled_ns: int,
        extra_ns: int,
        is_slow: bool,
        own_work: Activity | None,
    ) -> Counter[Activity]:
        """Share out the extra time of a step. The samples stand for `sampled_ns`, which has its usual work too."""
        is_first = step.number == self._first_step
        first_passes = self._first_passes_of(step) if is_first else []
        weights = Counter[Activity]()
        for sample in samples:
            stack = sample.stack
            if stack.activity in ("compile", "checkpoint", "idle"):
                part = Activity(stack.activity, stack.where_with_caller, None, stack.spot.location)
                weights[part] += sample.weight_ns
            elif _is_in_any(sample, first_passes) and stack.at_startup.detail is None:
                weights[dataclasses.replace(stack.at_startup, activity="other")] += sample.weight_ns
            elif is_first and step.backward_passes > 1 and sample.time_ns > step.first_backward_ns:
                # Start-up is over once the job trains, though an optimizer such as L-BFGS makes one step of all that.
                weights[_TRAINING] += sample.weight_ns
            elif is_first:
                weights[stack.at_startup] += sample.weight_ns

        scale = sampled_ns / max(sum(sample.weight_ns for sample in samples), 1)
        parts = Counter[Activity]()
        for part, weight in weights.most_common():
            parts[part] = min(int(weight * scale), extra_ns - parts.total())

        rest_ns = extra_ns - parts.total()
        if is_first:
            parts[Activity("startup")] += rest_ns
        elif own_work == _BETWEEN_BURSTS:
            parts[own_work] += rest_ns
        elif self._is_captured(step.number):
            parts[Activity("profiling")] += rest_ns
        elif own_work and not parts:
            parts[own_work] += rest_ns
        elif is_slow and parts.total() < _EXPLAINED_SHARE * extra_ns:
            parts[_at_most_sampled_line("stall", samples)] += rest_ns
        elif is_slow:
            parts[max(parts, key=parts.__getitem__)] += rest_ns
        return parts


class _Totals:
    """Adds stretches of time, one after the other, to a `TimeSpent` of bounded size."""

    def __init__(self, spent: TimeSpent) -> None:
        self.spent = spent
        self.seconds = spent.seconds
        self._parts = {_activity_of_part(part): part for part in spent.parts}

    def copy(self) -> "_Totals":
        parts = [replace(part) for part in self.spent.parts]
        slices = [dict(time_slice) for time_slice in self.spent.slices]
        return _Totals(replace(self.spent, parts=parts, slices=slices))

    def add(self, key: Activity, seconds: float) -> None:
        """Add the next stretch. Once there are too many parts, a new one goes without its place and its detail."""
        if seconds <= 0:
            return
        self._part(key).seconds += seconds
        self._add_to_chart(key.activity, self.seconds, self.seconds + seconds)
        self.seconds += seconds

    def move(self, old: Activity, new: Activity, seconds: float) -> None:
        """Count time under another activity. On the chart, it is taken to be the earliest of its old one."""
        part = self._parts.get(old)
        if part is None:
            return
        seconds = min(seconds, part.seconds)
        part.seconds -= seconds
        if not part.seconds:
            del self._parts[old]
            self.spent.parts.remove(part)
        self._part(new).seconds += seconds
        for time_slice in self.spent.slices:
            if moved := min(time_slice.get(old.activity, 0), seconds):
                time_slice[old.activity] -= moved
                time_slice[new.activity] = time_slice.get(new.activity, 0) + moved
                seconds -= moved

    def count_startup_as_other(self) -> None:
        """Keep as start-up only what its stack shows to be that, such as imports."""
        for key, part in list(self._parts.items()):
            if key.activity == "startup" and key.detail not in _SURE_STARTUP:
                self.move(key, dataclasses.replace(key, activity="other"), part.seconds)

    def add_training(self, nanoseconds: int, steps: int) -> None:
        if nanoseconds:
            self.add(_TRAINING, nanoseconds / 1e9)
            self.spent.unsaved_seconds += nanoseconds / 1e9
            self.spent.unsaved_steps += steps

    def add_checkpoint(self) -> None:
        self.spent.checkpoints += 1
        self.spent.unsaved_seconds = 0
        self.spent.unsaved_steps = 0

    def _part(self, key: Activity) -> Spent:
        if key not in self._parts and len(self._parts) >= _MAX_PARTS:
            key = Activity(key.activity)
        if key not in self._parts:
            part = Spent(key.activity, 0, key.where, key.detail, key.location, key.is_before_line)
            self._parts[key] = part
            self.spent.parts.append(part)
        return self._parts[key]

    def _add_to_chart(self, activity: str, start: float, end: float) -> None:
        while end >= _MAX_SLICES * self.spent.slice_seconds:
            self._halve_chart()
        slices = self.spent.slices
        width = self.spent.slice_seconds
        for index in range(int(start / width), int(end / width) + 1):
            while len(slices) <= index:
                slices.append({})
            seconds = max(min(end, (index + 1) * width) - max(start, index * width), 0)
            slices[index][activity] = slices[index].get(activity, 0) + seconds

    def _halve_chart(self) -> None:
        """Join the slices in pairs, to make room."""
        slices = self.spent.slices
        joined = []
        for first, second in zip_longest(slices[::2], slices[1::2], fillvalue=dict[str, float]()):
            joined.append({activity: first.get(activity, 0) + second.get(activity, 0) for activity in first | second})
        self.spent.slices = joined
        self.spent.slice_seconds *= 2


def _activity_of_part(part: Spent) -> Activity:
    return Activity(part.activity, part.where, part.detail, part.location, part.is_before_line)


def _shape_of(step: Step) -> tuple[int, int, int, int]:
    """Return the fields of a step's `_StepShape`. This runs for every step, and a plain tuple is quicker to make."""
    untimed_ns = step.end_ns - step.began_ns
    if step.spans:
        for spans in step.spans.values():
            untimed_ns -= sum(end_ns - start_ns for start_ns, end_ns in spans)
        untimed_ns = max(untimed_ns, 0)
    if step.passes is None:
        return untimed_ns, 0, 0, step.backward_passes
    return untimed_ns, step.passes.count, step.passes.without_gradients, step.backward_passes


def _length_outside(span: Span, others: list[Span]) -> int:
    """Return the length of a span, less its overlap with each of the others."""
    start_ns, end_ns = span
    length_ns = max(end_ns - start_ns, 0)
    for other_start_ns, other_end_ns in others:
        length_ns -= max(min(end_ns, other_end_ns) - max(start_ns, other_start_ns), 0)
    return length_ns


def _samples_in(samples: deque[_Sample] | list[_Sample], span: Span) -> list[_Sample]:
    start_ns, end_ns = span
    return [sample for sample in samples if start_ns < sample.time_ns <= end_ns]


def _is_in_any(sample: _Sample, spans: list[Span]) -> bool:
    return any(start_ns < sample.time_ns <= end_ns for start_ns, end_ns in spans)


def _at_most_sampled_line(
    activity: JobActivity, samples: list[_Sample], detail: ActivityDetail | None = None
) -> Activity:
    """Return the activity at the line that has most of the samples' time, or at no line if there are no samples."""
    if not samples:
        return Activity(activity, None, detail)
    weights = Counter[str]()
    for sample in samples:
        weights[sample.stack.where_with_caller] += sample.weight_ns
    where = max(weights, key=weights.__getitem__)
    stack = next(sample.stack for sample in samples if sample.stack.where_with_caller == where)
    return Activity(activity, where, detail, stack.spot.location)
