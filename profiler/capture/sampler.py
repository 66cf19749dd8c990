"""Samples the Python stack of the thread that steps.

One thread samples for all subscribers, each at the times that it asks for (`sample_stacks`). A `Sample` also says what
may be holding that thread up: a DataLoader's workers, or another Python thread that keeps the GIL from it.

A thread that wakes up gets the GIL when the job next lets go of it, which is mostly in an operator. Samples would then
miss the Python between operators. So the sampler wakes a little early, and shortens Python's switch interval until the
sample is due.
"""

import contextlib
import operator
import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import NamedTuple, Protocol, cast

from profiler.capture.guard import Undo
from profiler.capture.private.exit_and_fork import reset_in_forked_child
from profiler.capture.private.threads import (
    SwitchInterval,
    all_threads,
    running_threads,
    stack_of_thread,
    start_thread,
    wake_this_thread_punctually,
)
from profiler.capture.probes.loader_workers import WorkerStacks, WorkerWait, awaited_loader
from profiler.capture.probes.waited_for import WaitFollower
from profiler.capture.thread_states import ThreadReading, ThreadStates, cpu_ns_of
from profiler.common.logs import log
from profiler.common.stacks import Stack
from profiler.common.waits import RUNNING_STATES, ThreadState, WaitKind

# Another thread counts as busy if it has run for more than this share of the time since the sample before.
_MIN_BUSY_SHARE = 0.2
# The GIL counts as taken if the sampler has waited for it for this part of Python's switch interval.
_MIN_WAIT_SHARE_OF_SWITCH_INTERVAL = 0.5
# A thread that holds the GIL may still pass it on by luck, so this many of the sampler's waits are considered.
_GIL_WAITS_REMEMBERED = 4

# The switch interval is shortened in two stages, since the shortest makes the job's own threads take turns far more
# often. Each stage begins early enough for the sampler to get the GIL under the interval before, and this much more.
_STAGE_MARGIN_NS = 250_000
_FIRST_STAGE_SECONDS = 0.000503
_SECOND_STAGE_SECONDS = 0.000013
# Where the interval is over before a thread can fall asleep, the sampler spins, and may keep the job from its core. A
# wait that uses this much CPU time shows that, and the second stage's interval is then doubled.
_SPINNING_NS = 500_000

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
    state: ThreadState = "python"
    """This and the rest are only read for a subscriber that asks for states."""
    kernel_share: float = 0.0
    other_threads: Sequence[ThreadReading] = ()
    waited_for: tuple[str, Stack] | None = None
    """The name and the stack of the thread or the process that the sampled thread waits for."""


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
        self.next_call_samples = True
        """A subscriber clears this if its next call is unlikely to take a sample, and so need not be on time."""
        self.is_gil_contended = False
        """At the latest sample, another thread kept the GIL from the sampled one."""
        self.was_gil_taken = False
        """Whether one of the job's threads held the GIL when the current call was due."""
        self.usual_gil_wait_ns = 0
        """How long the sampler has just waited for the GIL, before it shortened the switch interval."""
        self.thread_states: ThreadStates | None = None
        """Once the subscriber has asked for states, this is prepared before each sample."""
        self._gil_watch = _GilWatch()
        self._worker_stacks = WorkerStacks()
        self._wait_follower = WaitFollower()
        self._threads_outside_backward: set[int] = set()
        """The threads that had frames at the latest sample outside a backward pass. None of them is autograd's."""

    def read(self, thread: int, late_ns: int, thread_states: ThreadStates | None = None) -> Sample:
        """Take a sample of the thread with this Python id. `late_ns` is how long the caller has waited for the GIL."""
        now_ns = monotonic_ns()
        stack = stack_of_thread(thread)
        gil_holder = self._gil_watch.busiest_other_thread(thread, max(late_ns, self.usual_gil_wait_ns))
        self.is_gil_contended = bool(gil_holder and gil_holder.held_up_ns)
        loader = awaited_loader(thread, stack)
        stack += self._frames_below_backward(stack)
        holder_stack = stack_of_thread(gil_holder.thread.ident or 0) if gil_holder else []
        # What follows may let go of the GIL, and so the job go on.
        self.thread_states = thread_states
        readings = thread_states.read(thread, stack, self.was_gil_taken) if thread_states else []
        loader_wait = self._worker_stacks.ask(loader) if loader else None
        sample = Sample(now_ns, late_ns, stack, gil_holder, holder_stack, loader_wait)
        if readings and readings[0].ident == thread:
            sampled = readings.pop(0)
            sample = sample._replace(state=sampled.state, kernel_share=sampled.kernel_share)
            # A thread that mostly waits for a pool runs a little between two requests, and competes with none.
            self.is_gil_contended &= sampled.state in RUNNING_STATES
            if sampled.state not in RUNNING_STATES and not loader:
                kind = cast(WaitKind, sampled.state)
                sample = sample._replace(waited_for=self._wait_follower.follow(thread, stack, kind))
        return sample._replace(other_threads=readings)

    def close(self) -> None:
        self._worker_stacks.close()
        self._wait_follower.close()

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
        self._cpu_ns = {thread: cpu_ns_of(thread) for thread in threads} if len(threads) > 1 else {}
        if not previous:
            return dict.fromkeys(self._cpu_ns, 0)
        # A thread that is missing from the previous reading has started since.
        return {thread: total_ns - previous.get(thread, 0) for thread, total_ns in self._cpu_ns.items()}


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
    timer = _SampleTimer(stop_lock)
    while subscriptions:
        subscription = min(subscriptions, key=_due_ns_of)
        if not timer.wait_until_due(subscription):
            return
        try:
            late_ns = monotonic_ns() - subscription.due_ns
            subscription.due_ns = subscription.subscriber.when_due(subscription.reader, late_ns)
        except Exception:
            log.debug("Sampling stacks failed. It is tried again in a second.", exc_info=True)
            subscription.due_ns = monotonic_ns() + _RETRY_NS


