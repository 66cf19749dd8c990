"""Keep samples of the job's stacks: for as long as a window records, and for the monitor's lines.

The thread that takes them is in capture/sampler.py. This file decides when each is due, and stores it.
"""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from statistics import median_low

import msgspec

from profiler.capture.collectors.base import Collector, EndedWindow
from profiler.capture.private.threads import (
    current_frame,
    imported_user_files,
    stack_of,
    user_files_with_shared_names,
)
from profiler.capture.probes.loader_workers import WorkerWait
from profiler.capture.sampler import Sample, StackReader, sample_stacks
from profiler.capture.thread_states import ThreadStates
from profiler.capture.tracked_models import TrackedModels
from profiler.common.units import printable
from profiler.common.waits import RUNNING_STATES
from profiler.config.schema import StaticParam
from profiler.records.capture_notes import (
    NO_STACK,
    BusyThread,
    CaptureNotes,
    LoaderWait,
    Samples,
    ThreadSample,
    WaitedFor,
)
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
# Following a wait takes longer, but holds up less, since the thread stands still anyway.
_COST_DIVISOR_IN_A_WAIT = 3
# The interval while the job is short of the GIL. Each sample hands the GIL on, which would relieve such a job.
_INTERVAL_WHILE_HELD_UP_NS = 5 * _INTERVAL_NS
# While another thread is busy, samples are this far apart, so that the sampler sees how long a wait for the GIL takes.
_INTERVAL_BESIDE_BUSY_THREAD_NS = 3 * _INTERVAL_NS

# The monitor's interval is the time so far divided by a number, within limits. `profiler run` has an answer to give
# even for a job of a few seconds, so it takes more samples early on.
_MONITOR_DIVISOR = 50
_MONITOR_MIN_INTERVAL_NS = 40_000_000
_RUN_DIVISOR = 1000
_RUN_MIN_INTERVAL_NS = 10_000_000
_MONITOR_MAX_INTERVAL_NS = 1_000_000_000
# The monitor's samples are handed on in batches that cover about this time.
_BATCH_NS = 1_000_000_000


class StackSampleCollector(Collector):
    def __init__(self) -> None:
        super().__init__()
        self.sampler: StackSampler | None = None

    def begin_recording(self, options: StaticParam, tracked: TrackedModels) -> None:
        # The sampler's thread starts after torch's recording has, since torch traces all threads that exist by then.
        self.sampler = StackSampler()

    def end_recording(self) -> None:
        if self.sampler:
            self.sampler.end()

    def write_notes(self, notes: CaptureNotes, window: EndedWindow) -> None:
        if self.sampler:
            # Torch's own stacks lack the start of each path, which analysis restores from the files that are listed.
            files = imported_user_files() if window.options.stacks else user_files_with_shared_names()
            notes.samples = msgspec.json.encode(self.sampler.result(files)).decode()

    def release(self) -> None:
        sampler = self.sampler
        self.sampler = None
        if sampler:
            sampler.end()


