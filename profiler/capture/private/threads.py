"""
Have the main thread run a function between two of its bytecodes, as it would a signal handler.

Shorten the time for which a thread may keep the GIL from another.

With Python's 5 ms, a sampler would never get the lock inside a shorter stretch of Python. Beside other busy threads the
interval decides how fast the job runs, so the sampler then puts it back.

Read other threads' stacks. Python's only way to do so has a private name, though it is documented.

Our threads in the job: starting them unseen, a hook for the end of one, and limits on waiting for one.

Torch crashes if a recording is stopped from another thread (https://github.com/pytorch/pytorch/issues/64795), so a
thread that ends must stop its own.
"""

import ctypes
import functools
import gc
import itertools
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar, cast

from profiler.capture.guard import Guard
from profiler.common.stacks import FileNames, Location, Stack, is_user_code, path_in_torch
from profiler.common.units import printable

T = TypeVar("T")
_threading: Any = threading


class _OwnThread(threading.Thread):
    pass


class _JobsThreads(dict[object, threading.Thread]):
    """Stands in for a table of the threading module, so that `enumerate()` and `active_count()` leave ours out.

    A script may join every thread that it finds there, or wait until it is alone. Looking a thread up works as before.
    """

    def values(self) -> Any:
        return [thread for thread in list(super().values()) if not isinstance(thread, _OwnThread)]

    def __len__(self) -> int:
        return len(self.values())


def start_thread(name: str, target: Callable[..., object], *arguments: Any) -> threading.Thread:
    """Raises RuntimeError while Python is exiting, since it then starts no thread."""
    if not isinstance(_threading._active, _JobsThreads):
        with _threading._active_limbo_lock:
            _threading._active = _JobsThreads(_threading._active)
            _threading._limbo = _JobsThreads(_threading._limbo)
    guard = Guard(f"The profiler's {name} thread")
    thread = _OwnThread(target=guard.run, args=(target, *arguments), name=f"profiler-{name}", daemon=True)
    thread.start()
    return thread


def all_threads() -> list[threading.Thread]:
    """The job's and ours."""
    return list(dict.values(_threading._active))


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class AtThreadExit:
    """Kept in thread-local storage, it is finalised on its own thread as that thread ends."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._owner = (os.getpid(), threading.get_ident())

    def __del__(
        self, getpid: Callable[[], int] = os.getpid, get_ident: Callable[[], int] = threading.get_ident
    ) -> None:
        # The defaults keep these reachable while the interpreter shuts down.
        if self._owner == (getpid(), get_ident()):
            self._action()


def within(seconds: float, action: Callable[[], T]) -> T:
    """Run `action` on a thread of its own. Raises TimeoutError if it takes longer, and leaves that thread behind."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    start_thread("bounded-call", run).join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._at = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return min(max(self._at - time.monotonic(), 0), threading.TIMEOUT_MAX)


def kernel_id(thread: threading.Thread) -> int:
    """After a fork, Python keeps the parent's id for the main thread."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id or 0


MAX_DEPTH = 200
NEEDS_GIL = "The profiler is not safe in free-threaded Python. Run the job with PYTHON_GIL=1, or on a usual build."
_call = operator.methodcaller("__call__")
_code_and_line = operator.attrgetter("f_code", "f_lineno")
CodeAndLine = tuple[CodeType, int | None]


def has_gil() -> bool:
    """Without it, a frame can be freed while another thread reads it, and the journal's writers can race."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def current_frames() -> dict[int, FrameType]:
    return _without_collections(sys._current_frames)


def frames_from(frame: FrameType | None, most: int = MAX_DEPTH) -> list[FrameType]:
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
    lines = read(MAX_DEPTH)
    if len(lines) == MAX_DEPTH and not any(is_user_code(code.co_filename) for code, _ in lines):
        lines += [(code, line) for code, line in read(21 * MAX_DEPTH) if is_user_code(code.co_filename)][:1]
    return [_frame(code.co_filename, line or 0, code.co_name) for code, line in reversed(lines)]


def namesakes() -> list[str]:
    """The user's imported files that share their name with another. All ranks have them, whichever they sample."""
    # A module that is loaded lazily would be loaded by any other way of asking.
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    files = [object.__getattribute__(module, "__dict__").get("__file__") for module in modules]
    return FileNames(printable(file) for file in files if isinstance(file, str) and is_user_code(file)).namesakes


@functools.lru_cache(maxsize=8192)
def _frame(file: str, line: int, function: str) -> Location:
    return Location(printable(file), line, printable(function))


_SHORT_SECONDS = 0.0005


class SwitchInterval:
    def __init__(self) -> None:
        self._original: float | None = None
        self._ours = 0.0

    def shorten(self) -> None:
        if self._original is None and (original := sys.getswitchinterval()) > _SHORT_SECONDS:
            self._original = original
            sys.setswitchinterval(_SHORT_SECONDS)
            self._ours = sys.getswitchinterval()

    def restore(self) -> None:
        original, self._original = self._original, None
        if original is not None and sys.getswitchinterval() == self._ours:
            # Python rounds down to whole microseconds.
            sys.setswitchinterval(original + 1e-7)


class _Call:
    """Python wants a C function. Its own test of truth is one, and it passes on an exception such as Ctrl-C's."""

    action: Callable[[], None] | None = None

    def __bool__(self) -> bool:
        try:
            if self.action:
                self.action()
        finally:
            self.action = None
        return False


_call_of_main_thread_call = _Call()


def call_on_main_thread(action: Callable[[], None]) -> None:
    """While the main thread is in native code, it does not run. It is dropped while an earlier one is not over.

    Python cannot run one such call inside another. Under a profile function, 3.11 would keep trying for ever.
    """
    if _call_of_main_thread_call.action is None:
        _call_of_main_thread_call.action = action
        if ctypes.pythonapi.Py_AddPendingCall(
            ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(_call_of_main_thread_call)
        ):
            _call_of_main_thread_call.action = None
