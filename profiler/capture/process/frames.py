"""Read other threads' stacks. Python's only way to do so has a private name, though it is documented."""

import gc
import sys
from types import FrameType
from typing import Any

Lines = list[tuple[str, int, str]]
MOST_DEPTH = 200
# Before these releases, a collection inside the call can deadlock: https://github.com/python/cpython/issues/106883 .
_MAY_DEADLOCK = sys.version_info < (3, 11, 9)


def current_frames() -> dict[int, FrameType]:
    if not (_MAY_DEADLOCK and gc.isenabled()):
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def own_frame() -> FrameType:
    return sys._getframe(1)


def owner_of_caller(attribute: str) -> Any:
    """The nearest `self` with this attribute among the few methods that called the caller, or None."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(3):
        if frame is None:
            break
        if isinstance(getattr(frame.f_locals.get("self"), attribute, None), list):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def lines_of(frame: FrameType | None) -> Lines:
    """File, line and function, outermost first. Of a very deep stack, only the innermost part."""
    lines: Lines = []
    while frame and len(lines) < MOST_DEPTH:
        code = frame.f_code
        lines.append((code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back
    lines.reverse()
    return lines
