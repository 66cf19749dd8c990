"""Tell what each of the job's threads is doing at a sample: running Python, running operators, or waiting.

The evidence is whether the GIL was taken when the sample was due, each thread's CPU clock, and for a thread that stands
still its frames and /proc. No clock that is read here lets go of the GIL.
"""

import threading
import time
from typing import NamedTuple

from profiler.capture.private.threads import kernel_thread_id, read_holding_gil, stack_of_thread
from profiler.common.stacks import Stack, is_user_code
from profiler.common.waits import (
    MAX_PROC_FILE_BYTES,
    RUNNING_STATES,
    ThreadState,
    WaitKind,
    is_in_blocking_function,
    read_wait,
    wait_in_frames,
    wait_in_kernel,
)

# Linux makes the id of a thread's CPU clock from the thread's id, shifted by this many bits, and these flags. The first
# clock is exact. The other two count the timer's ticks, in user code and in the kernel or in user code alone.
_CLOCK_FLAG_BITS = 3
_EXACT_CLOCK = 6
_ALL_TICKS_CLOCK = 4
_USER_TICKS_CLOCK = 5

# A thread that has stood still for less than this just before a sample was only kept from the GIL by the sampler.
_MAX_PAUSE_OF_RUNNING_THREAD_NS = 300_000
# A thread that may be blocked gets the GIL for this long, to show whether it goes on.
_CHANCE_TO_RUN_SECONDS = 0.0001
# A sample reads the stacks of at most this many threads beside the sampled one.
_MAX_OTHER_THREADS = 16


class ThreadReading(NamedTuple):
    """One thread at a sample."""

    ident: int
    name: str
    stack: Stack
    state: ThreadState
    kernel_share: float
    """The part of its CPU time just before the sample that was in the operating system's kernel."""


class _Clocks(NamedTuple):
    cpu_ns: int
    all_ticks_ns: int
    user_ticks_ns: int


def cpu_ns_of(thread: threading.Thread, clock: int = _EXACT_CLOCK) -> int:
    """Return for how long the thread has run, or 0 if it has ended."""
    try:
        # Asking for the clock through the thread's pthread id would crash if it has just ended.
        return time.clock_gettime_ns((~kernel_thread_id(thread) << _CLOCK_FLAG_BITS) | clock)
    except OSError:
        return 0


