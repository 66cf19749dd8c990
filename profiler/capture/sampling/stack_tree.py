"""Numbers stacks, and stores the frames that they share once."""

from profiler.store.samples import NO_STACK, Frame, Stacks
from profiler.user_code import Stack, is_user_code

_MOST_FRAMES = 20_000


class StackTree:
    def __init__(self) -> None:
        self._frames: dict[tuple[int, tuple[str, int, str]], int] = {}

    def add(self, lines: Stack) -> int:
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

    def stored(self, namesakes: list[str]) -> Stacks:
        """`namesakes` are listed too, so that analysis tells them apart."""
        files = {file: number for number, file in enumerate(namesakes)}
        frames = [
            Frame(caller, files.setdefault(file, len(files)), line, function)
            for caller, (file, line, function) in list(self._frames)
        ]
        return Stacks(list(files), list(map(is_user_code, files)), frames)
