"""Read other threads' stacks. Python's only way to do so has a private name, though it is documented."""

import functools
import gc
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any, TypeVar, cast

from profiler.store.places import printable
from profiler.user_code import FileNames, Frame, Stack, is_user_code, path_in_torch

MOST_DEPTH = 200
NEEDS_GIL = "The profiler is not safe in free-threaded Python. Run the job with PYTHON_GIL=1, or on a usual build."
_call = operator.methodcaller("__call__")
T = TypeVar("T")


def has_gil() -> bool:
    """Without it, a frame can be freed while another thread reads it, and the journal's writers can race."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def current_frames() -> dict[int, FrameType]:
    return _without_collections(sys._current_frames)


def frames_from(frame: FrameType | None, most: int = MOST_DEPTH) -> list[FrameType]:
    """It and its callers, innermost first. The frame may be another thread's. A thread that has ended has none."""
    if frame is None:
        return []
    outwards = itertools.accumulate(itertools.repeat("f_back", most - 1), getattr, initial=frame)
    frames = cast(Iterator[FrameType], itertools.takewhile(bool, outwards))
    return _without_collections(functools.partial(list, frames))


def locals_of(frame: FrameType) -> Mapping[str, Any]:
    return _without_collections(functools.partial(getattr, frame, "f_locals"))


def _without_collections(read: Callable[[], T]) -> T:
    """`read` must run no Python.

    Before Python 3.12, reading a frame can set off a garbage collection, during which the frame's own thread can go on
    and free it. The job then crashes or deadlocks. The collector is turned off and on again within one call of C code,
    so no other thread ever sees it off, or changes it meanwhile.
    """
    if sys.version_info >= (3, 12):
        return read()
    by_state = {True: (gc.disable, read, gc.enable), False: (int, read, int)}
    calls = itertools.chain.from_iterable(map(by_state.__getitem__, map(_call, [gc.isenabled])))
    results: list[Any] = []
    try:
        results.extend(map(_call, calls))
    finally:
        if results == [None]:  # The collector has been turned off, and then `read` has raised.
            gc.enable()
    return cast(T, results[1])


def is_still_in_torch_call(thread: int) -> bool:
    """Whether the thread's innermost frame is torch's, and is the very one that it had when this was last asked.

    Keeping the frame would keep its tensors alive, so it is marked with a flag that only a debugger reads.
    """
    frame = current_frames().get(thread)
    if frame is None or not path_in_torch(frame.f_code.co_filename):
        return False
    is_marked = not frame.f_trace_lines
    frame.f_trace_lines = False
    return is_marked


def own_frame() -> FrameType:
    return sys._getframe(1)


def owner_of_caller(attribute: str) -> Any:
    """The nearest `self` with this attribute among the few methods that called the caller, or None."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(5):
        if frame is None:
            break
        if isinstance(getattr(frame.f_locals.get("self"), attribute, None), list):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def stack_of(frame: FrameType | None) -> Stack:
    """Of a very deep stack, only the innermost part, and the user's innermost frame if that lies outside it."""
    frames = frames_from(frame)
    if len(frames) == MOST_DEPTH and not any(is_user_code(one.f_code.co_filename) for one in frames):
        frames += [one for one in frames_from(frames[-1], 20 * MOST_DEPTH) if is_user_code(one.f_code.co_filename)][:1]
    return [_frame(one.f_code.co_filename, one.f_lineno or 0, one.f_code.co_name) for one in frames][::-1]


def namesakes() -> list[str]:
    """The user's imported files that share their name with another. All ranks have them, whichever they sample."""
    # A module that is loaded lazily would be loaded by any other way of asking.
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    files = [object.__getattribute__(module, "__dict__").get("__file__") for module in modules]
    return FileNames(printable(file) for file in files if isinstance(file, str) and is_user_code(file)).namesakes


@functools.lru_cache(maxsize=8192)
def _frame(file: str, line: int, function: str) -> Frame:
    return Frame(printable(file), line, printable(function))
