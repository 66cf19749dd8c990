"""
Give every second since the process's start one activity.

What the probes have timed comes first. Of the rest of a step, its usual length is training. Only what it takes beyond
that is evaluation, or is told from the stack samples.

Add stretches of time up into a record of bounded size, one after the other.
"""

import copy
from collections import Counter, deque
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from profiler.records.attempt import Spent, TimeSpent
from profiler.records.journal import Entries
from profiler.records.journal_notes import JobDescription
from profiler.watcher.activities import Activity
from profiler.watcher.samples import Spot
from profiler.watcher.steps import Span, StepCutter, StepParts

_MAX_PARTS, _MAX_SLICES = 60, 120


class TimeBook:
    def __init__(self, spent: TimeSpent) -> None:
        self.spent, self.seconds = spent, spent.seconds
        self._parts = {Activity(part.activity, part.where, part.detail): part for part in spent.parts}

    def copy(self) -> "TimeBook":
        return TimeBook(copy.deepcopy(self.spent))

    def add(self, doing: Activity, seconds: float) -> None:
        if seconds <= 0:
            return
        if doing not in self._parts and len(self._parts) >= _MAX_PARTS:
            doing = Activity(doing.activity)
        if doing not in self._parts:
            self._parts[doing] = Spent(doing.activity, 0, doing.where, doing.detail)
            self.spent.parts.append(self._parts[doing])
        self._parts[doing].seconds += seconds
        self._add_to_chart(doing.activity, self.seconds, self.seconds + seconds)
        self.seconds += seconds

    def _add_to_chart(self, activity: str, start: float, end: float) -> None:
        spent = self.spent
        while end >= _MAX_SLICES * spent.slice_seconds:
            pairs = zip(spent.slices[::2], [*spent.slices[1::2], {}], strict=False)
            spent.slices = [
                {name: one.get(name, 0) + other.get(name, 0) for name in one | other} for one, other in pairs
            ]
            spent.slice_seconds *= 2
        width = spent.slice_seconds
        for at in range(int(start / width), int(end / width) + 1):
            spent.slices += [{} for _ in range(at + 1 - len(spent.slices))]
            own = max(min(end, (at + 1) * width) - max(start, at * width), 0)
            spent.slices[at][activity] = spent.slices[at].get(activity, 0) + own


_TRAINING = Activity("training")
# A span that comes earlier here takes its time from the later ones.
_ACTIVITY_OF_SPAN = {
    "hang": "stall",
    "save": "checkpoint",
    "validation": "evaluation",
    "passes": "evaluation",
    "first_batch": "first_batch",
    "checkpoint": "checkpoint",
}
_USUAL_STEPS, _MIN_STEPS, _MAX_SAMPLES = 33, 5, 4096
_MIN_EXTRA_NS = 20_000_000
# Before the first step, this many batches that the model never sees are being skipped.
_MIN_SKIPPED = 16


class _Usual(NamedTuple):
    length_ns: float = 0
    passes: float = 0
    without_gradients: float = 0


class _Sample(NamedTuple):
    at: int
    weight_ns: int
    spot: Spot