class _SampleTimer:
    """Gets the GIL for the thread that makes it, as near as it can to the time at which a sample is due."""

    def __init__(self, stop_lock: threading.Lock) -> None:
        self._stop_lock = stop_lock
        self._second_stage_seconds = _SECOND_STAGE_SECONDS
        self._has_waited_for_gil = False
        wake_this_thread_punctually()

    def wait_until_due(self, subscription: _Subscription) -> bool:
        """Return True once the subscription is due, or False once the lock that stops the sampler is released."""
        reader = subscription.reader
        reader.usual_gil_wait_ns = 0
        try:
            if reader.next_call_samples and not self._approach(reader, subscription.due_ns):
                return False
            return self._sleep_until(subscription.due_ns)
        finally:
            _switch_interval.restore()
            reader.was_gil_taken = self._has_waited_for_gil

    def _approach(self, reader: StackReader, due_ns: int) -> bool:
        first_stage_ns = due_ns - int(_switch_interval.usual_seconds * 1e9) - _STAGE_MARGIN_NS
        asked_ns = max(first_stage_ns, monotonic_ns())
        if not self._sleep_until(first_stage_ns):
            return False
        reader.usual_gil_wait_ns = monotonic_ns() - asked_ns
        if reader.thread_states:
            reader.thread_states.prepare()
        # Where the job's threads compete for the GIL, the interval decides how fast each runs, so it is left alone.
        if reader.is_gil_contended:
            return True

        _switch_interval.shorten(_FIRST_STAGE_SECONDS)
        if not self._sleep_until(due_ns - int(_FIRST_STAGE_SECONDS * 1e9) - _STAGE_MARGIN_NS):
            return False
        _switch_interval.shorten(self._second_stage_seconds)
        cpu_before_ns = time.thread_time_ns()
        goes_on = self._sleep_until(due_ns)
        if time.thread_time_ns() - cpu_before_ns > _SPINNING_NS:
            self._second_stage_seconds = min(2 * self._second_stage_seconds, _FIRST_STAGE_SECONDS)
        return goes_on

    def _sleep_until(self, time_ns: int) -> bool:
        """Return True at that time, or False once the lock is released. If the time has passed, the GIL is kept."""
        seconds = (time_ns - monotonic_ns()) / 1e9
        if seconds <= 0:
            return not self._stop_lock.acquire(blocking=False)
        # The thread goes to sleep once until that time, and once more if it must then wait for the GIL.
        sleeps_before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        is_stopped = self._stop_lock.acquire(timeout=seconds)
        self._has_waited_for_gil = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > sleeps_before + 1
        return not is_stopped


def _forget_in_child() -> None:
    """Give the child of a fork a sampler of its own, since it has neither the parent's thread nor its subscribers."""
    global _sampler
    _sampler = _Sampler()
    _switch_interval.restore()


_switch_interval = SwitchInterval()
_sampler = _Sampler()
reset_in_forked_child(_forget_in_child)
