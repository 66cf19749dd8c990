"""Name the samples of the job's stack by a line of the user's code, and say which place has more time than it had."""

from collections import Counter, deque
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from itertools import islice

from profiler.common.stacks import OUR_FOLDER, FileNames, Location, Stack, is_user_code, own_line, with_own_line
from profiler.records.journal_notes import StackSample
from profiler.records.monitor_record import SampledPlace
from profiler.watcher.activities import Activity, doing_at_startup, place_of

_MAX_FRAMES, _MAX_SPOTS, _MAX_SAMPLES, _LATEST_SAMPLES = 40, 500, 1024, 200
_PLACES_KEPT, _CALLERS_KEPT = 10, 3


@dataclass(frozen=True, eq=False)
class Spot:
    where: str
    function: str
    """The same for all spots that count as one place."""
    activity: str
    stack: list[str]
    callers: list[str]
    place: str
    """`where`, with its caller."""
    at_startup: Activity


@dataclass(slots=True)
class Sample:
    step: int
    spot: Spot
    weight_ns: int
    in_step_ns: int
    is_usual: bool = True
    """Its step counts, and is not slow."""


class Places:
    def __init__(self, activity_of: Callable[[Stack], str]) -> None:
        self.samples: deque[Sample] = deque(maxlen=_MAX_SAMPLES)
        self.latest: StackSample | None = None
        self._activity_of, self._files = activity_of, FileNames()
        self._spots: dict[object, Spot] = {}

    def tell_apart(self, namesakes: list[str]) -> None:
        self._files = FileNames(namesakes)
        self._spots.clear()

    def add(self, sample: StackSample) -> Spot | None:
        """None if the thread has ended. All samples at one line share a spot, which has the stack of the first."""
        self.latest, stack = sample, sample.stack
        if not stack:
            return None
        frame, activity = own_line(stack), self._activity(sample)
        # One line may call several things, such as a model and then backward().
        at = stack.index(frame)
        key = (frame, activity, *stack[:at][-1:], *(called.function for called in stack[at + 1 :][:1]))
        if key not in self._spots:
            if len(self._spots) >= _MAX_SPOTS:
                self._spots.clear()
            self._spots[key] = self.spot_of(sample)
        spot, last = self._spots[key], self.samples[-1] if self.samples else None
        if last and last.step == sample.step and last.spot is spot:
            last.weight_ns += sample.weight_ns
            last.in_step_ns += sample.in_step_ns
        else:
            self.samples.append(Sample(sample.step, spot, sample.weight_ns, sample.in_step_ns))
        return spot

    def mark_unusual(self, steps: set[int]) -> None:
        for sample in self.samples if steps else ():
            sample.is_usual &= sample.step not in steps

    def spot_of(self, sample: StackSample) -> Spot:
        frame, name = own_line(sample.stack), self._files.name_line
        shown = [one for one in sample.stack if not one.file.startswith(OUR_FOLDER) or one is frame]
        callers = [one for one in sample.stack if is_user_code(one.file)][:-1]
        # The lines of an outermost function, which has the loop, have nothing in common.
        is_outermost = frame.function in ("<module>", "main")
        return Spot(
            where=name(frame),
            function=name(Location(frame.file, frame.line if is_outermost else None, frame.function)),
            activity=self._activity(sample),
            stack=with_own_line([name(one) for one in shown], name(frame), _MAX_FRAMES),
            callers=[name(one) for one in callers[-_CALLERS_KEPT:]],
            place=place_of(sample.stack, name) or name(frame),
            at_startup=doing_at_startup(sample.stack, name),
        )

    def blame(self, extras: dict[int, float], normal_ns: float) -> dict[int, Spot]:
        """For each slow step with its extra time, the place that took most beyond what it takes in a normal step."""
        usual, blamed = shares(sample for sample in self.samples if sample.step not in extras), {}
        by_step = {step: Counter[Spot]() for step in extras}
        for sample in self.samples:
            if sample.step in extras:
                by_step[sample.step][sample.spot] += sample.in_step_ns
        for step, times in by_step.items():
            if times:
                blamed[step] = max(times, key=lambda spot: times[spot] - usual.get(spot, 0) * normal_ns)
        return blamed

    def of_own_work(self, steps: Container[int], step_us: float) -> list[SampledPlace]:
        """By function, largest first."""
        chosen = [sample for sample in self.samples if sample.step in steps]
        counts, places = Counter(sample.spot.function for sample in chosen), dict[str, SampledPlace]()
        for spot, share in sorted(shares(chosen).items(), key=lambda pair: -pair[1]):
            if spot.activity != "peers":
                first = SampledPlace(spot.where, spot.function, spot.callers, 0, counts[spot.function])
                place = places.setdefault(spot.function, first)
                place.step_us = round(place.step_us + share * step_us)
        return sorted(places.values(), key=lambda place: -place.step_us)[:_PLACES_KEPT]

    def by_step(self) -> dict[int, str]:
        """For each of the latest sampled steps, where most of its samples are."""
        times = Counter[tuple[int, str]]()
        for sample in islice(reversed(self.samples), _LATEST_SAMPLES):
            times[sample.step, sample.spot.where] += sample.in_step_ns
        return dict(pair for pair, _ in reversed(times.most_common()))

    def _activity(self, sample: StackSample) -> str:
        return "own" if sample.waits_for_loader else self._activity_of(sample.stack)


def shares(samples: Iterable[Sample]) -> dict[Spot, float]:
    weights = Counter[Spot]()
    for sample in samples:
        weights[sample.spot] += sample.weight_ns
    total = max(weights.total(), 1)
    return {spot: weight / total for spot, weight in weights.items()}
