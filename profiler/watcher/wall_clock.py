"""Give every second since the process's start one activity.

What the probes have timed comes first. Of the rest of a step, its usual length is training. Only what it takes beyond
that is evaluation, or is told from the stack samples.
"""

from collections import Counter, deque
from collections.abc import Callable
from itertools import zip_longest
from statistics import median
from typing import Literal, NamedTuple

from msgspec.structs import replace

from profiler.records.attempt import ActivityDetail, JobActivity, Spent, TimeSpent
from profiler.records.journal_notes import JobDescription
from profiler.watcher.activities import Activity
from profiler.watcher.samples import NamedStack
from profiler.watcher.steps import Span, SpanKind, Step, StepParser

# These bound the record's size.
_MAX_PARTS = 60
_MAX_SLICES = 120
# This bounds the watcher's memory.
_MAX_SAMPLES = 4096
# The usual step is the median of this many. The first steps wait until the smaller number have finished.
_USUAL_STEPS = 33
_MIN_USUAL_STEPS = 5
# A step that is less than this beyond the usual length is all training.
_MIN_EXTRA_NS = 20_000_000
# Until the monitor knows which steps are slow, those of this many times the usual length are.
_DEFAULT_SLOW_FACTOR = 2
# If compiling, saving and idling explain this share of a slow step's extra time, the rest is no stall either.
_EXPLAINED_SHARE = 0.5
# A step with this many more passes than usual holds an evaluation.
_MIN_EXTRA_PASSES = 2
# Before the first step, this many batches that the model never sees are being skipped.
_MIN_SKIPPED_BATCHES = 16

_TRAINING = Activity("training")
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


class _Sample(NamedTuple):
    time_ns: int
    weight_ns: int
    stack: NamedStack


