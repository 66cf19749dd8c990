"""
One thread samples stacks for all subscribers, each at the times that it asks for.

Which other Python thread is busy, and whether it keeps the GIL from the thread that steps.

Numbers stacks, and stores the frames that they share once.
"""

import contextlib
import operator
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import NamedTuple, Protocol

from profiler.capture.guard import Undo
from profiler.capture.private.exit_and_fork import forget_in_child
from profiler.capture.private.threads import all_threads, kernel_id, running_threads, stack_of_thread, start_thread
from profiler.capture.probes.loader_workers import Wait, WorkerStacks, awaited_loader
from profiler.common.logs import log
from profiler.common.stacks import Location, Stack, is_user_code
from profiler.records.capture_notes import NO_STACK, Frame, Stacks

_MAX_FRAMES = 20_000


class StackTree:
    def __init__(self) -> None:
        self._frames: dict[tuple[int, Location], int] = {}

    def add(self, lines: Stack) -> int:
        """NO_STACK for a new stack once the tree is full."""
        frames, stack = self._frames, NO_STACK
        for line in lines:
            found = frames.get((stack, line))
            if found is None:
                if len(frames) >= _MAX_FRAMES:
                    return NO_STACK
                found = frames[stack, line] = len(frames)
            stack = found
        return stack

    def stored(self, namesakes: list[str]) -> Stacks:
        """`namesakes` are listed too, so that analysis tells them apart."""
        files = {file: number for number, file in enumerate(namesakes)}
        frames = [
            Frame(caller, files.setdefault(location.file, len(files)), location.line or 0, location.function)
            for caller, location in list(self._frames)
        ]
        return Stacks(list(files), list(map(is_user_code, files)), frames)


# A thread counts as busy from this share of the time.
_BUSY_SHARE = 0.2
_LOOKS_REMEMBERED = 4


class GilHolder(NamedTuple):
    thread: threading.Thread
    stepping_cpu_ns: int
    held_up_ns: int


class OtherThreads:
    def __init__(self) -> None:
        self._cpu_ns: dict[threading.Thread, int] = {}
        self._looked_at = time.perf_counter_ns()
        self._was_kept_waiting: deque[bool] = deque(maxlen=_LOOKS_REMEMBERED)
        self.busiest(0, 0)

    def busiest(self, stepping: int, waited_ns: float) -> GilHolder | None:
        """Since the last call. `waited_ns` is how long the caller has just had to wait for the lock itself."""
        now, before = time.perf_counter_ns(), self._cpu_ns
        elapsed, self._looked_at = now - self._looked_at, now
        threads = threading.enumerate()
        self._cpu_ns = {thread: _cpu_ns(thread) for thread in threads} if len(threads) > 1 else {}
        own, rival, most = 0, None, _BUSY_SHARE * elapsed
        for thread, total in self._cpu_ns.items():
            used = total - before.get(thread, 0 if before else total)
            if thread.ident == stepping:
                own = used
            elif used > most:
                rival, most = thread, used
        if rival is None:
            self._was_kept_waiting.clear()
            return None
        # A thread that works in native code leaves the lock free. One that holds it may still pass it on by luck.
        self._was_kept_waiting.append(waited_ns >= sys.getswitchinterval() * 1e9 / 2)
        # A thread that waits for the lock wakes up again and again. One that waits for something else uses no time.
        is_held_up = own > 0 and any(self._was_kept_waiting)
        return GilHolder(rival, own, int(max(min(elapsed - own, most), 0)) * is_held_up)


def _cpu_ns(thread: threading.Thread) -> int:
    """Linux numbers a thread's clock like this. Asking through its pthread id would crash if it has just ended."""
    try:
        return time.clock_gettime_ns(~kernel_id(thread) << 3 | 6)
    except OSError:
        return 0


_JOIN_SECONDS = 1.0
_due = operator.attrgetter("due")


