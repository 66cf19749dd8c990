"""Captures of stack samples alone, which cover all threads and are tied to none.

A window that goes by time is captured this way, and so is a window of steps that torch's recording thread has left (see
window.py). Each has a thread of ours, which waits for its end and exports it, so the job never stands still for one.
The raw export is an empty trace. The worker fills it with events that it makes of the samples.
"""

import dataclasses
import json
import threading
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import msgspec

from profiler.capture.budget import describe_excess_length, length_budget
from profiler.capture.clock import StepClock
from profiler.capture.collectors.stack_samples import StackSampler
from profiler.capture.ledger import Capture, Ledger
from profiler.capture.output import Output, describe_capture, export_raw
from profiler.capture.private.threads import Deadline, start_thread, user_files_with_shared_names
from profiler.capture.publishing import Publisher
from profiler.common.errors import describe
from profiler.config.schema import ProfilerConfig
from profiler.records.schedule import Window

# Each capture samples for itself, so this bounds what a flood of requests can cost the job.
_MAX_AT_ONCE = 4


class StepTimes:
    """When each step of a window began, whichever thread made it."""

    def __init__(self, end_step: int) -> None:
        self._end_step = end_step
        self._starts: list[tuple[int, int]] = []
        """Each step that was noted, with the Unix time in nanoseconds."""

    @property
    def is_complete(self) -> bool:
        return bool(self._starts) and self._starts[-1][0] >= self._end_step

    def note(self, step: int) -> None:
        """Note that `step` begins now. Threads that step at once can repeat a number, or leave some out."""
        if not self._starts or (step > self._starts[-1][0] and not self.is_complete):
            self._starts.append((step, time.time_ns()))

    def finished(self) -> list[tuple[int, int, int]]:
        """Return each finished step with its start and end. Steps that were left out share their stretch evenly."""
        steps = []
        for (first, start_ns), (following, end_ns) in pairwise(list(self._starts)):
            length_ns = (end_ns - start_ns) // (following - first)
            for step in range(first, min(following, self._end_step)):
                step_start_ns = start_ns + (step - first) * length_ns
                steps.append((step, step_start_ns, step_start_ns + length_ns))
        return steps


@dataclass(eq=False)
class _Sampling:
    """One capture that is under way."""

    window: Window
    capture: Capture
    sampler: StackSampler
    step_times: StepTimes | None
    """None for a window that goes by time."""
    first_step: int
    reason_to_end: str | None = None
    is_over: threading.Event = field(default_factory=threading.Event)
    is_settled: threading.Event = field(default_factory=threading.Event)


@dataclass
class _EmptyTrace:
    """The `RawResult` of a capture in which torch has recorded nothing."""

    base_ns: int
    can_leave_thread: bool = True

    def export(self, path: Path) -> bool:
        path.write_text(json.dumps({"schemaVersion": 1, "baseTimeNanoseconds": self.base_ns, "traceEvents": []}))
        return True

    def free(self) -> None:
        pass


