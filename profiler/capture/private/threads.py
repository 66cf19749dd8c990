"""Our threads inside the job, and safe ways to read the stacks of the job's threads and to interrupt its main thread.

Python's only way to read another thread's stack, `sys._current_frames`, has a private name, though it is documented.
Some functions here chain `map`, `itertools` and `operator` where a loop would be plainer. That is on purpose: such a
chain runs no bytecode, so Python cannot switch to another thread in the middle of it.
"""

import contextlib
import ctypes
import functools
import gc
import inspect
import itertools
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar, cast

from profiler.capture.guard import Guard
from profiler.capture.private.green_threads import GREEN_THREADS_MESSAGE, has_green_threads
from profiler.common.stacks import FileNames, Location, Stack, is_user_code, path_in_torch
from profiler.common.units import printable

NEEDS_GIL_MESSAGE = (
    "The profiler is not safe in free-threaded Python. Run the job with PYTHON_GIL=1, or on a usual build."
)
MAX_DEPTH = 200
"""How many of a stack's innermost frames are kept."""
# If none of those frames is the user's, one is looked for among this many.
_MAX_DEPTH_FOR_USER_FRAME = 21 * MAX_DEPTH
# How many calling frames are searched for an object that has a certain attribute.
_MAX_CALLERS_SEARCHED = 5
_MAX_CACHED_LOCATIONS = 8192
# This is from <linux/prctl.h>.
_PR_SET_TIMERSLACK = 29
# Python rounds the switch interval down to whole microseconds, so a little is added to one that is put back.
_SWITCH_ROUNDING_SECONDS = 1e-7
# Our threads block all signals but those of their own crash, which `faulthandler` must still get.
_JOBS_SIGNALS = signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
# From this release on, reading a frame's variables makes no copy of them.
_FIRST_PYTHON_WITHOUT_COPY = (3, 13)

_Result = TypeVar("_Result")
_CodeAndLine = tuple[CodeType, int | None]

# The type checker does not know this module's private tables.
_threading: Any = threading
# These two are written in C, unlike a lambda.
_call = operator.methodcaller("__call__")
_code_and_line = operator.attrgetter("f_code", "f_lineno")


# Our threads


def start_thread(
    name: str, target: Callable[..., object], *arguments: Any, blocks_signals: bool = True
) -> threading.Thread:
    """Start a daemon thread that the job does not find in `threading.enumerate()`, and whose errors do not reach it.

    With `blocks_signals`, it takes no signal that the job blocks later in order to wait for it. That signal would
    otherwise kill the job. This raises RuntimeError while Python is exiting, and where it has no real threads.
    """
    if has_green_threads():
        raise RuntimeError(GREEN_THREADS_MESSAGE)
    if not isinstance(_threading._active, _TableHidingOurThreads):
        with _threading._active_limbo_lock:
            _threading._active = _TableHidingOurThreads(_threading._active)
            _threading._limbo = _TableHidingOurThreads(_threading._limbo)
    guard = Guard(f"The profiler's {name} thread")
    thread = _ProfilerThread(target=guard.run, args=(target, *arguments), name=f"profiler-{name}", daemon=True)
    # A new thread inherits the mask. The call that changes it may raise from a handler, so it is read first.
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        if blocks_signals:
            signal.pthread_sigmask(signal.SIG_BLOCK, _JOBS_SIGNALS)
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
    return thread


def all_threads() -> list[threading.Thread]:
    """Return the job's threads and ours, which `threading.enumerate()` leaves out."""
    return list(dict.values(_threading._active))


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def kernel_thread_id(thread: threading.Thread) -> int:
    """Return the id by which the kernel knows a thread, or 0 if it has not started."""
    if thread is threading.main_thread():
        return os.getpid()  # After a fork, Python keeps the parent's id for the main thread.
    return thread.native_id or 0


def has_gil() -> bool:
    """Return whether Python runs with the GIL.

    Without it, a frame can be freed while another thread reads it, and the journal's writers can race.
    """
    is_gil_enabled = getattr(sys, "_is_gil_enabled", None)
    return is_gil_enabled is None or bool(is_gil_enabled())


