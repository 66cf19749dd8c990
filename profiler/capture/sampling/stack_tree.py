"""Numbers stacks, and stores the frames that they share once."""

from profiler.capture.process.frames import Lines
from profiler.store.places import printable
from profiler.store.samples import NO_STACK, Frame, Stacks
from profiler.user_code import is_user_code

_MOST_FRAMES = 20_000


class StackTree:
    def __init__(self) -> None:
        self._frames: dict[tuple[int, tuple[str, int, str]], int] = {}

    def add(self, lines: Lines) -> int:
        """NO_STACK for a new stack once the tree is full."""
        frames, stack = self._frames, NO_STACK
        for line in lines:
            found = frames.get((stack, line))
            if found is None:
                if len(frames) >= _MOST_FRAMES:
                    return NO_STACK
                found = frames[stack, line] = len(frames)
            stack = found
        return stack

    def stored(self) -> Stacks:
        files: dict[str, int] = {}
        frames = [
            Frame(caller, files.setdefault(file, len(files)), line, printable(function))
            for caller, (file, line, function) in list(self._frames)
        ]
        return Stacks(list(map(printable, files)), list(map(is_user_code, files)), frames)