class WallClock:
    """Splits each step of one rank into activities, and adds them up."""

    def __init__(
        self,
        job: JobDescription,
        parser: StepParser,
        is_captured: Callable[[int], bool],
        hangs: list[Span],
        earlier: TimeSpent | None,
    ) -> None:
        """The caller keeps `hangs` up to date. `earlier` is what a watcher before this one has counted."""
        self.interludes: dict[int, Counter[str]] = {}
        """For the steps that have any, the nanoseconds in evaluation, checkpoints, first batches and stalls."""
        self._first_step = job.first_step
        self._parser = parser
        self._is_captured = is_captured
        self._hangs = hangs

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
        self._latest_shapes: deque[tuple[int, int, int]] = deque(maxlen=_USUAL_STEPS)
        self._samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)

    def add_sample(self, time_ns: int, weight_ns: int, stack: NamedStack) -> None:
        self._samples.append(_Sample(time_ns, weight_ns, stack))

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
            if is_finished and part.activity in ("training", "stall"):
                part = Activity("other", part.where, part.detail, part.location)
            totals.add(part, nanoseconds / 1e9)
        if "save" in open_step.spans:
            totals.add_checkpoint()
        totals.add(Activity("profiling"), stopping_ns / 1e9)
        totals.spent.has_trained |= self._parser.has_trained
        totals.spent.restarts_workers |= self._parser.restarts_workers
        return totals.spent

    def _usual_shape(self) -> _StepShape:
        return _StepShape(*map(median, zip(*self._latest_shapes, strict=True)))

    def _count_pending_steps(self, slow_ns: float | None) -> None:
        usual = self._usual_shape()
        steps = self._pending_steps
        self._pending_steps = []
        # Steps that are all training are the most, so each run of them is added at once.
        plain_limit_ns = usual.untimed_ns + _MIN_EXTRA_NS
        plain_ns = 0
        plain_steps = 0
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
        self._totals.add_training(plain_ns, plain_steps)
        while self._samples and self._samples[0].time_ns < steps[-1].end_ns:
            self._samples.popleft()

    def _note_interludes(self, step: Step, parts: Counter[Activity]) -> None:
        if step.number == self._first_step:
            return
        for part, nanoseconds in parts.items():
            if part.activity in _ACTIVITY_OF_SPAN.values():
                self.interludes.setdefault(step.number, Counter())[part.activity] += nanoseconds

    def _count_step(self, totals: "_Totals", step: Step, parts: Counter[Activity]) -> None:
        """Add a step's parts in an order that says whether a checkpoint in it has saved its training."""
        # A step is saved after its optimizer has run. With step() at the end of the loop, that is inside the step.
        saves = [*step.spans.get("save", ()), *step.spans.get("checkpoint", ())]
        saves_first = bool(saves) and saves[0][0] - step.began_ns < step.end_ns - saves[-1][1]
        activities = {part.activity for part in parts}
        trains_last = saves_first or "startup" in activities

        if not trains_last:
            totals.add_training(parts[_TRAINING], 1)
        for part, nanoseconds in parts.items():
            if part != _TRAINING:
                totals.add(part, nanoseconds / 1e9)
        if step.end_ns > self._counted_until_ns and (saves or "checkpoint" in activities):
            totals.add_checkpoint()
        if trains_last:
            totals.add_training(parts[_TRAINING], 1)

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
            is_slow = left_ns > (slow_ns or _DEFAULT_SLOW_FACTOR * usual_ns)
            parts += self._split_by_samples(step, other_samples, left_ns, extra_ns, is_slow)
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
        # Passes that every step has are training, as a rollout's or a discriminator's are.
        is_unusual = (
            passes.count >= usual.passes + _MIN_EXTRA_PASSES
            or passes.without_gradients > usual.passes_without_gradients
        )
        is_setting_up = step.number == self._first_step and not passes.without_gradients
        is_evaluation = is_unusual and self._parser.has_trained and not is_setting_up
        if is_evaluation or self._is_skipping_batches(step):
            return [passes.span]
        return []

    def _is_skipping_batches(self, step: Step) -> bool:
        if step.number != self._first_step or step.passes is None:
            return False
        return not step.passes.without_gradients and step.passes.count >= _MIN_SKIPPED_BATCHES

    def _split_by_samples(
        self, step: Step, samples: list[_Sample], sampled_ns: int, extra_ns: int, is_slow: bool
    ) -> Counter[Activity]:
        """Share out the extra time of a step. The samples stand for `sampled_ns`, which has its usual work too."""
        is_first = step.number == self._first_step
        weights = Counter[Activity]()
        for sample in samples:
            stack = sample.stack
            if stack.activity in ("compile", "checkpoint", "idle"):
                part = Activity(stack.activity, stack.where_with_caller, None, stack.spot.location)
                weights[part] += sample.weight_ns
            elif is_first:
                weights[stack.at_startup] += sample.weight_ns

        scale = sampled_ns / max(sum(sample.weight_ns for sample in samples), 1)
        parts = Counter[Activity]()
        for part, weight in weights.most_common():
            parts[part] = min(int(weight * scale), extra_ns - parts.total())

        rest_ns = extra_ns - parts.total()
        if is_first:
            parts[Activity("startup")] += rest_ns
        elif self._is_captured(step.number):
            parts[Activity("profiling")] += rest_ns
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
        part = self._parts.get(key)
        if part is None and len(self._parts) >= _MAX_PARTS:
            key = Activity(key.activity)
            part = self._parts.get(key)
        if part is None:
            part = Spent(key.activity, 0, key.where, key.detail, key.location, key.is_before_line)
            self._parts[key] = part
            self.spent.parts.append(part)
        part.seconds += seconds
        self._add_to_chart(key.activity, self.seconds, self.seconds + seconds)
        self.seconds += seconds

    def add_training(self, nanoseconds: int, steps: int) -> None:
        if nanoseconds:
            self.add(_TRAINING, nanoseconds / 1e9)
            self.spent.unsaved_seconds += nanoseconds / 1e9
            self.spent.unsaved_steps += steps

    def add_checkpoint(self) -> None:
        self.spent.checkpoints += 1
        self.spent.unsaved_seconds = 0
        self.spent.unsaved_steps = 0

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


def _shape_of(step: Step) -> tuple[int, int, int]:
    """Return the fields of a step's `_StepShape`. This runs for every step, and a plain tuple is quicker to make."""
    untimed_ns = step.end_ns - step.began_ns
    if step.spans:
        for spans in step.spans.values():
            untimed_ns -= sum(end_ns - start_ns for start_ns, end_ns in spans)
        untimed_ns = max(untimed_ns, 0)
    if step.passes is None:
        return untimed_ns, 0, 0
    return untimed_ns, step.passes.count, step.passes.without_gradients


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