def call_with_timeout(seconds: float, action: Callable[[], _Result]) -> _Result:
    """Run `action` on a thread of its own, and return its result.

    If it takes longer than `seconds`, this raises TimeoutError and leaves that thread behind.
    """
    outcome: Future[_Result] = Future()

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
    """A time limit that several waits share."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        """The seconds that remain, within the range that the waits of `threading` accept."""
        seconds_left = max(self._end - time.monotonic(), 0)
        return min(seconds_left, threading.TIMEOUT_MAX)


class AtThreadExit:
    """Runs an action on a thread as that thread ends. Keep it in thread-local storage, which is finalised then.

    Torch crashes if a recording is stopped from another thread (https://github.com/pytorch/pytorch/issues/64795), so a
    thread that ends must stop its own.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._process_and_thread = (os.getpid(), threading.get_ident())

    def __del__(
        self, getpid: Callable[[], int] = os.getpid, get_ident: Callable[[], int] = threading.get_ident
    ) -> None:
        # The defaults keep these functions reachable while the interpreter shuts down.
        if self._process_and_thread == (getpid(), get_ident()):
            self._action()


class _ProfilerThread(threading.Thread):
    """A thread of ours, which the job does not see."""


class _TableHidingOurThreads(dict[object, threading.Thread]):
    """Stands in for a private table of `threading`, so that `enumerate()` and `active_count()` leave our threads out.

    A script may join every thread that it finds there, or wait until it is alone. Looking a thread up works as before.
    """

    def values(self) -> Any:
        return [thread for thread in list(super().values()) if not isinstance(thread, _ProfilerThread)]

    def __len__(self) -> int:
        return len(self.values())


# Reading stacks


def stack_of(frame: FrameType | None) -> Stack:
    """Return the stack that ends in `frame`, which may be another thread's."""

    def read_lines(max_depth: int) -> list[_CodeAndLine]:
        return list(map(_code_and_line, frames_from(frame, max_depth)))

    return _build_stack(read_lines)


def stack_of_thread(thread: int) -> Stack:
    """Return the stack of the thread with this `ident`. It is empty if the thread has ended.

    A frame that has returned keeps its tensors alive for as long as we hold it, which on a busy host can be for many
    steps. So this takes the frames and lets them go within one call of C code, during which no other thread runs.
    """

    def read_lines(max_depth: int) -> list[_CodeAndLine]:
        # These iterators are lazy. Nothing is read until `list` runs.
        frames_by_thread = map(_call, [sys._current_frames])
        innermost = map(operator.methodcaller("get", thread), frames_by_thread)
        steps_outwards = itertools.repeat("f_back", max_depth - 1)
        frames = itertools.accumulate(itertools.chain(innermost, steps_outwards), getattr)
        lines = map(_code_and_line, itertools.takewhile(bool, frames))
        return _without_garbage_collection(functools.partial(list, lines))

    return _build_stack(read_lines)


def running_threads() -> set[int]:
    """Return the `ident` of each thread that is in Python code, without holding any of their frames."""
    thread_ids = itertools.chain.from_iterable(map(_call, [sys._current_frames]))
    return _without_garbage_collection(functools.partial(set, thread_ids))


def current_frames() -> dict[int, FrameType]:
    """Return each thread's innermost frame, by the thread's `ident`."""
    return _without_garbage_collection(sys._current_frames)


def frames_from(frame: FrameType | None, max_depth: int = MAX_DEPTH) -> list[FrameType]:
    """Return a frame and its callers, innermost first.

    The frame may be another thread's. A thread that has ended has none, and then the list is empty.
    """
    if frame is None:
        return []
    outwards = itertools.accumulate(itertools.repeat("f_back", max_depth - 1), getattr, initial=frame)
    frames = cast(Iterator[FrameType], itertools.takewhile(bool, outwards))
    return _without_garbage_collection(functools.partial(list, frames))


def locals_of(frame: FrameType) -> Mapping[str, Any]:
    """Return the local variables of a frame, which may be another thread's."""
    return _without_garbage_collection(functools.partial(getattr, frame, "f_locals"))


def self_of(frame: FrameType) -> Any:
    """Return the `self` of one of this thread's frames, or None.

    Python copies all variables for that, and the copy would keep tensors alive that the function has since dropped. So
    it is emptied, unless the job has it from `locals()`, or a debugger may write it back.
    """
    variables = frame.f_locals
    owner = variables.get("self")
    if sys.version_info >= _FIRST_PYTHON_WITHOUT_COPY or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return owner
    unshared: dict[str, Any] = {}
    is_only_the_frames = sys.getrefcount(variables) == sys.getrefcount(unshared) + 1
    if is_only_the_frames and sys.gettrace() is None:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            variables.pop(name, None)
    return owner


def current_frame() -> FrameType:
    """Return the frame of the function that calls this."""
    return sys._getframe(1)


def find_calling_object(attribute: str) -> Any:
    """Return the nearest `self` whose `attribute` is a list, among the few methods that led to the caller, or None."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MAX_CALLERS_SEARCHED):
        if frame is None:
            break
        owner = self_of(frame)
        if isinstance(getattr(owner, attribute, None), list):
            return owner
        frame = frame.f_back
    return None


def is_still_in_torch_call(thread: int) -> bool:
    """Return whether the thread's innermost frame is torch's, and is the very one that it had when this was last asked.

    Keeping the frame would keep its tensors alive, so it is marked with a flag that only a debugger reads.
    """
    frame = current_frames().get(thread)
    if frame is None or not path_in_torch(frame.f_code.co_filename):
        return False
    is_marked = not frame.f_trace_lines
    frame.f_trace_lines = False
    return is_marked


def user_files_with_shared_names() -> list[str]:
    """Return the user's imported files that share their name with another.

    All ranks have imported the same files, so they name them alike, whichever of them they sample.
    """
    return FileNames(imported_user_files()).namesakes


def imported_user_files() -> list[str]:
    user_files = []
    for module in list(sys.modules.values()):
        # A module that is loaded lazily would be loaded by any other way of asking for its type or its file.
        if not issubclass(type(module), ModuleType):
            continue
        file = object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(file, str) and is_user_code(file):
            user_files.append(printable(file))
    return user_files


def _build_stack(read_lines: Callable[[int], list[_CodeAndLine]]) -> Stack:
    """Return a stack, given a function that reads up to so many of its lines, innermost first.

    Of a very deep stack, only the innermost part is kept, and the user's innermost frame if that lies outside it.
    """
    lines = read_lines(MAX_DEPTH)
    if len(lines) == MAX_DEPTH and not any(is_user_code(code.co_filename) for code, _ in lines):
        for code, line in read_lines(_MAX_DEPTH_FOR_USER_FRAME):
            if is_user_code(code.co_filename):
                lines.append((code, line))
                break
    return [_frame(code.co_filename, line or 0, code.co_name) for code, line in reversed(lines)]


@functools.lru_cache(maxsize=_MAX_CACHED_LOCATIONS)
def _frame(file: str, line: int, function: str) -> Location:
    """Return one frame of a stack, with its names made safe to write."""
    return Location(printable(file), line, printable(function))


def _without_garbage_collection(read: Callable[[], _Result]) -> _Result:
    """Call `read`, which must run no Python code, so that no garbage collection can begin meanwhile.

    Before Python 3.12, reading a frame can set off a garbage collection, during which the frame's own thread can go on
    and free it. The job then crashes or deadlocks. The collector is turned off and on again within one call of C code,
    so no other thread ever sees it off, or changes it meanwhile.
    """
    if sys.version_info >= (3, 12):
        return read()
    # An `if` would let another thread run between the question and the calls. `int` is a C function that does nothing.
    calls_by_gc_state = {True: (gc.disable, read, gc.enable), False: (int, read, int)}
    gc_state = map(_call, [gc.isenabled])
    calls = itertools.chain.from_iterable(map(calls_by_gc_state.__getitem__, gc_state))
    results: list[Any] = []
    try:
        results.extend(map(_call, calls))
    finally:
        if results == [None]:  # The collector has been turned off, and then `read` has raised.
            gc.enable()
    return cast(_Result, results[1])


# Getting a turn to run


class SwitchInterval:
    """Shortens the time for which a thread may keep the GIL from another, for the moment before a sample.

    With Python's 5 ms, a sampler would never get the GIL inside a shorter stretch of Python.
    """

    def __init__(self) -> None:
        self.usual_seconds = sys.getswitchinterval()
        """The job's own interval, as it was last seen."""
        self._our_values: set[float] = set()

    def shorten(self, seconds: float) -> None:
        """Shorten the interval, unless the job's own is shorter. Choose a value that no job would."""
        current = sys.getswitchinterval()
        if current not in self._our_values:
            self.usual_seconds = current
        if self.usual_seconds > seconds:
            sys.setswitchinterval(seconds)
            self._our_values.add(sys.getswitchinterval())

    def restore(self) -> None:
        """Put the job's interval back, unless it has set another since.

        A job that has read our value, and sets it again later, thus gets its own back at the next sample.
        """
        if sys.getswitchinterval() in self._our_values:
            sys.setswitchinterval(self.usual_seconds + _SWITCH_ROUNDING_SECONDS)


def read_holding_gil(path: str, max_bytes: int) -> str:
    """Return the start of a file in /proc, or "". Python's own calls would let the job go on, and the file change."""
    libc = _libc_holding_gil()
    descriptor = libc.open(path.encode(), os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return ""
    buffer = ctypes.create_string_buffer(max_bytes + 1)
    libc.read(descriptor, buffer, ctypes.c_size_t(max_bytes))
    libc.close(descriptor)
    return buffer.value.decode(errors="replace")


@functools.cache
def _libc_holding_gil() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


def wake_this_thread_punctually() -> None:
    """Have Linux end this thread's timed waits on time, and not up to 50 microseconds later."""
    with contextlib.suppress(AttributeError):  # Other systems have no such call.
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1), 0, 0, 0)


class _PendingCall:
    """Runs its action when it is tested for truth.

    `Py_AddPendingCall` wants a C function. Python's own test of truth is one, and it passes on an exception such as
    KeyboardInterrupt.
    """

    action: Callable[[], None] | None = None

    def __bool__(self) -> bool:
        try:
            if self.action:
                self.action()
        finally:
            self.action = None
        return False


_pending_call = _PendingCall()


def call_on_main_thread(action: Callable[[], None]) -> None:
    """Have the main thread run `action` between two of its bytecodes, as it would a signal handler.

    The action does not run while the main thread is in native code. It is dropped while an earlier one is not over,
    since Python cannot run one such call inside another. Under a profile function, 3.11 would keep trying for ever.
    """
    if _pending_call.action is not None:
        return
    _pending_call.action = action
    has_failed = ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(_pending_call))
    if has_failed:
        _pending_call.action = None
