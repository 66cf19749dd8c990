"""Where in the user's code the training thread is, and which place a slow step spent its extra time in."""

import os
import sys
import sysconfig
import threading
import traceback
from collections import Counter
from dataclasses import dataclass, field
from types import FrameType

import profiler

NOT_SAMPLED = "not sampled: the step was too short, or native code held the interpreter"
_LIBRARY_FOLDERS = (os.path.dirname(profiler.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep, "<frozen")
_MAX_FRAMES = 40
_MAX_PLACES = 200
_USUAL_WEIGHT = 0.1


@dataclass
class _StepSamples:
    nanoseconds: Counter[str] = field(default_factory=Counter)
    stacks: dict[str, list[str]] = field(default_factory=dict)


class Sampler:
    def __init__(self) -> None:
        self._steps: dict[int, _StepSamples] = {}
        self._usual: dict[str, float] = {}

    def sample(self, thread: int, step: int, nanoseconds: int) -> str | None:
        """Charge `nanoseconds` of a running step to the place where `thread` is now."""
        frame = sys._current_frames().get(thread)
        if frame is None:
            return None
        samples = self._steps.setdefault(step, _StepSamples())
        place = _describe(_user_frame(frame))
        if place not in samples.stacks and len(samples.stacks) < _MAX_PLACES:
            samples.stacks[place] = [_describe(outer) for outer, _ in traceback.walk_stack(frame)][:_MAX_FRAMES][::-1]
        if place in samples.stacks:
            samples.nanoseconds[place] += nanoseconds
        return place

    def blame(self, step: int) -> tuple[str, list[str]]:
        """The place that took the most time beyond what it takes in a normal step."""
        samples = self._steps.pop(step, None)
        if not samples:
            return NOT_SAMPLED, []
        place = max(samples.nanoseconds, key=lambda place: samples.nanoseconds[place] - self._usual.get(place, 0))
        return place, samples.stacks[place]

    def learn_from_steps_before(self, step: int) -> None:
        """Finished steps that were not blamed were normal."""
        for number in [number for number in self._steps if number < step]:
            taken = self._steps.pop(number).nanoseconds
            usual = {
                place: self._usual.get(place, 0) * (1 - _USUAL_WEIGHT) + taken[place] * _USUAL_WEIGHT
                for place in {*self._usual, *taken}
            }
            self._usual = dict(Counter(usual).most_common(_MAX_PLACES))


def all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in frames.items()
    )


def _user_frame(innermost: FrameType) -> FrameType:
    for frame, _ in traceback.walk_stack(innermost):
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARY_FOLDERS) and "-packages" + os.sep not in path:
            return frame
    return innermost


def _describe(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"
