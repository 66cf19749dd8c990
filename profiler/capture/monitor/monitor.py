"""The monitor's thread. The training thread only appends to two queues; all the rest happens here."""

import contextlib
import itertools
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import msgspec
import numpy as np
import psutil
from numpy.typing import NDArray

from profiler.capture import devices
from profiler.capture.clock import StepClock
from profiler.capture.monitor.ignored_steps import IgnoredSteps
from profiler.capture.monitor.sampler import NOT_SAMPLED, Sampler, all_stacks, place_of
from profiler.capture.monitor.slow_steps import SlowStepDetector
from profiler.capture.monitor.tally import Tally
from profiler.capture.process.gc_timer import CollectionTimer
from profiler.capture.process.threads import Deadline
from profiler.capture.publishing.ledger import Ledger
from profiler.capture.publishing.output import Output
from profiler.capture.publishing.publisher import Publisher
from profiler.capture.schedule import Window
from profiler.config.schema import ProfilerConfig
from profiler.logs import log
from profiler.store.files import make_shared_folder, write_atomic
from profiler.store.layout import MONITOR_FOLDER, MONITOR_SUFFIX, monitor_folder
from profiler.store.monitor_record import Hang, MonitorRecord, SlowStep
from profiler.store.staging import note_destination

MS = 1_000_000
_QUEUE_LENGTH = 1 << 17
# How soon finished steps are counted: after an overdue one, and otherwise.
_DRAIN_NS, _CALM_DRAIN_NS = 500 * MS, 2000 * MS
# Each sample of the stack takes the interpreter from the job for a moment, so they are rare until a step is overdue.
_SAMPLE_NS = 50 * MS
_OVERDUE_SAMPLE_NS = 5 * MS
_UPLOAD_NS = 300_000 * MS
_FLUSHES_PER_SECOND = 32
_MAX_KEPT = 100


