"""Cut the journal into steps, each with what else it holds: evaluation, a checkpoint, or an epoch's first batch."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from profiler.store import journal
from profiler.store.journal import BACKWARD, FORWARD, LOADER, PHASE_BEGINS, STEP_BEGINS, TIMER, Entries
from profiler.store.journal_notes import JobDescription

Span = tuple[int, int]
_COLUMNS = ("kind", "name", "step", "thread", "at", "value")
_MOST_SPANS = 64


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
        if len(spans) >= _MOST_SPANS:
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
        for kind, name, step, thread, at, value in zip(*(entries[column].tolist() for column in _COLUMNS), strict=True):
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
