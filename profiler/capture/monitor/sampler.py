"""Where in the user's code the training thread is, and which place a slow step spent its extra time in."""

import os
import threading
import traceback
from types import CodeType, FrameType

from profiler.capture.process.frames import current_frames
from profiler.user_code import is_user_code

NOT_SAMPLED = "not sampled: the step was too short, or native code held the interpreter"
_MAX_FRAMES = 40
_MAX_PLACES = 200
_USUAL_WEIGHT = 0.1


# Samples are frequent and slow steps are rare, so a sample keeps code objects, and text is only made on demand.
_Line = tuple[CodeType, int]
_Place = tuple[str, int, str]
_StepSamples = dict[_Place, tuple[int, list[_Line]]]


class Sampler:
    def __init__(self) -> None:
        self._steps: dict[int, _StepSamples] = {}
        self._usual: dict[_Place, float] = {}

    def sample(self, thread: int, step: int, nanoseconds: int) -> None:
        """Charge `nanoseconds` of a running step to the place where `thread` is now."""
        if found := _look_at(thread):
            place, stack = found
            samples = self._steps.setdefault(step, {})
            if place in samples or len(samples) < _MAX_PLACES:
                before, stack = samples.get(place, (0, stack))
                samples[place] = (before + nanoseconds, stack)

    def blame(self, step: int) -> tuple[str, list[str]]:
        """The place that took the most time beyond what it takes in a normal step."""
        samples = self._steps.pop(step, None)
        if not samples:
            return NOT_SAMPLED, []
        place = max(samples, key=lambda place: samples[place][0] - self._usual.get(place, 0))
        stack = reversed(samples[place][1])
        return _describe(*place), [_describe(code.co_filename, line, code.co_name) for code, line in stack]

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
    found = _look_at(thread)
    return _describe(*found[0]) if found else None


def all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = current_frames()
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in frames.items()
    )


def _look_at(thread: int) -> tuple[_Place, list[_Line]] | None:
    """The innermost line of the user's code, and the stack from the inside out."""
    frame: FrameType | None = current_frames().get(thread)
    stack: list[_Line] = []
    own = None
    while frame and (own is None or len(stack) < _MAX_FRAMES):
        stack.append((frame.f_code, frame.f_lineno))
        if own is None and is_user_code(frame.f_code.co_filename):
            own = stack[-1]
        frame = frame.f_back
    if not stack:
        return None
    code, line = own or stack[0]
    return (code.co_filename, line, code.co_name), stack[:_MAX_FRAMES]


def _describe(path: str, line: int, function: str) -> str:
    return f"{os.path.basename(path)}:{line} in {function}"
