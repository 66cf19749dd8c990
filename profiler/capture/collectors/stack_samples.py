"""Keep samples of the stack of the thread that steps, for as long as a window records."""

import random
import threading
import time
from collections import deque
from statistics import median_low

from profiler.capture.private.threads import SwitchInterval, namesakes, own_frame, stack_of
from profiler.capture.probes.loader_workers import Wait
from profiler.capture.sampler import Sample, StackReader, StackTree, sample_stacks
from profiler.common.units import printable
from profiler.records.capture_notes import NO_STACK, BusyThread, LoaderWait, Samples

_INTERVAL_NS = 5_000_000
# The interval is at least this many times what a sample costs, which grows with the threads and the depth of the stack.
_TIMES_ITS_COST = 60
_SHORT_WAIT_NS = 2_000_000
# Each sample hands the GIL on, which would relieve a job that is short of it.
_TIMES_THE_HOLD_UP = 5
# After this many samples, and again after each as many more, the interval doubles.
_SAMPLES_AT_ONE_RATE = 2000


class PythonSamples:
    """Begins when it is made, on the thread that it samples."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._tree, self._switch_interval = StackTree(), SwitchInterval()
        self._samples = Samples(began_ns=time.time_ns(), loop_stack=self._tree.add(stack_of(own_frame())))
        self._began = self._covered = time.monotonic_ns()
        # Uneven intervals keep the samples from falling into step with the job. The job's own generator is left alone.
        self._jitter, self._interval, self._used_ns = random.Random(0), _INTERVAL_NS, 0
        # Their median counts, since a garbage collection of the job's objects can fall into any one sample.
        self._costs = deque([0], maxlen=5)
        self._switch_interval.shorten()
        self._unsubscribe = sample_stacks(self, self._began + _INTERVAL_NS)

    def end(self) -> None:
        self._unsubscribe()
        self._switch_interval.restore()

    def result(self) -> Samples:
        self._samples.stacks = self._tree.stored(namesakes())
        return self._samples

    def when_due(self, reader: StackReader, late_ns: int) -> int:
        sample = reader.read(self._thread, late_ns)
        # The times that are due never depend on when the GIL was won, or samples would follow native calls.
        before, due = self._covered, sample.at - sample.late_ns
        while due <= sample.at:
            self._covered, due = due, due + int(self._interval * self._jitter.uniform(0.5, 1.5))
        self._keep(sample, max(self._covered - before, 0))
        used_before, self._used_ns = self._used_ns, time.thread_time_ns()
        # A long wait for the GIL uses this thread's time, and none of the job's.
        if sample.late_ns < _SHORT_WAIT_NS and self._used_ns > used_before > 0:
            self._costs.append(self._used_ns - used_before)
        usual = _INTERVAL_NS << len(self._samples.stack) // _SAMPLES_AT_ONE_RATE
        is_held_up = bool(sample.rival and sample.rival.held_up_ns)
        affordable = _TIMES_ITS_COST * median_low(self._costs)
        self._interval = max(usual, affordable, _TIMES_THE_HOLD_UP * _INTERVAL_NS * is_held_up)
        return due

    def _keep(self, sample: Sample, weight_ns: int) -> None:
        samples, number = self._samples, len(self._samples.stack)
        samples.after_ns.append(sample.at - self._began)
        samples.weight_ns.append(weight_ns)
        samples.stack.append(self._tree.add(sample.stack))
        if rival := sample.rival:
            stack = self._tree.add(sample.rival_stack)
            samples.busy_threads.append(BusyThread(number, printable(rival.thread.name), stack, *rival[1:]))
            self._switch_interval.restore()
        elif not samples.busy_threads or number - samples.busy_threads[-1].sample > 10:
            self._switch_interval.shorten()
        if sample.loader:
            self._keep_wait(number, sample.loader)

    def _keep_wait(self, number: int, wait: Wait) -> None:
        waits, stack = self._samples.loader_waits, self._tree.add(wait.stack)
        # A worker inside native code answers when that returns, still on the same line.
        for earlier in reversed(waits if stack != NO_STACK else ()):
            if earlier.stack != NO_STACK or earlier.batch != wait.batch:
                break
            earlier.stack = stack
        waits.append(LoaderWait(number, wait.batch, wait.workers, wait.busy_workers, stack))