class Timeline:
    def __init__(
        self,
        job: JobDescription,
        name_of: Callable[[int], str],
        is_captured: Callable[[int], bool],
        hangs: list[Span],
        earlier: TimeSpent | None,
    ) -> None:
        """The caller keeps `hangs` up to date. `earlier` is what a watcher before this one has counted."""
        self.steps = StepCutter(job, name_of)
        self.interludes: dict[int, Counter[str]] = {}
        """For steps that have any, the nanoseconds in evaluation, checkpoints and first batches."""
        self.has_trained = False
        self._hangs = hangs
        self._job, self._is_captured = job, is_captured
        before_ns = int(sum(part.seconds for part in job.before_start) * 1e9)
        began_at = job.unix_seconds(job.began_ns - before_ns)
        self._book = TimeBook(earlier or TimeSpent(began_at=began_at, launch=job.launch, first_step=job.first_step))
        for part in () if earlier else job.before_start:
            self._book.add(Activity(part.activity, part.where, part.detail), part.seconds)
        self._counted_until = job.began_ns - before_ns + int(self._book.seconds * 1e9)
        self._waiting: list[StepParts] = []
        self._latest: deque[_Usual] = deque(maxlen=_USUAL_STEPS)
        self._samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)

    def add_sample(self, at: int, weight_ns: int, spot: Spot) -> None:
        self._samples.append(_Sample(at, weight_ns, spot))

    def take(self, entries: Entries, slow_ns: float | None) -> None:
        """`slow_ns` is the length from which a step is slow. The first steps wait until the usual one is known."""
        for step in self.steps.take(entries):
            self._waiting.append(step)
            if step.number != self._job.first_step:
                timed = sum(end - start for spans in step.spans.values() for start, end in spans)
                passes = (step.passes.count, step.passes.without_gradients) if step.passes else (0, 0)
                self._latest.append(_Usual(max(step.end - step.began - timed, 0), *passes))
            if len(self._waiting) >= _USUAL_STEPS:
                self._settle(slow_ns)
        if len(self._latest) >= _MIN_STEPS:
            self._settle(slow_ns)

    def spent_until(self, now: int, slow_ns: float | None, is_finished: bool, stopping_ns: int = 0) -> TimeSpent:
        """With the open step as it looks so far. `stopping_ns` is how long stop() has waited for traces."""
        book, usual = self._book.copy(), self._usual()
        for step in self._waiting:
            self._count(book, step, self._split(step, usual, slow_ns))
        last = self.steps.open_until(now)
        for doing, nanoseconds in self._split(last, usual, slow_ns, is_open=True).items():
            is_after_training = is_finished and doing.activity in ("training", "stall")
            book.add(doing._replace(activity="other") if is_after_training else doing, nanoseconds / 1e9)
        if "save" in last.spans:
            book.spent.checkpoints += 1
            book.spent.unsaved_seconds = book.spent.unsaved_steps = 0
        book.add(Activity("profiling"), stopping_ns / 1e9)
        book.spent.has_trained |= self.has_trained
        book.spent.restarts_workers |= self.steps.restarts_workers
        return book.spent

    def _usual(self) -> _Usual:
        return _Usual(*map(median, zip(*self._latest, strict=True)))

    def _settle(self, slow_ns: float | None) -> None:
        usual, waiting, self._waiting = self._usual(), self._waiting, []
        training = steps = 0
        for step in waiting:
            length = step.end - step.began
            is_plain = not step.spans and length < usual.length_ns + _MIN_EXTRA_NS and step.began >= self._counted_until
            if is_plain:
                training, steps = training + length, steps + 1
                continue
            self._count_training(self._book, training, steps)
            training = steps = 0
            parts = self._split(step, usual, slow_ns)
            self._count(self._book, step, parts)
            for doing, nanoseconds in parts.items():
                if doing.activity in _ACTIVITY_OF_SPAN.values() and step.number != self._job.first_step:
                    self.interludes.setdefault(step.number, Counter())[doing.activity] += nanoseconds
        self._count_training(self._book, training, steps)
        while waiting and self._samples and self._samples[0].at < waiting[-1].end:
            self._samples.popleft()

    def _count(self, book: TimeBook, step: StepParts, parts: Counter[Activity]) -> None:
        # A step is saved after its optimizer has run. With step() at the end of the loop, that is inside the step.
        saves = [*step.spans.get("save", ()), *step.spans.get("checkpoint", ())]
        is_saved_first = bool(saves) and saves[0][0] - step.began < step.end - saves[-1][1]
        training = parts.pop(_TRAINING, 0)
        if not is_saved_first and not any(doing.activity == "startup" for doing in parts):
            self._count_training(book, training, 1)
            training = -1
        for doing, nanoseconds in parts.items():
            book.add(doing, nanoseconds / 1e9)
        if step.end > self._counted_until and (saves or any(doing.activity == "checkpoint" for doing in parts)):
            book.spent.checkpoints += 1
            book.spent.unsaved_seconds = book.spent.unsaved_steps = 0
        if training >= 0:
            self._count_training(book, training, 1)

    @staticmethod
    def _count_training(book: TimeBook, nanoseconds: int, steps: int) -> None:
        if nanoseconds:
            book.add(_TRAINING, nanoseconds / 1e9)
            book.spent.unsaved_seconds += nanoseconds / 1e9
            book.spent.unsaved_steps += steps

    def _split(self, step: StepParts, usual: _Usual, slow_ns: float | None, is_open: bool = False) -> Counter[Activity]:
        began, is_first = min(max(step.began, self._counted_until), step.end), step.number == self._job.first_step
        samples = [sample for sample in self._samples if began < sample.at <= step.end]
        parts, taken, left = Counter[Activity](), list[Span](), step.end - began
        usual_ns = 0 if is_first and is_open else int(usual.length_ns)
        for name, activity in _ACTIVITY_OF_SPAN.items():
            for start, end in self._spans(step, name, usual):
                span = (max(start, began), min(end, step.end))
                own = max(span[1] - span[0], 0) - sum(max(min(span[1], b) - max(span[0], a), 0) for a, b in taken)
                if (own := min(own, left - usual_ns * (name == "passes"))) > 0:
                    where = _most_sampled([sample for sample in samples if span[0] < sample.at <= span[1]])
                    is_skipping = name == "passes" and self._is_skipping(step)
                    parts[
                        Activity("startup", where, "skipping_batches") if is_skipping else Activity(activity, where)
                    ] += own
                    taken, left = [*taken, span], left - own
        extra = left - usual_ns
        if extra >= _MIN_EXTRA_NS or (is_first and extra > 0):
            others = [sample for sample in samples if not any(start < sample.at <= end for start, end in taken)]
            parts += self._by_samples(step, others, left, extra, is_slow=left > (slow_ns or 2 * usual_ns))
        parts[_TRAINING] += step.end - began - parts.total()
        return parts

    def _spans(self, step: StepParts, name: str, usual: _Usual) -> list[Span]:
        if name == "hang":
            return self._hangs
        passes = step.passes
        if name != "passes" or passes is None:
            return step.spans.get(name, [])
        # Passes that every step has are training, as a rollout's or a discriminator's are.
        is_unusual = passes.count >= usual.passes + 2 or passes.without_gradients > usual.without_gradients
        is_setting_up = step.number == self._job.first_step and not passes.without_gradients
        return (
            [passes.span] if self._is_skipping(step) or (is_unusual and self.has_trained and not is_setting_up) else []
        )

    def _is_skipping(self, step: StepParts) -> bool:
        passes, is_first = step.passes, step.number == self._job.first_step
        return is_first and passes is not None and not passes.without_gradients and passes.count >= _MIN_SKIPPED

    def _by_samples(
        self, step: StepParts, samples: list[_Sample], whole: int, extra: int, is_slow: bool
    ) -> Counter[Activity]:
        """Shares out the `extra` time of a step. The samples stand for `whole`, which has its usual work too."""
        is_first, weights, parts = step.number == self._job.first_step, Counter[Activity](), Counter[Activity]()
        for sample in samples:
            spot = sample.spot
            if spot.activity in ("compile", "checkpoint", "idle"):
                weights[Activity(spot.activity, spot.place)] += sample.weight_ns
            elif is_first:
                weights[spot.at_startup] += sample.weight_ns
        scale = whole / max(sum(sample.weight_ns for sample in samples), 1)
        for doing, weight in weights.most_common():
            parts[doing] = min(int(weight * scale), extra - parts.total())
        if is_first:
            parts[Activity("startup")] += extra - parts.total()
        elif self._is_captured(step.number):
            parts[Activity("profiling")] += extra - parts.total()
        elif is_slow and 2 * parts.total() < extra:
            parts[Activity("stall", _most_sampled(samples))] += extra - parts.total()
        elif is_slow:
            parts[parts.most_common(1)[0][0]] += extra - parts.total()
        return parts


def _most_sampled(samples: list[_Sample]) -> str | None:
    weights = Counter[str]()
    for sample in samples:
        weights[sample.spot.place] += sample.weight_ns
    return max(weights, key=weights.__getitem__, default=None)
