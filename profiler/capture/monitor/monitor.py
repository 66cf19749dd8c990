"""The monitor's thread: when it samples, counts and writes. The job's threads only append to queues."""

import contextlib
import random
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from time import perf_counter_ns

import msgspec

from profiler import host_memory as memory
from profiler.capture.clock import StepClock
from profiler.capture.events import Event
from profiler.capture.monitor.accounts import Accounts
from profiler.capture.monitor.activities import activity_of
from profiler.capture.monitor.arrivals import ArrivalLog
from profiler.capture.monitor.hangs import Hangs
from profiler.capture.monitor.marks import QUEUE_LENGTH, Marks
from profiler.capture.monitor.sampler import Sampler
from profiler.capture.monitor.scalars import scalars_of
from profiler.capture.monitor.step_log import unix_offset_ns
from profiler.capture.process.gc_timer import CollectionTimer
from profiler.capture.process.stuck_timer import StuckTimer
from profiler.capture.process.threads import Deadline
from profiler.capture.publishing.ledger import STOP_WAS_CALLED, Ledger
from profiler.capture.publishing.output import Output
from profiler.capture.publishing.publisher import Publisher
from profiler.capture.schedule import Window
from profiler.capture.torch_compat.peer_waits import PeerWaits
from profiler.capture.torch_compat.phase_calls import watch_phases
from profiler.config.schema import ProfilerConfig
from profiler.store.control import JOBS_FOLDER
from profiler.store.files import make_shared_folder, write_atomic
from profiler.store.flight_entries import standing
from profiler.store.layout import MONITOR_FOLDER, MONITOR_SUFFIX, STUCK_SUFFIX, monitor_folder
from profiler.store.monitor_record import QUIET_STATES, MonitorRecord
from profiler.store.scalar_file import ScalarFile
from profiler.store.staging import note_destination