class ThreadStates:
    """Reads the states of threads. It remembers things from one sample to the next, so only one thread may use it."""

    def __init__(self, backward_waits_for_peers: bool) -> None:
        """On a CPU, a backward pass only blocks for other ranks. On a GPU it blocks for as long as it runs."""
        self._backward_waits_for_peers = backward_waits_for_peers
        self._prepared_ns = time.perf_counter_ns()
        self._prepared: dict[threading.Thread, _Clocks] = {}
        self._waiting: dict[threading.Thread, tuple[int, ThreadReading]] = {}
        """The threads that waited at the sample before, each with its CPU time then."""

    def prepare(self) -> None:
        """Read the clocks, a few milliseconds before a sample."""
        self._prepared_ns = time.perf_counter_ns()
        self._prepared = {thread: _read_clocks(thread) for thread in threading.enumerate()}

    def read(self, sampled: int, stack: Stack, was_gil_taken: bool) -> list[ThreadReading]:
        """Return the sampled thread, whose stack has just been read, and the others that run or are in the user's code.

        This may let go of the GIL, so call it after all else that belongs to the moment of the sample.
        """
        elapsed_ns = time.perf_counter_ns() - self._prepared_ns
        threads = sorted(threading.enumerate(), key=lambda thread: thread.ident != sampled)
        cpu_ns = {thread: cpu_ns_of(thread) for thread in threads}
        readings = {}
        stacks = {}
        for thread in threads:
            earlier_cpu_ns, earlier = self._waiting.get(thread, (None, None))
            if earlier and earlier_cpu_ns == cpu_ns[thread]:
                readings[thread] = earlier
            elif thread.ident == sampled:
                stacks[thread] = stack
            elif len(stacks) <= _MAX_OTHER_THREADS:
                stacks[thread] = stack_of_thread(thread.ident or 0)

        # No other thread has run, so a GIL that was taken was this one's.
        is_alone = len(stacks) == 1
        running: ThreadState = "python" if was_gil_taken else "operators"
        states: dict[threading.Thread, ThreadState] = {}
        for thread, thread_stack in stacks.items():
            before = self._prepared.get(thread)
            ran_ns = cpu_ns[thread] - before.cpu_ns if before else 0
            if cpu_ns_of(thread) > cpu_ns[thread] and _is_on_a_core(thread):
                states[thread] = "operators"
            elif was_gil_taken and is_alone and elapsed_ns - ran_ns < _MAX_PAUSE_OF_RUNNING_THREAD_NS:
                states[thread] = "python"
            elif kind := _plain_wait(thread, thread_stack):
                states[thread] = kind
            elif elapsed_ns - ran_ns < _MAX_PAUSE_OF_RUNNING_THREAD_NS or (was_gil_taken and is_alone and ran_ns):
                states[thread] = running
        undecided = {thread: stacks[thread] for thread in stacks if thread not in states}
        states |= self._waits_after_chance_to_run(undecided, may_wait_for_gil=was_gil_taken)

        for thread, thread_stack in stacks.items():
            state = states.get(thread, running)
            kernel_share = self._kernel_share(thread) if state in RUNNING_STATES else 0.0
            readings[thread] = ThreadReading(thread.ident or 0, thread.name, thread_stack, state, kernel_share)
        self._waiting = {
            thread: (cpu_ns[thread], reading)
            for thread, reading in readings.items()
            if reading.state not in RUNNING_STATES
        }
        in_order = [readings[thread] for thread in threads if thread in readings]
        return [reading for reading in in_order if reading.ident == sampled or _matters(reading)]

    def _waits_after_chance_to_run(
        self, stacks: dict[threading.Thread, Stack], may_wait_for_gil: bool
    ) -> dict[threading.Thread, ThreadState]:
        """Return what each of these threads waits for, and leave out those that go on once they can have the GIL."""
        if not stacks:
            return {}
        cpu_ns = {thread: cpu_ns_of(thread) for thread in stacks}
        time.sleep(_CHANCE_TO_RUN_SECONDS)
        standing = [thread for thread in stacks if cpu_ns_of(thread) == cpu_ns[thread]]
        waits: dict[threading.Thread, ThreadState] = {}
        for thread in standing:
            kind = read_wait(_task_folder(thread), stacks[thread], self._backward_waits_for_peers)
            is_for_gil = may_wait_for_gil and kind == "lock" and not wait_in_frames(stacks[thread])
            if kind and not is_for_gil:
                waits[thread] = kind
        return waits

    def _kernel_share(self, thread: threading.Thread) -> float:
        before = self._prepared.get(thread)
        if before is None:
            return 0.0
        now = _read_clocks(thread)
        all_ns = now.all_ticks_ns - before.all_ticks_ns
        user_ns = now.user_ticks_ns - before.user_ticks_ns
        return round(min(max(1 - user_ns / all_ns, 0), 1), 2) if all_ns > 0 else 0.0


def _read_clocks(thread: threading.Thread) -> _Clocks:
    return _Clocks(cpu_ns_of(thread), cpu_ns_of(thread, _ALL_TICKS_CLOCK), cpu_ns_of(thread, _USER_TICKS_CLOCK))


def _is_on_a_core(thread: threading.Thread) -> bool:
    """Return whether a thread runs now. While the caller has the GIL, it can only do so in native code."""
    return cpu_ns_of(thread) < cpu_ns_of(thread)


def _plain_wait(thread: threading.Thread, stack: Stack) -> WaitKind | None:
    """Return what a thread waits for, where that cannot be the GIL. The kernel shows the GIL as any other lock."""
    if is_in_blocking_function(stack):
        return wait_in_frames(stack)
    kind = wait_in_kernel(_task_folder(thread), lambda path: read_holding_gil(path, MAX_PROC_FILE_BYTES))
    if kind is None or kind == "lock":
        return None
    return wait_in_frames(stack) or kind


def _task_folder(thread: threading.Thread) -> str:
    return f"/proc/self/task/{kernel_thread_id(thread)}"


def _matters(reading: ThreadReading) -> bool:
    """Return whether a thread works, or waits in the user's code. A library's idle thread does neither."""
    if reading.state in RUNNING_STATES:
        return bool(reading.stack)
    return any(is_user_code(frame.file) for frame in reading.stack)
