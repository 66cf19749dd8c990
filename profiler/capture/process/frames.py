"""Read other threads' stacks. Python's only way to do so has a private name, though it is documented."""

import functools
import gc
import sys
from types import FrameType, ModuleType
from typing import Any

from profiler.store.places import printable
from profiler.user_code import FileNames, Frame, Stack, is_user_code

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


def stack_of(frame: FrameType | None) -> Stack:
    """Of a very deep stack, only the innermost part."""
    stack: Stack = []
    while frame and len(stack) < MOST_DEPTH:
        stack.append(_frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    stack.reverse()
    return stack


def namesakes() -> list[str]:
    """The user's imported files that share their name with another. All ranks have them, whichever they sample."""
    # A module that is loaded lazily would be loaded by any other way of asking.
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    files = [object.__getattribute__(module, "__dict__").get("__file__") for module in modules]
    return FileNames(printable(file) for file in files if isinstance(file, str) and is_user_code(file)).namesakes


@functools.lru_cache(maxsize=8192)
def _frame(file: str, line: int, function: str) -> Frame:
    return Frame(printable(file), line, printable(function))