MS = 1_000_000
# How soon finished steps are counted: after an overdue one, and otherwise.
_DRAIN_NS, _CALM_DRAIN_NS = 500 * MS, 3500 * MS
# Each sample of the stack takes the interpreter from the job for a moment, so they are rare until a step is overdue.
_OVERDUE_SAMPLE_NS, _LEAST_SAMPLE_NS, _MOST_SAMPLE_NS = 5 * MS, 50 * MS, 300 * MS
_UPLOAD_NS = 300_000 * MS
_FLUSHES_PER_SECOND = 32
# Reading the collectives is dear. All ranks do it at the same multiples of the time, and so get the same steps.
_EARLY_READ_SECONDS, _READ_SECONDS, _EARLY_SECONDS = 5, 30, 20
_SIGTERM_SECONDS = 3.0
_LOST_PEER = re.compile(r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exit")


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
        options, position = config.monitor, output.position
        self._options, self._clock, self._ledger, self._publisher, self._ask = options, clock, ledger, publisher, ask
        self._folder = monitor_folder(output.root, output.run, position.rank)
        make_shared_folder(output.root / MONITOR_FOLDER)
        # Ranks cannot see each other's staging folders, so `status` then reads a copy in the control folder.
        shared = self._folder.parent
        if destination := output.destination(self._folder):
            note_destination(self._folder, destination)
            shared = Path(config.dynamic_param.config_path).absolute() / JOBS_FOLDER / output.run / MONITOR_FOLDER
        self.shared_folder, self._copy = str(shared), shared / self._folder.name
        self._scalars = ScalarFile(self._folder)
        self._flush_ns = max(options.flush_seconds, position.world_size / _FLUSHES_PER_SECOND) * 1e9
        record = self._record = MonitorRecord(
            run=output.run,
            rank=position.rank,
            host=socket.gethostname(),
            samples_per_step=options.samples_per_step,
            world_size=position.world_size,
            step=clock.step,
            began_at=time.time(),
        )
        marks = self.marks = Marks(clock)
        self._sampler = Sampler(
            lambda lines: activity_of(lines, record.world_size > 1, marks.on_device, marks.has_trained)
        )
        self._accounts = Accounts(config, record, marks, self._sampler, self._send)
        waits = PeerWaits(clock, position.rank)
        self._arrivals = ArrivalLog(marks, waits, self._sampler, position.world_size)
        self._hangs = Hangs(record, self._folder, self._arrivals, self._send)
        self._stuck: StuckTimer | None = None
        self._ignored_step, self._ending, self._is_closing = -1, "", False
        self._saved, self._jitter = threading.Event(), random.Random(position.rank)
        now = self._sampled_at = self._drain_at = self._uploaded_at = perf_counter_ns()
        self._flushed_at, self._read_at, self._delay = now - self._flush_ns, 0.0, float(_OVERDUE_SAMPLE_NS)
        clock.marks, clock.timings, clock.thread = marks.steps, marks.timings, threading.get_ident()
        clock.note_phase = marks.phases.append
        timer = CollectionTimer(lambda start, end, _: marks.timings.append((clock.step, "gc", max(end - start, 0))))
        timer.start()
        self._patches = contextlib.ExitStack()
        for undo in (timer.stop, waits.close, watch_phases(clock)):
            self._patches.callback(undo)
        # A held lock is much cheaper to wait on than an Event.
        self._wake = threading.Lock()
        self._wake.acquire()
        self._thread = threading.Thread(target=self._run, name="profiler-monitor", daemon=True)
        self._thread.start()

    @property
    def is_hanging(self) -> bool:
        hang = self._hangs.open
        return hang is not None and hang.step == self._clock.step and hang.state not in QUIET_STATES

    def ignore_window(self, window: Window) -> None:
        self._accounts.ignored.add_window(window)
        self._accounts.mark_capture(window)

    def ignore_step(self) -> None:
        """The current step holds work such as validation: it is neither slow nor a hang."""
        self._ignored_step = self._clock.step
        self._accounts.ignored.add_step(self._clock.step)

    def metrics(self) -> dict[str, float]:
        accounts = self._accounts
        with accounts.lock:
            with self._ledger.absorbing("Counting the monitor's steps"):
                accounts.update(self._publisher.is_busy)
            figures = {"step": self._clock.step, "slow_steps": self._record.slow_step_count}
            sizes = {f"memory/{name}_mb": size / 1e6 for name, size in accounts.memory.items() if size is not None}
            return {**figures, **accounts.log.figures(self._options.samples_per_step), **sizes}

    def save_at_sigterm(self) -> None:
        self._saved.clear()
        self._wake_for("the job got SIGTERM")
        self._saved.wait(_SIGTERM_SECONDS * self._thread.is_alive())

    def unpatch(self) -> None:
        self._patches.close()

    def close(self, deadline: Deadline, reason: str) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        self._record.has_lost_a_peer = isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))
        self.marks.read_last_events()
        self._clock.marks = self._clock.timings = self._clock.note_phase = None
        self.unpatch()
        self._is_closing = True
        self._wake_for(reason or STOP_WAS_CALLED)
        self._thread.join(min(max(deadline.left, 0.5), 10))
        if self._thread.is_alive():
            self._ledger.warn(f"The monitor's last figures are not written: {self._folder} does not answer.")

    def _send(self, event: Event) -> None:
        self._ledger.on_event(event)

    def _wake_for(self, ending: str) -> None:
        self._ending = ending
        with contextlib.suppress(RuntimeError):
            self._wake.release()

    def _run(self) -> None:
        with contextlib.suppress(OSError, AttributeError):  # A rank that holds the lock then merely falls silent.
            self._stuck = StuckTimer(self._copy / (self._copy.name + STUCK_SUFFIX))
        is_over = False
        while not is_over:
            self._wake.acquire(timeout=self._delay / 1e9)
            (ending, self._ending), is_over = (self._ending, ""), self._is_closing
            try:
                if ending or is_over:
                    self._save_at_end(ending or self._ending or STOP_WAS_CALLED)
                else:
                    self._delay = self._tick(perf_counter_ns())
            except Exception as error:
                self._delay = _DRAIN_NS
                self._ledger.fault(
                    f"The monitor failed: {type(error).__name__}: {error}. The job goes on.", f"monitor {type(error)}"
                )
            if ending:
                self._saved.set()
        self._sampler.close()
        if self._stuck:
            self._stuck.close()

    def _tick(self, now: int) -> float:
        """Returns the nanoseconds until there is something to do again."""
        accounts, marks = self._accounts, self.marks
        self._look_for_dump()
        with accounts.lock:
            step, began, _ = marks.last_on_host or (marks.steps[-1] if marks.steps else accounts.log.last_mark)
            if not marks.has_trained:
                marks.time_phases()
            is_new_hang, delay = self._watch(step, now - began, now)
            is_filling = len(marks.steps) + len(marks.timings) + len(marks.phases) > QUEUE_LENGTH // 16
            is_reading = self._record.world_size > 1 and time.time() >= self._read_at
            is_flushing = now - self._flushed_at >= self._flush_ns / (10 if accounts.has_news else 1) or is_new_hang
            is_learning = accounts.detector.threshold is None and len(marks.steps) > 0
            if now >= self._drain_at or is_filling or is_flushing or is_reading or is_learning:
                self._drain_at = now + _CALM_DRAIN_NS
                accounts.update(self._publisher.is_busy)
            if is_reading:
                is_flushing |= self._read_arrivals() and self._flush_ns <= self._options.flush_seconds * 1e9
        if accounts.has_slowed:
            accounts.has_slowed, accounts.has_news = False, True
            self._ask("monitor")
        if is_new_hang:
            self._report_hang(step, (now - began) / 1e9)
        if is_flushing:
            self._flush(uploads=is_new_hang or now - self._uploaded_at >= _UPLOAD_NS)
        if self._stuck:
            self._look_for_dump()
            self._stuck.set(max(self._hang_ns() / 1e9, 1) + _DRAIN_NS / 1e9)
        until_read = (self._read_at - time.time()) * 1e9 if self._record.world_size > 1 else _DRAIN_NS
        return max(min(delay, _DRAIN_NS, until_read), MS)

    def _hang_ns(self) -> float:
        return max(self._options.hang_seconds * 1e9, self._accounts.detector.threshold or 0)

    def _watch(self, step: int, elapsed: int, now: int) -> tuple[bool, float]:
        """Take a sample. Returns whether a hang has begun, and the time until the next sample."""
        accounts, hang, thread = self._accounts, self._hangs.open, self._clock.thread
        since_sample, self._sampled_at = now - self._sampled_at, now
        if step != self._record.step:
            # A job with a handler of its own may go on after SIGTERM.
            self._record.step, self._record.ended = step, None
        if hang and hang.step != step:
            self._hangs.end(time.time() - elapsed / 1e9)
            accounts.has_news = True
        is_new_hang = elapsed > self._hang_ns() and step != self._ignored_step and not (hang and hang.step == step)
        # Every step is sampled, since what made one slow may be over by the time that it is overdue.
        spot = self._sampler.sample(thread, step, since_sample, elapsed, since_sample - self._delay)
        is_idle = spot.activity == "idle" if spot else not self.marks.has_trained
        accounts.troubles.serves_requests = (
            accounts.troubles.serves_requests or is_idle
        ) and not self.marks.has_trained
        normal, threshold = accounts.detector.normal, accounts.detector.threshold
        if normal is None or threshold is None:
            return is_new_hang, max(_LEAST_SAMPLE_NS / 2, elapsed / 10)
        if elapsed > max(0.5 * threshold, 1.25 * normal) and not is_idle:
            self._drain_at = min(self._drain_at, now + _DRAIN_NS)
            return is_new_hang, max(_OVERDUE_SAMPLE_NS, normal / 5, elapsed / 25)
        usual = max(min(3 * normal, _MOST_SAMPLE_NS), _LEAST_SAMPLE_NS, normal / 5, elapsed / 10)
        return is_new_hang, usual * self._jitter.uniform(0.5, 1.5)

    def _report_hang(self, step: int, seconds: float) -> None:
        self._pause_stuck_timer()
        with self._accounts.lock:
            spot = self._sampler.look_closely(self._clock.thread)
        # A server's thread ends with its request.
        activity = spot.activity if spot else "own" if self.marks.has_trained else "idle"
        self._hangs.begin(step, seconds, spot, "own" if activity == "checkpoint" else activity, self.marks.has_trained)
        if self._hangs.open and self._hangs.open.state not in QUIET_STATES:
            with self._accounts.lock:
                self._accounts.add_incident("a hang", step, self._hangs.open.calls)

    def _read_arrivals(self) -> bool:
        now = time.time()
        period = _EARLY_READ_SECONDS if self._is_early(now) else _READ_SECONDS
        self._read_at, step = (now // period + 1) * period, self._clock.step
        found = self._arrivals.take(list(self._accounts.log.kept), self._clock.thread)
        # The reading holds the interpreter, on all ranks at once.
        if time.time() - now > 0.005:
            self._accounts.troubles.disturbed_steps = range(step - 1, self._clock.step + 2)
        if found:
            self._record.arrivals = [*self._record.arrivals[-1:], found]
        return found is not None

    def _is_early(self, now: float) -> bool:
        """A job with long steps has nothing to read at first, and asking costs nothing then."""
        return now - self._record.began_at < _EARLY_SECONDS or not self._record.arrivals

    def _save_at_end(self, reason: str) -> None:
        record, step = self._record, self._clock.step
        self._look_for_dump()
        with self._accounts.lock:
            record.ended, record.step = reason, step
            self._accounts.update(self._publisher.is_busy)
            if self._hangs.open and self._hangs.open.step != step:
                self._hangs.end(time.time())
            if record.world_size > 1:
                self._read_arrivals()
            if reason != STOP_WAS_CALLED:
                calls = standing(self._arrivals.latest_calls()[0]) if record.world_size > 1 else []
                self._accounts.add_incident(reason, step, calls)
        self._flush(uploads=True)

    def _look_for_dump(self) -> None:
        if self._stuck and (dump := self._stuck.take_dump()):
            self._hangs.note_stuck(dump, self._clock.step, (self._sampled_at + unix_offset_ns()) / 1e9)
            self._accounts.has_news = True

    def _pause_stuck_timer(self) -> None:
        """Storage may hold this thread up while the others run, and their stacks cannot be read safely then."""
        if self._stuck:
            self._stuck.set(0)

    def _flush(self, uploads: bool) -> None:
        accounts, record = self._accounts, self._record
        self._pause_stuck_timer()
        self._flushed_at, record.written_at, record.thread = perf_counter_ns(), time.time(), self._clock.thread
        record.spare_host_bytes = max(memory.spare_bytes(memory.ranks_on_host(record.world_size)), 0)
        with accounts.lock:
            accounts.has_news = False
            accounts.prepare_writing()
            text, interval = msgspec.json.encode(record), accounts.tally.take_interval()
        for folder in {self._folder, self._copy}:
            write_atomic(folder / (folder.name + MONITOR_SUFFIX), text)
        if interval:
            self._scalars.append(record.step, scalars_of(interval, self._options.samples_per_step, accounts.memory))
        if uploads:
            self._uploaded_at = perf_counter_ns()
            self._publisher.copy_out(self._folder)