class StackSampler:
    """Samples the thread that makes it, and what the others do meanwhile, from then until `end`."""

    def __init__(self, backward_waits_for_peers: bool = False, thread: int | None = None) -> None:
        """`thread` is Python's id of a thread to sample in place of the caller's."""
        self._thread = thread or threading.get_ident()
        self._thread_states = ThreadStates(backward_waits_for_peers)
        self._begin_batch()
        if thread is None:
            self._samples.loop_stack = self._tree.add(stack_of(current_frame()))
        self._covered_until_ns = self._began_ns
        """The samples so far stand for the time up to here."""
        self._random = random.Random(0)  # The job's own generator is left alone.
        self._interval_ns = self._planned_interval_ns()
        self._costs_ns = deque([0], maxlen=_COSTS_REMEMBERED)
        self._unsubscribe = sample_stacks(self, self._began_ns + self._interval_ns)

    def end(self) -> None:
        """Stop sampling. This may be called more than once."""
        self._unsubscribe()

    def result(self, other_files: list[str]) -> Samples:
        """Return the samples, which list `other_files` beside those that were sampled. Call `end` first."""
        self._samples.stacks = self._tree.stored(other_files)
        return self._samples

    def when_due(self, reader: StackReader, late_ns: int) -> int:
        """Take a sample, on the sampler's thread, and return when the next one is due."""
        cpu_before_ns = time.thread_time_ns()
        thread = self._sampled_thread()
        sample = reader.read(thread, late_ns, self._thread_states)
        covered_before_ns = self._covered_until_ns
        # The times that are due never depend on when the GIL was won, or samples would follow native calls. So a late
        # sample stands for all those that it has missed.
        due_ns = sample.at - sample.late_ns
        while due_ns <= sample.at:
            self._covered_until_ns = due_ns
            due_ns += int(self._interval_ns * self._random.uniform(*_JITTER))
        self._keep(thread, sample, weight_ns=max(self._covered_until_ns - covered_before_ns, 0))
        cost_ns = time.thread_time_ns() - cpu_before_ns
        self._costs_ns.append(cost_ns if sample.state in RUNNING_STATES else cost_ns // _COST_DIVISOR_IN_A_WAIT)
        self._interval_ns = self._next_interval_ns(sample)
        return due_ns

    def _begin_batch(self) -> None:
        self._tree = StackTree()
        self._samples = Samples(began_ns=time.time_ns())
        self._began_ns = time.monotonic_ns()

    def _sampled_thread(self) -> int:
        return self._thread

    def _planned_interval_ns(self) -> int:
        return _INTERVAL_NS << len(self._samples.stack) // _SAMPLES_AT_ONE_RATE

    def _next_interval_ns(self, sample: Sample) -> int:
        interval_ns = max(self._planned_interval_ns(), _MIN_INTERVAL_OVER_COST * median_low(self._costs_ns))
        if sample.gil_holder is None:
            return interval_ns
        if sample.gil_holder.held_up_ns:
            return max(interval_ns, _INTERVAL_WHILE_HELD_UP_NS)
        return max(interval_ns, _INTERVAL_BESIDE_BUSY_THREAD_NS)

    def _keep(self, thread: int, sample: Sample, weight_ns: int) -> None:
        samples = self._samples
        index = len(samples.stack)
        samples.after_ns.append(sample.at - self._began_ns)
        samples.weight_ns.append(weight_ns)
        samples.stack.append(self._tree.add(sample.stack))
        samples.thread.append(thread)
        samples.state.append(sample.state)
        samples.kernel_share.append(sample.kernel_share)
        for other in sample.other_threads:
            stack = self._tree.add(other.stack)
            name = printable(other.name)
            samples.other_threads.append(ThreadSample(index, other.ident, name, stack, other.state, other.kernel_share))
        if busy := sample.gil_holder:
            stack = self._tree.add(sample.gil_holder_stack)
            name = printable(busy.thread.name)
            samples.busy_threads.append(BusyThread(index, name, stack, busy.stepping_cpu_ns, busy.held_up_ns))
        if sample.loader:
            self._keep_loader_wait(index, sample.loader)
        if sample.waited_for:
            name, holder_stack = sample.waited_for
            samples.waited_for.append(WaitedFor(index, printable(name), self._tree.add(holder_stack)))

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


class LineSampler(StackSampler):
    """Samples a whole run for the monitor, less and less often, and hands the samples on in batches.

    Their times do not depend on how the job is doing, unlike those of the samples that find slow steps.
    """

    is_under_run = False
    """`profiler run` sets this."""

    def __init__(
        self,
        stepping_thread: Callable[[], int],
        hand_on: Callable[[int, Samples], None],
        backward_waits_for_peers: bool,
    ) -> None:
        """`hand_on` is given each batch, with the monotonic time at which it began."""
        self._stepping_thread = stepping_thread
        self._hand_on = hand_on
        self._run_began_ns = time.monotonic_ns()
        super().__init__(backward_waits_for_peers)

    def hand_on_batch(self) -> None:
        """Hand on the samples that there are. Only the sampler's thread may call this before `end`."""
        if self._samples.stack:
            self._hand_on(self._began_ns, self.result([]))
            self._begin_batch()

    def when_due(self, reader: StackReader, late_ns: int) -> int:
        due_ns = super().when_due(reader, late_ns)
        if due_ns - self._began_ns >= _BATCH_NS:
            self.hand_on_batch()
        return due_ns

    def _sampled_thread(self) -> int:
        return self._stepping_thread()

    def _planned_interval_ns(self) -> int:
        elapsed_ns = time.monotonic_ns() - self._run_began_ns
        if self.is_under_run:
            interval_ns = max(elapsed_ns // _RUN_DIVISOR, _RUN_MIN_INTERVAL_NS)
        else:
            interval_ns = max(elapsed_ns // _MONITOR_DIVISOR, _MONITOR_MIN_INTERVAL_NS)
        return min(interval_ns, _MONITOR_MAX_INTERVAL_NS)