class SampledCaptures:
    """A session's captures of samples. Any thread may call these methods."""

    def __init__(
        self, config: ProfilerConfig, output: Output, ledger: Ledger, publisher: Publisher, clock: StepClock
    ) -> None:
        self._config = config
        self._output = output
        self._ledger = ledger
        self._publisher = publisher
        self._clock = clock
        self._lock = threading.RLock()
        self._running: list[_Sampling] = []
        self._latest_number = 0
        self._is_closed = False

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def counts_steps(self) -> bool:
        """Whether `advance` must be called at each step."""
        return any(sampling.step_times for sampling in self._running)

    def begin(self, window: Window) -> None:
        """Begin to capture a window now."""
        with self._lock:
            if self._is_closed:
                return
            capture = self._ledger.add(Capture([window.start], "recording", seconds=window.seconds), window.plan)
            if len(self._running) >= _MAX_AT_ONCE:
                self._ledger.fail(capture, "skipped", f"{_MAX_AT_ONCE} other captures are under way")
                return
            step_times = None
            if window.seconds:
                # Several ranks always have a plan, and so agree on the number.
                self._latest_number = max(self._latest_number + 1, window.plan or 0)
                window = dataclasses.replace(window, number=self._latest_number)
            else:
                step_times = StepTimes(window.end)
                step_times.note(window.start)
            sampler = StackSampler(thread=threading.main_thread().ident)
            self._start(_Sampling(window, capture, sampler, step_times, self._clock.step))

    def take_over(
        self, window: Window, capture: Capture, sampler: StackSampler, step_times: StepTimes, reason_to_end: str | None
    ) -> None:
        """Go on with a window of steps that began as a recording of torch's, or end it if it is over already."""
        sampling = _Sampling(window, capture, sampler, step_times, window.start, reason_to_end)
        if reason_to_end or step_times.is_complete:
            sampling.is_over.set()
        with self._lock:
            self._start(sampling)

    def advance(self, step: int) -> None:
        """Note that `step` is beginning, and end the windows that it completes."""
        for sampling in self._running:
            if sampling.step_times:
                sampling.step_times.note(step)
                if sampling.step_times.is_complete:
                    sampling.is_over.set()

    def close(self, reason: str) -> None:
        """End all captures, and wait until the publisher has them."""
        with self._lock:
            self._is_closed = True
            running = self._running
        deadline = Deadline(self._config.stop_timeout)
        for sampling in running:
            sampling.reason_to_end = sampling.reason_to_end or reason
            sampling.is_over.set()
        for sampling in running:
            sampling.is_settled.wait(deadline.left)

    def leave_in_child(self) -> None:
        """Forget the captures in the child of a fork, since they are the parent's."""
        self._lock = threading.RLock()
        self._is_closed = True
        for sampling in self._running:
            sampling.sampler.end()
        self._running = []

    def _start(self, sampling: _Sampling) -> None:
        # The list is replaced and never changed, so that it can be read without the lock.
        self._running = [*self._running, sampling]
        try:
            start_thread("samples", self._run, sampling, length_budget(self._config))
        except RuntimeError:  # Python starts no thread while it is exiting.
            self._finish(sampling, sampling.reason_to_end or "the job ended")
        self._ledger.on_change()

    def _run(self, sampling: _Sampling, max_seconds: float) -> None:
        seconds = sampling.window.seconds
        has_room = seconds is not None and seconds <= max_seconds
        if sampling.is_over.wait(seconds if has_room else max_seconds):
            reason = sampling.reason_to_end
        else:
            reason = None if has_room else describe_excess_length(max_seconds)
        self._finish(sampling, reason)

    def _finish(self, sampling: _Sampling, reason: str | None) -> None:
        """Stop sampling, and hand the capture to the publisher. `reason` says why it ends early."""
        try:
            sampling.sampler.end()
            is_complete = sampling.step_times is not None and sampling.step_times.is_complete
            self._export(sampling, None if is_complete else reason)
        except Exception as error:
            self._ledger.fail(sampling.capture, "failed", describe(error))
        finally:
            with self._lock:
                self._running = [other for other in self._running if other is not sampling]
            sampling.is_settled.set()
            self._ledger.on_change()

    def _export(self, sampling: _Sampling, partial: str | None) -> None:
        capture = sampling.capture
        steps_made = self._clock.step - sampling.first_step
        samples = sampling.sampler.result(user_files_with_shared_names())
        thread_steps = sampling.step_times.finished() if sampling.step_times else []
        if sampling.step_times and not thread_steps:
            capture.error = f"{partial} before any of its steps was finished"
            self._ledger.settle(capture, "missed")
            return
        if not (thread_steps or samples.stack):
            capture.error = f"{partial or 'it ended'} before the first stack sample"
            self._ledger.settle(capture, "missed")
            return

        capture.steps = [step for step, _, _ in thread_steps] or capture.steps
        manifest = describe_capture(self._output, sampling.window, capture.steps, self._config.keep_last)
        manifest.partial = partial
        manifest.is_samples_only = True
        manifest.thread_steps = thread_steps
        manifest.steps_made = None if thread_steps else steps_made
        manifest.samples = msgspec.json.encode(samples).decode()
        files = self._output.files(sampling.window)
        export_raw(_EmptyTrace(samples.began_ns), self._output, files, manifest)
        self._publisher.submit(capture, files, manifest)