class Sample(NamedTuple):
    at: int
    """In monotonic nanoseconds."""
    late_ns: int
    """How long the sampler had to wait for the GIL."""
    stack: Stack
    """Empty if the thread has ended."""
    rival: GilHolder | None
    """The other Python thread that has worked most since the sample before."""
    rival_stack: Stack
    loader: Wait | None
    """If the thread waits for a DataLoader's workers."""


class Subscriber(Protocol):
    def when_due(self, reader: "StackReader", late_ns: int) -> int:
        """Take a sample with `reader`, if it is still wanted. Returns when the next one is due."""


class StackReader:
    """For one thread's use."""

    def __init__(self) -> None:
        self._others, self._workers = OtherThreads(), WorkerStacks()
        self._not_autograds: set[int] = set()

    def read(self, thread: int, late_ns: int) -> Sample:
        now = monotonic_ns()
        stack = stack_of_thread(thread)
        rival = self._others.busiest(thread, late_ns)
        loader = awaited_loader(thread, stack)
        stack += self._below_backward(stack)
        rival_stack = stack_of_thread(rival.thread.ident or 0) if rival else []
        return Sample(now, late_ns, stack, rival, rival_stack, loader and self._workers.ask(loader))

    def close(self) -> None:
        self._workers.close()

    def _below_backward(self, stack: Stack) -> Stack:
        """Beside a device, hooks and recomputation run on a thread of autograd, which has no frames at other times."""
        if not stack or stack[-1].function != "_engine_run_backward":
            self._not_autograds = running_threads()
            return []
        started = {one.ident for one in all_threads() if not one.name.startswith("Dummy-")}
        others = running_threads() - self._not_autograds - started
        return stack_of_thread(min(others)) if others else []


@dataclass(eq=False)
class _Subscription:
    subscriber: Subscriber
    due: int
    reader: StackReader = field(default_factory=StackReader)


class _Sampler:
    """Each change of subscribers starts a new thread. A capture with stacks traces the threads that exist before it."""

    def __init__(self) -> None:
        self.subscriptions: list[_Subscription] = []
        self._lock = threading.RLock()
        self._running: tuple[threading.Thread, threading.Lock] | None = None

    def change(self, added: _Subscription | None = None, removed: _Subscription | None = None) -> None:
        with self._lock:
            if running := self._running:
                self._running = None
                running[1].release()
                if running[0] is not threading.current_thread():
                    running[0].join(_JOIN_SECONDS)
            self.subscriptions = [one for one in (*self.subscriptions, added) if one and one is not removed]
            if self.subscriptions:
                # A held lock is much cheaper to wait on than an Event.
                (ending := threading.Lock()).acquire()
                with contextlib.suppress(RuntimeError):  # Python starts no thread while it is exiting.
                    self._running = start_thread("sampler", _run, list(self.subscriptions), ending), ending


def _run(subscriptions: list[_Subscription], ending: threading.Lock) -> None:
    while subscriptions:
        first = min(subscriptions, key=_due)
        if ending.acquire(timeout=max(first.due - monotonic_ns(), 0) / 1e9):
            return
        try:
            first.due = first.subscriber.when_due(first.reader, monotonic_ns() - first.due)
        except Exception:
            log.debug("Sampling stacks failed. It is tried again in a second.", exc_info=True)
            first.due = monotonic_ns() + 1_000_000_000


def sample_stacks(subscriber: Subscriber, first_due: int) -> Undo:
    """Once the result has been called, the subscriber gets no more samples."""
    subscription = _Subscription(subscriber, first_due)
    _sampler.change(added=subscription)

    def undo() -> None:
        if subscription in _sampler.subscriptions:
            _sampler.change(removed=subscription)
            subscription.reader.close()

    return undo


def _forget_in_child() -> None:
    global _sampler
    _sampler = _Sampler()


_sampler = _Sampler()
forget_in_child(_forget_in_child)
