"""Samples the Python stack of the thread that steps.

One thread samples for all subscribers, each at the times that it asks for (`sample_stacks`). A `Sample` also says what
may be holding that thread up: a DataLoader's workers, or another Python thread that keeps the GIL from it.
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
from profiler.capture.private.exit_and_fork import reset_in_forked_child
from profiler.capture.private.threads import (
    all_threads,
    kernel_thread_id,
    running_threads,
    stack_of_thread,
    start_thread,
)
from profiler.capture.probes.loader_workers import WorkerStacks, WorkerWait, awaited_loader
from profiler.common.logs import log
from profiler.common.stacks import Stack

# Another thread counts as busy if it has run for more than this share of the time since the sample before.
_MIN_BUSY_SHARE = 0.2
# The GIL counts as taken if the sampler has waited for it for this part of Python's switch interval.
_MIN_WAIT_SHARE_OF_SWITCH_INTERVAL = 0.5
# A thread that holds the GIL may still pass it on by luck, so this many of the sampler's waits are considered.
_GIL_WAITS_REMEMBERED = 4

# Linux makes the id of a thread's CPU clock from the thread's id, shifted by this many bits, and these flags.
_CLOCK_FLAG_BITS = 3
_THREAD_CPU_CLOCK_FLAGS = 6

# How long a change of subscribers waits for the sampler's old thread to end.
_JOIN_SECONDS = 1.0
# A subscriber that has raised an error is called again after this time.
_RETRY_NS = 1_000_000_000

_due_ns_of = operator.attrgetter("due_ns")


class GilHolder(NamedTuple):
    """The other Python thread that has worked most since the sample before, and what that cost the stepping thread."""

    thread: threading.Thread
    stepping_cpu_ns: int
    """For how long the stepping thread has run in that time."""
    held_up_ns: int
    """For how long the stepping thread was kept from the GIL. It is 0 if the other thread leaves the GIL free."""


class Sample(NamedTuple):
    """What one thread was doing at one moment."""

    at: int
    """When it was taken, in monotonic nanoseconds."""
    late_ns: int
    """How long the sampler had to wait for the GIL."""
    stack: Stack
    """It is empty if the thread has ended."""
    gil_holder: GilHolder | None
    """None unless another Python thread is busy."""
    gil_holder_stack: Stack
    """The stack of that busy thread, or an empty one."""
    loader: WorkerWait | None
    """None unless the thread is waiting for a DataLoader's workers."""


class Subscriber(Protocol):
    def when_due(self, reader: "StackReader", late_ns: int) -> int:
        """Take a sample with `reader`, if it is still wanted. Return when the next is due, in monotonic nanoseconds.

        This is called on the sampler's thread, `late_ns` after it was due.
        """


def sample_stacks(subscriber: Subscriber, first_due_ns: int) -> Undo:
    """Subscribe to the sampler. Return a function, after whose call the subscriber gets no more samples."""
    subscription = _Subscription(subscriber, first_due_ns)
    _sampler.change(added=subscription)

    def unsubscribe() -> None:
        if subscription in _sampler.subscriptions:
            _sampler.change(removed=subscription)
            subscription.reader.close()

    return unsubscribe


class StackReader:
    """Takes samples. It remembers things from one sample to the next, so only one thread may use it."""

    def __init__(self) -> None:
        self._gil_watch = _GilWatch()
        self._worker_stacks = WorkerStacks()
        self._threads_outside_backward: set[int] = set()
        """The threads that had frames at the latest sample outside a backward pass. None of them is autograd's."""

    def read(self, thread: int, late_ns: int) -> Sample:
        """Take a sample of the thread with this Python id. `late_ns` is how long the caller has waited for the GIL."""
        now_ns = monotonic_ns()
        stack = stack_of_thread(thread)
        gil_holder = self._gil_watch.busiest_other_thread(thread, late_ns)
        loader = awaited_loader(thread, stack)
        stack += self._frames_below_backward(stack)
        holder_stack = stack_of_thread(gil_holder.thread.ident or 0) if gil_holder else []
        loader_wait = self._worker_stacks.ask(loader) if loader else None
        return Sample(now_ns, late_ns, stack, gil_holder, holder_stack, loader_wait)

    def close(self) -> None:
        self._worker_stacks.close()

    def _frames_below_backward(self, stack: Stack) -> Stack:
        """Return the frames that autograd's thread is running, if `stack` is waiting for a backward pass.

        On a GPU, hooks and recomputation run on a thread of autograd, which has no frames at other times.
        """
        if not stack or stack[-1].function != "_engine_run_backward":
            self._threads_outside_backward = running_threads()
            return []
        # Python makes up a "Dummy" thread object for a native thread that asks for its own.
        started_by_python = {thread.ident for thread in all_threads() if not thread.name.startswith("Dummy-")}
        autograd_threads = running_threads() - self._threads_outside_backward - started_by_python
        return stack_of_thread(min(autograd_threads)) if autograd_threads else []


