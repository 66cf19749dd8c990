"""Where in the user's code the training thread is, and which place a slow step spent its extra time in."""

import threading
import traceback

from profiler.capture.process.frames import Lines, current_frames, lines_of
from profiler.capture.sampling.other_threads import OtherThreads
from profiler.capture.torch_compat.loader_workers import WorkerStacks, awaited_loader
from profiler.store.places import printable
from profiler.user_code import is_user_code, name_line

NOT_SAMPLED = "not sampled: the step was too short, or native code held the interpreter"
_MAX_FRAMES = 40
_MAX_PLACES = 200
_USUAL_WEIGHT = 0.1

_Place = tuple[str, int, str]


class Sampler:
    def __init__(self) -> None:
        self._steps: dict[int, dict[_Place, tuple[int, Lines]]] = {}
        self._usual: dict[_Place, float] = {}
        self._others, self._workers = OtherThreads(), WorkerStacks()

    def sample(self, thread: int, step: int, nanoseconds: int, waited_ns: float) -> None:
        """Charge `nanoseconds` of a running step to where `thread` is, or to the worker or thread that holds it up."""
        frames, rival = current_frames(), self._others.busiest(thread, waited_ns)
        is_held_up = rival is not None and rival.held_up_ns > nanoseconds / 2
        lines = lines_of(frames.get(rival.thread.ident or 0 if rival and is_held_up else thread))
        loader = awaited_loader(frames.get(thread))
        del frames
        lines = (loader and self._workers.ask(loader).lines) or lines
        if lines:
            place, samples = _place_in(lines), self._steps.setdefault(step, {})
            if place in samples or len(samples) < _MAX_PLACES:
                before, lines = samples.get(place, (0, lines))
                samples[place] = (before + nanoseconds, lines)

    def blame(self, step: int) -> tuple[str, list[str]]:
        """The place that took the most time beyond what it takes in a normal step."""
        samples = self._steps.pop(step, None)
        if not samples:
            return NOT_SAMPLED, []
        place = max(samples, key=lambda place: samples[place][0] - self._usual.get(place, 0))
        return _describe(place), list(map(_describe, samples[place][1][-_MAX_FRAMES:]))

    def close(self) -> None:
        self._workers.close()

    def learn_from_steps_before(self, step: int) -> None:
        """Finished steps that were not blamed were normal."""
        finished = [self._steps.pop(number) for number in list(self._steps) if number < step]
        kept = (1 - _USUAL_WEIGHT) ** len(finished)
        usual = {place: nanoseconds * kept for place, nanoseconds in self._usual.items()}
        for samples in finished:
            for place, (nanoseconds, _) in samples.items():
                usual[place] = usual.get(place, 0) + nanoseconds * (1 - kept) / len(finished)
        self._usual = dict(sorted(usual.items(), key=lambda item: -item[1])[:_MAX_PLACES])


def place_of(thread: int) -> str | None:
    lines = lines_of(current_frames().get(thread))
    return _describe(_place_in(lines)) if lines else None


def all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = current_frames()
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in frames.items()
    )


def _place_in(lines: Lines) -> _Place:
    return next((line for line in reversed(lines) if is_user_code(line[0])), lines[-1])


def _describe(place: _Place) -> str:
    return printable(name_line(*place))
