"""Keep samples of the stack of the thread that steps, for as long as a window records.

The thread that takes them is in capture/sampler.py. This file decides when each is due, and stores it.
"""

import random
import threading
import time
from collections import deque
from statistics import median_low

import msgspec

from profiler.capture.collectors.base import Collector, EndedWindow
from profiler.capture.private.threads import (
    SwitchInterval,
    current_frame,
    imported_user_files,
    stack_of,
    user_files_with_shared_names,
)
from profiler.capture.probes.loader_workers import WorkerWait
from profiler.capture.sampler import Sample, StackReader, sample_stacks
from profiler.capture.tracked_models import TrackedModels
from profiler.common.units import printable
from profiler.config.schema import StaticParam
from profiler.records.capture_notes import NO_STACK, BusyThread, CaptureNotes, LoaderWait, Samples
from profiler.records.stack_times import StackTree

_INTERVAL_NS = 5_000_000
# Each interval is multiplied by a random factor in this range. Uneven intervals keep the samples from falling into step
# with the job.
_JITTER = (0.5, 1.5)
# After this many samples, and again after each as many more, the interval doubles.
_SAMPLES_AT_ONE_RATE = 2000
# The interval is at least this many times what a sample costs, which grows with the threads and the depth of the stack.
_MIN_INTERVAL_OVER_COST = 60
# The cost is the median of this many samples, since a garbage collection of the job's objects can fall into any one.
_COSTS_REMEMBERED = 5
# A sample that waited longer for the GIL has no cost noted: the wait uses the sampler's time, and none of the job's.
_MAX_GIL_WAIT_NS = 2_000_000
# The interval while the job is short of the GIL. Each sample hands the GIL on, which would relieve such a job.
_INTERVAL_WHILE_HELD_UP_NS = 5 * _INTERVAL_NS
# Python's switch interval is shortened again after more than this many samples without a busy thread.
_QUIET_SAMPLES = 10


class StackSampleCollector(Collector):
    def __init__(self) -> None:
        super().__init__()
        self._sampler: StackSampler | None = None

    def begin_recording(self, options: StaticParam, tracked: TrackedModels) -> None:
        # The sampler's thread starts after torch's recording has, since torch traces all threads that exist by then.
        self._sampler = StackSampler()

    def end_recording(self) -> None:
        if self._sampler:
            self._sampler.end()

    def write_notes(self, notes: CaptureNotes, window: EndedWindow) -> None:
        if self._sampler:
            # Torch's own stacks lack the start of each path, which analysis restores from the files that are listed.
            files = imported_user_files() if window.options.stacks else user_files_with_shared_names()
            notes.samples = msgspec.json.encode(self._sampler.result(files)).decode()

    def release(self) -> None:
        sampler = self._sampler
        self._sampler = None
        if sampler:
            sampler.end()


class StackSampler:
    """Samples the thread that makes it, from then until `end`."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._tree = StackTree()
        self._switch_interval = SwitchInterval()
        self._samples = Samples(began_ns=time.time_ns(), loop_stack=self._tree.add(stack_of(current_frame())))
        self._began_ns = time.monotonic_ns()
        self._covered_until_ns = self._began_ns
        """The samples so far stand for the time up to here."""
        self._random = random.Random(0)  # The job's own generator is left alone.
        self._interval_ns = _INTERVAL_NS
        self._sampler_cpu_ns = 0
        self._costs_ns = deque([0], maxlen=_COSTS_REMEMBERED)
        self._switch_interval.shorten()
        self._unsubscribe = sample_stacks(self, self._began_ns + _INTERVAL_NS)

    def end(self) -> None:
        """Stop sampling. This may be called more than once."""
        self._unsubscribe()
        self._switch_interval.restore()

    def result(self, other_files: list[str]) -> Samples:
        """Return the samples, which list `other_files` beside those that were sampled. Call `end` first."""
        self._samples.stacks = self._tree.stored(other_files)
        return self._samples

    def when_due(self, reader: StackReader, late_ns: int) -> int:
        """Take a sample, on the sampler's thread, and return when the next one is due."""
        sample = reader.read(self._thread, late_ns)
        covered_before_ns = self._covered_until_ns
        # The times that are due never depend on when the GIL was won, or samples would follow native calls. So a late
        # sample stands for all those that it has missed.
        due_ns = sample.at - sample.late_ns
        while due_ns <= sample.at:
            self._covered_until_ns = due_ns
            due_ns += int(self._interval_ns * self._random.uniform(*_JITTER))
        self._keep(sample, weight_ns=max(self._covered_until_ns - covered_before_ns, 0))
        self._note_cost(sample)
        self._interval_ns = self._next_interval_ns(sample)
        return due_ns

    def _note_cost(self, sample: Sample) -> None:
        cpu_before_ns = self._sampler_cpu_ns
        self._sampler_cpu_ns = time.thread_time_ns()
        if sample.late_ns < _MAX_GIL_WAIT_NS and self._sampler_cpu_ns > cpu_before_ns > 0:
            self._costs_ns.append(self._sampler_cpu_ns - cpu_before_ns)

    def _next_interval_ns(self, sample: Sample) -> int:
        doublings = len(self._samples.stack) // _SAMPLES_AT_ONE_RATE
        interval_ns = max(_INTERVAL_NS << doublings, _MIN_INTERVAL_OVER_COST * median_low(self._costs_ns))
        if sample.gil_holder and sample.gil_holder.held_up_ns:
            return max(interval_ns, _INTERVAL_WHILE_HELD_UP_NS)
        return interval_ns

    def _keep(self, sample: Sample, weight_ns: int) -> None:
        samples = self._samples
        index = len(samples.stack)
        samples.after_ns.append(sample.at - self._began_ns)
        samples.weight_ns.append(weight_ns)
        samples.stack.append(self._tree.add(sample.stack))
        if busy := sample.gil_holder:
            stack = self._tree.add(sample.gil_holder_stack)
            name = printable(busy.thread.name)
            samples.busy_threads.append(BusyThread(index, name, stack, busy.stepping_cpu_ns, busy.held_up_ns))
            self._switch_interval.restore()
        elif not samples.busy_threads or index - samples.busy_threads[-1].sample > _QUIET_SAMPLES:
            self._switch_interval.shorten()
        if sample.loader:
            self._keep_loader_wait(index, sample.loader)

    def _keep_loader_wait(self, index: int, wait: WorkerWait) -> None:
        waits = self._samples.loader_waits
        stack = self._tree.add(wait.stack)
        if stack != NO_STACK:
            # A worker inside native code answers when that returns, still on the same line. So its answer also holds
            # for the samples before, at which it gave none.
            for earlier in reversed(waits):
                if earlier.stack != NO_STACK or earlier.batch != wait.batch:
                    break
                earlier.stack = stack
        waits.append(LoaderWait(index, wait.batch, wait.workers, wait.busy_workers, stack))
