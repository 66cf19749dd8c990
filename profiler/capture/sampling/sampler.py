"""One thread samples stacks for all subscribers, each at the times that it asks for."""

import contextlib
import operator
import threading
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import NamedTuple, Protocol

from profiler.capture.probes.loader_workers import Wait, WorkerStacks, awaited_loader
from profiler.capture.process.exit_and_fork import forget_in_child
from profiler.capture.process.frames import running_threads, stack_of_thread
from profiler.capture.process.patch import Undo
from profiler.capture.process.threads import all_threads, start_thread
from profiler.capture.sampling.other_threads import OtherThreads, Rival
from profiler.logs import log
from profiler.user_code import Stack

_JOIN_SECONDS = 1.0
_due = operator.attrgetter("due")


class Sample(NamedTuple):
    at: int
    """In monotonic nanoseconds."""
    late_ns: int
    """How long the sampler had to wait for the GIL."""
    stack: Stack
    """Empty if the thread has ended."""
    rival: Rival | None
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
