"""Read other threads' stacks. Python's only way to do so has a private name, though it is documented."""

import functools
import gc
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar, cast

from profiler.store.places import printable
from profiler.user_code import FileNames, Frame, Stack, is_user_code, path_in_torch

MOST_DEPTH = 200
NEEDS_GIL = "The profiler is not safe in free-threaded Python. Run the job with PYTHON_GIL=1, or on a usual build."
_call = operator.methodcaller("__call__")
_code_and_line = operator.attrgetter("f_code", "f_lineno")
CodeAndLine = tuple[CodeType, int | None]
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
    return _stack(lambda most: list(map(_code_and_line, frames_from(frame, most))))


def stack_of_thread(thread: int) -> Stack:
    """Empty if the thread has ended.

    A frame that has returned keeps its tensors alive for as long as we hold it, which on a busy host can be for many
    steps. So this takes the frames and lets them go within one call of C code, during which no other thread runs.
    """

    def read(most: int) -> list[CodeAndLine]:
        innermost = map(operator.methodcaller("get", thread), map(_call, [sys._current_frames]))
        outwards = itertools.accumulate(itertools.chain(innermost, itertools.repeat("f_back", most - 1)), getattr)
        lines = map(_code_and_line, itertools.takewhile(bool, outwards))
        return _without_collections(functools.partial(list, lines))

    return _stack(read)


def running_threads() -> set[int]:
    """Those that are in Python code. As above, none of their frames is held."""
    threads = itertools.chain.from_iterable(map(_call, [sys._current_frames]))
    return _without_collections(functools.partial(set, threads))


def _stack(read: Callable[[int], list[CodeAndLine]]) -> Stack:
    """Of a very deep stack, only the innermost part, and the user's innermost frame if that lies outside it."""
    lines = read(MOST_DEPTH)
    if len(lines) == MOST_DEPTH and not any(is_user_code(code.co_filename) for code, _ in lines):
        lines += [(code, line) for code, line in read(21 * MOST_DEPTH) if is_user_code(code.co_filename)][:1]
    return [_frame(code.co_filename, line or 0, code.co_name) for code, line in reversed(lines)]


def namesakes() -> list[str]:
    """The user's imported files that share their name with another. All ranks have them, whichever they sample."""
    # A module that is loaded lazily would be loaded by any other way of asking.
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    files = [object.__getattribute__(module, "__dict__").get("__file__") for module in modules]
    return FileNames(printable(file) for file in files if isinstance(file, str) and is_user_code(file)).namesakes


@functools.lru_cache(maxsize=8192)
def _frame(file: str, line: int, function: str) -> Frame:
    return Frame(printable(file), line, printable(function))