class _GilWatch:
    """Finds which other Python thread is busy, and whether it keeps the GIL from the thread that steps."""

    def __init__(self) -> None:
        self._cpu_ns: dict[threading.Thread, int] = {}
        self._previous_call_ns = time.perf_counter_ns()
        self._gil_was_taken: deque[bool] = deque(maxlen=_GIL_WAITS_REMEMBERED)
        self.busiest_other_thread(stepping_thread=0, waited_ns=0)  # This takes the first reading of the clocks.

    def busiest_other_thread(self, stepping_thread: int, waited_ns: float) -> GilHolder | None:
        """Return the other thread that has run most since the last call, or None if none was busy.

        `waited_ns` is how long the caller has just had to wait for the GIL itself.
        """
        now_ns = time.perf_counter_ns()
        elapsed_ns = now_ns - self._previous_call_ns
        self._previous_call_ns = now_ns

        stepping_ns = 0
        busiest_thread = None
        busiest_ns = _MIN_BUSY_SHARE * elapsed_ns
        for thread, used_ns in self._cpu_ns_since_last_call().items():
            if thread.ident == stepping_thread:
                stepping_ns = used_ns
            elif used_ns > busiest_ns:
                busiest_thread = thread
                busiest_ns = used_ns
        if busiest_thread is None:
            self._gil_was_taken.clear()
            return None

        # A thread that works in native code leaves the GIL free, and then the sampler does not wait for it either.
        switch_interval_ns = sys.getswitchinterval() * 1e9
        self._gil_was_taken.append(waited_ns >= switch_interval_ns * _MIN_WAIT_SHARE_OF_SWITCH_INTERVAL)
        # A thread that waits for the GIL wakes up again and again. One that waits for something else uses no time.
        held_up_ns = 0
        if stepping_ns > 0 and any(self._gil_was_taken):
            not_running_ns = elapsed_ns - stepping_ns
            held_up_ns = int(max(min(not_running_ns, busiest_ns), 0))
        return GilHolder(busiest_thread, stepping_ns, held_up_ns)

    def _cpu_ns_since_last_call(self) -> dict[threading.Thread, int]:
        """Return for how long each Python thread has run. No clock is read while there is only one thread."""
        previous = self._cpu_ns
        threads = threading.enumerate()
        self._cpu_ns = {thread: _total_cpu_ns(thread) for thread in threads} if len(threads) > 1 else {}
        if not previous:
            return dict.fromkeys(self._cpu_ns, 0)
        # A thread that is missing from the previous reading has started since.
        return {thread: total_ns - previous.get(thread, 0) for thread, total_ns in self._cpu_ns.items()}


def _total_cpu_ns(thread: threading.Thread) -> int:
    """Return for how long the thread has run, or 0 if it has ended."""
    try:
        # Asking for the clock through the thread's pthread id would crash if it has just ended.
        clock_id = (~kernel_thread_id(thread) << _CLOCK_FLAG_BITS) | _THREAD_CPU_CLOCK_FLAGS
        return time.clock_gettime_ns(clock_id)
    except OSError:
        return 0


@dataclass(eq=False)
class _Subscription:
    subscriber: Subscriber
    due_ns: int
    reader: StackReader = field(default_factory=StackReader)


class _Sampler:
    """The process's subscriptions, and the thread that serves them.

    Each change of subscribers starts a new thread, since a capture with stacks traces the threads that exist before it.
    """

    def __init__(self) -> None:
        self.subscriptions: list[_Subscription] = []
        self._lock = threading.RLock()
        self._running: tuple[threading.Thread, threading.Lock] | None = None
        """The thread, and a held lock whose release stops it. That is much cheaper to wait on than an Event."""

    def change(self, added: _Subscription | None = None, removed: _Subscription | None = None) -> None:
        """Add or remove a subscription, and replace the thread."""
        with self._lock:
            self._stop_thread()
            subscriptions = [subscription for subscription in self.subscriptions if subscription is not removed]
            if added:
                subscriptions.append(added)
            self.subscriptions = subscriptions
            if subscriptions:
                self._start_thread()

    def _start_thread(self) -> None:
        stop_lock = threading.Lock()
        stop_lock.acquire()
        with contextlib.suppress(RuntimeError):  # Python starts no thread while it is exiting.
            thread = start_thread("sampler", _serve, list(self.subscriptions), stop_lock)
            self._running = (thread, stop_lock)

    def _stop_thread(self) -> None:
        running = self._running
        if running is None:
            return
        self._running = None
        thread, stop_lock = running
        stop_lock.release()
        if thread is not threading.current_thread():
            thread.join(_JOIN_SECONDS)


def _serve(subscriptions: list[_Subscription], stop_lock: threading.Lock) -> None:
    """Call each subscriber when it is due, until the lock is released. This is the sampler's thread."""
    while subscriptions:
        subscription = min(subscriptions, key=_due_ns_of)
        wait_seconds = max(subscription.due_ns - monotonic_ns(), 0) / 1e9
        if stop_lock.acquire(timeout=wait_seconds):
            return
        try:
            late_ns = monotonic_ns() - subscription.due_ns
            subscription.due_ns = subscription.subscriber.when_due(subscription.reader, late_ns)
        except Exception:
            log.debug("Sampling stacks failed. It is tried again in a second.", exc_info=True)
            subscription.due_ns = monotonic_ns() + _RETRY_NS


def _forget_in_child() -> None:
    """Give the child of a fork a sampler of its own, since it has neither the parent's thread nor its subscribers."""
    global _sampler
    _sampler = _Sampler()


_sampler = _Sampler()
reset_in_forked_child(_forget_in_child)
