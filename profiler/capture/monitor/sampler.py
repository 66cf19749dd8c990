"""Where in the user's code the training thread is, and which place has more time than it used to."""

import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

from profiler.capture.process.frames import Lines, current_frames, lines_of
from profiler.capture.sampling.other_threads import OtherThreads
from profiler.capture.torch_compat.loader_workers import WorkerStacks, awaited_loader
from profiler.store.monitor_record import SampledPlace
from profiler.store.places import printable
from profiler.user_code import OUR_FOLDER, is_user_code, name_line, own_line

_MAX_FRAMES = 40
_MAX_SPOTS = 500
_MAX_SAMPLES = 1024
_PLACES_KEPT, _CALLERS_KEPT = 10, 3


@dataclass(frozen=True, eq=False)
class Spot:
    where: str
    function: str
    activity: str
    stack: list[str]
    callers: list[str]


@dataclass(slots=True)
class Sample:
    step: int
    spot: Spot
    weight_ns: int
    in_step_ns: int
    """Without the part that belongs to earlier steps."""


class Sampler:
    def __init__(self, activity_of: Callable[[Lines], str]) -> None:
        self.samples: deque[Sample] = deque(maxlen=_MAX_SAMPLES)
        self._activity_of = activity_of
        self._spots: dict[object, Spot] = {}
        self._others, self._workers = OtherThreads(), WorkerStacks()

    def sample(self, thread: int, step: int, weight_ns: int, elapsed_ns: int, waited_ns: float) -> Spot | None:
        spot, in_step = self.look(thread, weight_ns, waited_ns), min(weight_ns, elapsed_ns)
        last = self.samples[-1] if self.samples else None
        if last and last.step == step and last.spot is spot:
            last.weight_ns += weight_ns
            last.in_step_ns += in_step
        elif spot:
            self.samples.append(Sample(step, spot, weight_ns, in_step))
        return spot

    def look(self, thread: int, since_ns: int = 0, waited_ns: float = 0) -> Spot | None:
        """Where `thread` is, or the worker or the thread that holds it up."""
        frames, rival = current_frames(), self._others.busiest(thread, waited_ns)
        is_held_up = rival is not None and rival.held_up_ns > since_ns / 2 > 0
        lines = lines_of(frames.get(rival.thread.ident or 0 if rival and is_held_up else thread))
        loader = awaited_loader(frames.get(thread))
        del frames
        lines = (loader and self._workers.ask(loader).lines) or lines
        return self._spot(lines, "own" if loader else self._activity_of(lines)) if lines else None

    def look_closely(self, thread: int) -> Spot | None:
        """With the stack of this moment, where otherwise it is the first that was seen at that line."""
        self._spots.clear()
        return self.look(thread)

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

    def places(self, steps: Container[int], step_us: float) -> list[SampledPlace]:
        """Of the rank's own work, by function."""
        chosen = [sample for sample in self.samples if sample.step in steps]
        counts, places = Counter(sample.spot.function for sample in chosen), dict[str, SampledPlace]()
        for spot, share in sorted(shares(chosen).items(), key=lambda pair: -pair[1]):
            if spot.activity != "peers":
                first = SampledPlace(spot.where, spot.function, spot.callers, 0, counts[spot.function])
                place = places.setdefault(spot.function, first)
                place.step_us = round(place.step_us + share * step_us)
        return sorted(places.values(), key=lambda place: -place.step_us)[:_PLACES_KEPT]

    def close(self) -> None:
        self._workers.close()

    def _spot(self, lines: Lines, activity: str) -> Spot:
        line = own_line(lines)
        # One line may call several things, such as a model and then backward().
        key = (line, activity, *(called[2] for called in lines[lines.index(line) + 1 :][:1]))
        if key not in self._spots:
            if len(self._spots) >= _MAX_SPOTS:
                self._spots.clear()
            where, own = printable(name_line(*line)), [one for one in lines if is_user_code(one[0])]
            theirs = [one for one in lines if not one[0].startswith(OUR_FOLDER) or one is line]
            # The lines of an outermost function, which has the loop, have nothing in common.
            function = where if line[2] in ("<module>", "main") else printable(name_line(line[0], None, line[2]))
            stack, callers = (
                [printable(name_line(*one)) for one in part] for part in (theirs[-_MAX_FRAMES:], own[:-1])
            )
            self._spots[key] = Spot(where, function, activity, stack, callers[-_CALLERS_KEPT:])
        return self._spots[key]


def shares(samples: Iterable[Sample]) -> dict[Spot, float]:
    weights = Counter[Spot]()
    for sample in samples:
        weights[sample.spot] += sample.weight_ns
    total = max(weights.total(), 1)
    return {spot: weight / total for spot, weight in weights.items()}


def all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = current_frames()
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in frames.items()
    )