class Monitor:
    def __init__(
        self,
        config: ProfilerConfig,
        output: Output,
        clock: StepClock,
        ledger: Ledger,
        publisher: Publisher,
        ask: Callable[[str], None],
    ) -> None:
        # Imported here, so that jobs without the monitor do not load TensorBoard.
        from profiler.capture.monitor.scalars import ScalarFile

        options = self._options = config.monitor
        self._clock, self._ledger, self._publisher, self._ask = clock, ledger, publisher, ask
        self._rank = output.position.rank
        self._folder = monitor_folder(output.root, output.run, self._rank)
        make_shared_folder(output.root / MONITOR_FOLDER)
        if destination := output.destination(self._folder):
            note_destination(self._folder, destination)
        self._scalars = ScalarFile(self._folder)
        self._flush_ns = max(options.flush_seconds, output.position.world_size / _FLUSHES_PER_SECOND) * 1e9
        self._ignored = IgnoredSteps(
            clock.step + options.ignore_steps, config.static_param if config.profile_type == "static" else None
        )
        self._detector, self._sampler = SlowStepDetector(options), Sampler()
        self._tally = Tally(
            MonitorRecord(
                run=output.run, rank=self._rank, host=socket.gethostname(), samples_per_step=options.samples_per_step
            )
        )
        self._process, self._device = psutil.Process(), devices.accelerator()
        self._memory: dict[str, int | None] = {}
        self._unfinished: defaultdict[str, defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))
        self._places_logged: set[str] = set()
        self._hung_step = self._ignored_step = -1
        now = self._sampled_at = self._drain_at = self._flushed_at = self._uploaded_at = perf_counter_ns()
        self._last_mark, self._delay = (clock.step, now), float(_OVERDUE_SAMPLE_NS)
        self._marks = clock.marks = deque(maxlen=_QUEUE_LENGTH)
        self._timings = clock.timings = deque(maxlen=_QUEUE_LENGTH)
        clock.thread = threading.get_ident()
        self._gc_timer = CollectionTimer(
            lambda start, end, _: self._timings.append((clock.step, "gc", max(end - start, 0)))
        )
        self._gc_timer.start()
        # A held lock is much cheaper to wait on than an Event.
        self._closing = threading.Lock()
        self._closing.acquire()
        self._thread = threading.Thread(target=self._run, name="profiler-monitor", daemon=True)
        self._thread.start()

    @property
    def is_hanging(self) -> bool:
        return self._hung_step == self._clock.step

    def ignore_window(self, window: Window) -> None:
        self._ignored.add_window(window)
        self._mark_capture(window)

    def ignore_step(self) -> None:
        """The current step holds work such as validation: it is neither slow nor a hang."""
        self._ignored_step = self._clock.step
        self._ignored.add_step(self._clock.step)

    def close(self, deadline: Deadline) -> None:
        self._clock.marks = self._clock.timings = None
        self._gc_timer.stop()
        with contextlib.suppress(RuntimeError):
            self._closing.release()
        self._thread.join(min(max(deadline.left, 0.5), 10))
        if self._thread.is_alive():
            self._ledger.warn(f"The monitor's last figures are not written: {self._folder} does not answer.")

    def _run(self) -> None:
        while not self._closing.acquire(timeout=self._delay / 1e9):
            try:
                self._delay = self._tick(perf_counter_ns())
            except Exception as error:
                self._delay = _DRAIN_NS
                self._ledger.fault(
                    f"The monitor failed: {type(error).__name__}: {error}. The job goes on.", f"monitor {type(error)}"
                )
        self._sampler.close()
        with self._ledger.absorbing("Writing the monitor's figures"):
            self._drain()
            self._flush()
            self._publisher.copy_out(self._folder)

    def _tick(self, now: int) -> float:
        """Returns the nanoseconds until there is something to do again."""
        step, began = self._marks[-1] if self._marks else self._last_mark
        delay = self._watch(step, now - began, now)
        is_filling = len(self._marks) + len(self._timings) > _QUEUE_LENGTH // 16
        is_flushing = now - self._flushed_at >= self._flush_ns
        if now >= self._drain_at or is_filling or is_flushing or (self._detector.threshold is None and self._marks):
            self._drain_at = now + _CALM_DRAIN_NS
            self._drain()
        if is_flushing:
            self._flushed_at = now
            self._flush()
        if now - self._uploaded_at >= _UPLOAD_NS:
            self._uploaded_at = now
            self._publisher.copy_out(self._folder)
        return min(delay, _DRAIN_NS)

    def _watch(self, step: int, elapsed: int, now: int) -> float:
        since_sample, self._sampled_at = now - self._sampled_at, now
        normal, threshold = self._detector.normal, self._detector.threshold
        if elapsed > max(self._options.hang_seconds * 1e9, threshold or 0) and step not in (
            self._hung_step,
            self._ignored_step,
        ):
            self._report_hang(step, elapsed)
        if normal is None or threshold is None:
            return _SAMPLE_NS / 2
        # Every step is sampled, since what made one slow may be over by the time that it is overdue.
        self._sampler.sample(self._clock.thread, step, min(since_sample, elapsed), since_sample - self._delay)
        is_overdue = elapsed > max(0.5 * threshold, 1.25 * normal)
        if is_overdue:
            self._drain_at = min(self._drain_at, now + _DRAIN_NS)
        return max(_OVERDUE_SAMPLE_NS if is_overdue else _SAMPLE_NS, normal / 10, elapsed / 50)

    def _drain(self) -> None:
        marks = [self._last_mark, *_take(self._marks)]
        for step, timer, nanoseconds in _take(self._timings):
            self._unfinished[timer][step] += nanoseconds
        if len(marks) == 1:
            return
        self._last_mark = marks[-1]
        table = np.fromiter(itertools.chain.from_iterable(marks), np.int64, 2 * len(marks)).reshape(-1, 2)
        # A full queue drops marks, and racing threads can swap them. Only two marks in order make a step.
        is_step = (np.diff(table[:, 0]) == 1) & (np.diff(table[:, 1]) >= 0)
        steps, durations = table[:-1, 0][is_step], np.diff(table[:, 1])[is_step]
        if len(steps):
            self._account(steps, durations)
        self._sampler.learn_from_steps_before(self._last_mark[0])

    def _account(self, steps: NDArray[np.int64], durations: NDArray[np.int64]) -> None:
        counted = self._ignored.counts(steps)
        self._memory = {"host": self._process.memory_info().rss, "device": devices.allocated_bytes(self._device)}
        self._tally.add_to_chart(steps, durations / 1e3, self._memory["host"] or 0, self._memory["device"])
        for window in self._ignored.scheduled_between(int(steps[0]), int(steps[-1])):
            self._mark_capture(window)
        steps, durations = steps[counted], durations[counted]
        self._tally.add_durations("step", durations / 1e3)
        self._find_slow_steps(steps, durations)
        running = self._last_mark[0]
        for timer, by_step in list(self._unfinished.items()):
            numbers = np.fromiter(by_step, np.int64, len(by_step))
            totals = np.fromiter(by_step.values(), np.int64, len(by_step))
            if len(steps):
                is_counted = steps[np.minimum(np.searchsorted(steps, numbers), len(steps) - 1)] == numbers
                self._tally.add_durations(timer, totals[is_counted] / 1e3)
            del self._unfinished[timer]
            for step in numbers[numbers >= running].tolist():
                self._unfinished[timer][step] = by_step[step]

    def _find_slow_steps(self, steps: NDArray[np.int64], durations: NDArray[np.int64]) -> None:
        normal, threshold = self._detector.normal, self._detector.threshold
        if normal is not None and threshold is not None:
            for index in np.flatnonzero(durations > threshold).tolist():
                self._report_slow_step(int(steps[index]), int(durations[index]), normal)
        # The worker competes for the processor. A slowdown that it causes must not ask for more captures.
        if self._publisher.is_busy and normal is not None:
            return
        if slowdown := self._detector.observe(durations):
            log.warning(
                "Rank %d: steps have slowed from %.1f ms to %.1f ms, as of step %d.",
                self._rank,
                slowdown[0] / MS,
                slowdown[1] / MS,
                steps[-1],
            )
            self._ask("monitor")

    def _report_slow_step(self, step: int, duration: int, normal: float) -> None:
        where, stack = self._sampler.blame(step)
        collecting = self._unfinished.get("gc", {step: 0}).get(step, 0)
        if collecting > (duration - normal) / 2:
            where = "garbage collection" if where == NOT_SAMPLED else f"garbage collection, at {where}"
        self._tally.add_slow_step(
            SlowStep(self._rank, step, duration / 1e3, where, normal / 1e3, collecting / 1e3, stack)
        )
        if where not in self._places_logged and len(self._places_logged) < _MAX_KEPT:
            self._places_logged.add(where)
            log.warning(
                "Rank %d: step %d took %.0f ms, where %.1f ms is normal: %s",
                self._rank,
                step,
                duration / MS,
                normal / MS,
                where,
            )

    def _report_hang(self, step: int, elapsed: int) -> None:
        self._hung_step = step
        hangs = self._tally.record.hangs
        if len(hangs) < _MAX_KEPT:
            path = self._folder / f"hang-step{step}.txt"
            where = place_of(self._clock.thread) or "a thread that has ended"
            self._ledger.warn(
                f"Step {step} has run for {elapsed / 1e9:.0f} s, at {where}. The job is left running. All stacks: "
                f"{path}"
            )
            write_atomic(path, all_stacks().encode(errors="replace"))
            hangs.append(Hang(step, where, path.name))
            self._flush()
            self._publisher.copy_out(self._folder)

    def _mark_capture(self, window: Window) -> None:
        captures = self._tally.record.captures
        if (window.start, window.end) not in captures:
            captures[:] = [*captures[1 - _MAX_KEPT :], (window.start, window.end)]

    def _flush(self) -> None:
        write_atomic(self._folder / (self._folder.name + MONITOR_SUFFIX), msgspec.json.encode(self._tally.record))
        if interval := self._tally.take_interval():
            self._scalars.write(self._last_mark[0], interval, self._options.samples_per_step, self._memory)


def _take(queue: deque[Any]) -> list[Any]:
    take = queue.popleft
    return [take() for _ in range(len(queue))]
