"""Keep the latest samples of the job's stack, and say where the time of a step has gone.

The names of the stacks come from common/stack_names.py.
"""

from collections import Counter, deque
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from itertools import islice

from profiler.common.stack_names import Spot, name_frames, name_line_with_caller, name_stack
from profiler.common.stacks import FileNames, Location, Stack, innermost_user_frame
from profiler.records.journal_notes import StackSample
from profiler.records.monitor_record import SampledPlace
from profiler.watcher.activities import Activity, StackActivity, activity_at_startup

# These bound the watcher's memory.
_MAX_NAMED_STACKS = 500
_MAX_SAMPLES = 1024
# The places of the latest steps are looked for in this many samples.
_LATEST_SAMPLES = 200
# A record has this many places of the rank's own work.
_MAX_PLACES = 10

# The user's innermost line, the activity, the line's caller, and the function that the line calls.
_StackKey = tuple[Location, StackActivity, Location | None, str | None]


@dataclass(frozen=True, eq=False)
class NamedStack:
    """What the monitor has worked out about a stack. Samples that count as the same share one of these."""

    spot: Spot
    activity: StackActivity
    frames: list[str]
    """The lines of the stack as they are shown."""
    where_with_caller: str
    at_startup: Activity
    """What its time counts as before the end of the first step."""


@dataclass(slots=True)
class Sample:
    """Consecutive samples of one step with the same stack. The times add up those of each `StackSample`."""

    step: int
    stack: NamedStack
    weight_ns: int
    in_step_ns: int
    is_usual: bool = True
    """Its step counts, and is not slow."""


class SampleLog:
    """The latest samples of one rank."""

    def __init__(self, activity_of: Callable[[Stack], StackActivity]) -> None:
        self.samples: deque[Sample] = deque(maxlen=_MAX_SAMPLES)
        self.latest: StackSample | None = None
        self._activity_of = activity_of
        self._files = FileNames()
        self._named_stacks: dict[_StackKey, NamedStack] = {}

    def set_namesakes(self, namesakes: list[str]) -> None:
        """Name these files, which share their names, with enough of their paths to tell them apart."""
        self._files = FileNames(namesakes)
        self._named_stacks.clear()

    def name_line(self, location: Location) -> str:
        return self._files.name_line(location)

    def add(self, sample: StackSample) -> NamedStack | None:
        """Keep a sample and return its stack, or None if the thread has ended.

        All samples at one line share a `NamedStack`, which has the frames of the first.
        """
        self.latest = sample
        if not sample.stack:
            return None
        key = self._key(sample)
        named = self._named_stacks.get(key)
        if named is None:
            if len(self._named_stacks) >= _MAX_NAMED_STACKS:
                self._named_stacks.clear()
            named = self.name(sample)
            self._named_stacks[key] = named

        previous = self.samples[-1] if self.samples else None
        if previous and previous.step == sample.step and previous.stack is named:
            previous.weight_ns += sample.weight_ns
            previous.in_step_ns += sample.in_step_ns
        else:
            self.samples.append(Sample(sample.step, named, sample.weight_ns, sample.in_step_ns))
        return named

    def name(self, sample: StackSample) -> NamedStack:
        """Name the stack of a sample, which must have one, without keeping the sample."""
        stack = sample.stack
        spot = name_stack(stack, self._files)
        return NamedStack(
            spot=spot,
            activity=self._activity(sample),
            frames=name_frames(stack, self._files),
            where_with_caller=name_line_with_caller(stack, self._files.name_line) or spot.where,
            at_startup=activity_at_startup(stack, self._files.name_line),
        )

    def mark_unusual(self, steps: set[int]) -> None:
        if not steps:
            return
        for sample in self.samples:
            if sample.step in steps:
                sample.is_usual = False

    def blame(self, slow_steps: Container[int], normal_ns: float) -> dict[int, dict[NamedStack, float]]:
        """Return, for each slow step with samples, what each stack took beyond what it takes in a normal step."""
        usual_shares = time_shares(sample for sample in self.samples if sample.step not in slow_steps)
        times_by_step: dict[int, Counter[NamedStack]] = {}
        for sample in self.samples:
            if sample.step in slow_steps:
                times_by_step.setdefault(sample.step, Counter())[sample.stack] += sample.in_step_ns
        blamed = {}
        for step, times in times_by_step.items():
            blamed[step] = {stack: time_ns - usual_shares.get(stack, 0) * normal_ns for stack, time_ns in times.items()}
        return blamed

    def places_of_own_work(self, steps: Container[int], step_us: float) -> list[SampledPlace]:
        """Return the time of those steps by function, largest first, without the waits for other ranks."""
        samples = [sample for sample in self.samples if sample.step in steps]
        counts = Counter(sample.stack.spot.function for sample in samples)
        places: dict[str, SampledPlace] = {}
        # The largest share comes first, so that a function is named by its costliest line.
        for stack, share in sorted(time_shares(samples).items(), key=lambda item: -item[1]):
            if stack.activity == "peers":
                continue
            spot = stack.spot
            if spot.function not in places:
                places[spot.function] = SampledPlace(
                    spot.where, spot.function, list(spot.callers), 0, counts[spot.function], spot.location
                )
            place = places[spot.function]
            place.step_us = round(place.step_us + share * step_us)
        return sorted(places.values(), key=lambda place: -place.step_us)[:_MAX_PLACES]

    def where_by_step(self) -> dict[int, str]:
        """Return, for each of the latest sampled steps, the line with most of its time."""
        times = Counter[tuple[int, str]]()
        for sample in islice(reversed(self.samples), _LATEST_SAMPLES):
            times[sample.step, sample.stack.spot.where] += sample.in_step_ns
        where_by_step: dict[int, str] = {}
        for (step, where), _ in times.most_common():
            where_by_step.setdefault(step, where)
        return where_by_step

    def _key(self, sample: StackSample) -> _StackKey:
        stack = sample.stack
        line = innermost_user_frame(stack)
        depth = stack.index(line)
        caller = stack[depth - 1] if depth else None
        # One line may call several things, such as a model and then backward().
        called_function = stack[depth + 1].function if depth + 1 < len(stack) else None
        return line, self._activity(sample), caller, called_function

    def _activity(self, sample: StackSample) -> StackActivity:
        return "own" if sample.waits_for_loader else self._activity_of(sample.stack)


def time_shares(samples: Iterable[Sample]) -> dict[NamedStack, float]:
    """Return each stack's share of the time that the samples stand for."""
    weights = Counter[NamedStack]()
    for sample in samples:
        weights[sample.stack] += sample.weight_ns
    total = max(weights.total(), 1)
    return {stack: weight / total for stack, weight in weights.items()}
