"""
One rank from start() to stop(). It builds the parts that the config asks for, and closes them in order.

It lets one caller at a time act on the open window: step(), stop(), a signal, another profiler, or an exit.

Pick the recorder that the config's `engine` key asks for.

End a window whose loop is over although stop() was never called, so that it blocks no later capture.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from profiler.capture import guard
from profiler.capture.clock import NEVER, StepClock
from profiler.capture.devices import is_capturing_graph
from profiler.capture.ledger import Ledger, note_windows_not_reached
from profiler.capture.output import Output, open_output
from profiler.capture.pace import TIMED_STEPS
from profiler.capture.position import Position
from profiler.capture.private import sigterm
from profiler.capture.private.exit_and_fork import (
    ProcessHooks,
    ended_note,
    error_at_exit,
    is_failure,
    shortage_in,
    skip_native_destructors_at_exit,
)
from profiler.capture.private.signals import deferring_child_signal, deferring_signals
from profiler.capture.private.threads import Deadline
from profiler.capture.private.torch_state import in_backward, is_tracing, may_be_inside_an_operator, may_interrupt
from profiler.capture.publishing import THREAD_ENDED, Publisher, PublishingOptions
from profiler.capture.recorders.allocator import AllocatorSnapshots
from profiler.capture.recorders.base import Recorder
from profiler.capture.recorders.kineto import KinetoRecorder
from profiler.capture.recorders.npu import NpuRecorder, npu_is_present
from profiler.capture.recorders.nsight import NsightRecorder
from profiler.capture.tracked_models import TrackedModels
from profiler.capture.watcher_link import WatcherLink
from profiler.capture.window import WindowDriver
from profiler.common.helper_process import ready_for_helpers
from profiler.common.ranks import is_selected, select_ranks
from profiler.common.units import counted
from profiler.config.schema import ProfilerConfig
from profiler.records.journal_notes import GOT_SIGTERM, STOP_WAS_CALLED
from profiler.records.schedule import Schedule, Window

_CELL_EVENT = "post_run_cell"


class AbandonedWindows:
    """One for each session that captures. It watches for a notebook's cell that fails, and knows the earlier ones."""

    def __init__(self, clock: StepClock, end: Callable[[str], None]) -> None:
        self.clock, self.end = clock, end
        self._steps_of_others = weakref.WeakKeyDictionary({other: other.clock.step for other in _open})
        get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
        self._cell_events = getattr(get_shell(), "events", None)
        if self._cell_events:
            self._cell_events.register(_CELL_EVENT, self._after_cell)
        _open.add(self)

    def end_others(self) -> None:
        """Of those that have not stepped since this one started."""
        for other, step in list(self._steps_of_others.items()):
            if other.clock.step == step:
                other.end("another profiler started in this process")

    def close(self) -> None:
        _open.discard(self)
        if self._cell_events:
            with contextlib.suppress(ValueError):
                self._cell_events.unregister(_CELL_EVENT, self._after_cell)

    def _after_cell(self, result: Any) -> None:
        if error := getattr(result, "error_in_exec", None):
            self.end(f"its cell ended with {type(error).__name__}")


_open: weakref.WeakSet[AbandonedWindows] = weakref.WeakSet()


def choose_recorder(name: str) -> Recorder:
    if name == "nsight":
        return NsightRecorder()
    if name == "npu" or (name == "auto" and npu_is_present()):
        return NpuRecorder()
    return KinetoRecorder()


# How long SIGTERM, or a profiler that starts on another thread, is kept waiting for the recording thread's next step.
MAKE_WAY_SECONDS = 5.0
_EXPORT_SECONDS = 120.0


class Session:
    def __init__(
        self,
        config: ProfilerConfig,
        position: Position,
        clock: StepClock,
        ledger: Ledger,
        publishing: PublishingOptions,
        snapshots: AllocatorSnapshots | None,
        earlier: list["Session"],
    ) -> None:
        """`earlier` were stopped with a capture still open. This one's steps give them the chance to end it."""
        self.ledger, self.stop_reason = ledger, ""
        self.error: BaseException | None = None
        """The one that ends the job, until the watcher has been told of it."""
        self.owners = TrackedModels()
        self.output: Output | None = None
        self.publisher: Publisher | None = None
        self.driver: WindowDriver | None = None
        self.watcher: WatcherLink | None = None
        self._config, self._position, self._clock, self._first_step = config, position, clock, clock.step
        self._snapshots, self._earlier = snapshots, earlier
        self._schedule = Schedule(config.static_param if config.profile_type == "static" else None, clock.step)
        self._lock = threading.RLock()
        self._is_busy = self._is_stopped = self.is_finished = False
        self._abandoned: AbandonedWindows | None = None
        self._undo_at_close = contextlib.ExitStack()
        self._knows_exit_status = True
        self._warns_of_no_step = publishing.warns_of_no_step
        captures_here = config.enable and is_selected(config.ranks, position.rank)
        if captures_here or (config.enable and config.monitor.enable):
            with contextlib.ExitStack() as undo:
                undo.enter_context(ready_for_helpers())
                self._build_parts(captures_here, publishing)
                self._undo_at_close = undo.pop_all()
            guard.reporters.append(ledger.fault)
            self._undo_at_close.callback(guard.reporters.remove, ledger.fault)
        self._hooks = ProcessHooks(self._at_exit, self._leave_in_child)

    def _build_parts(self, captures_here: bool, publishing: PublishingOptions) -> None:
        config, ledger = self._config, self.ledger
        recorder = choose_recorder(config.engine) if captures_here else None
        output = self.output = open_output(config, self._position)
        if config.profile_type == "dynamic" or config.monitor.enable:
            self.watcher = WatcherLink(config, output, self._clock, ledger, self._add_window)
        publisher = self.publisher = Publisher(output, ledger, publishing)
        if recorder:
            self.driver = WindowDriver(config, recorder, self._schedule, output, ledger, publisher, self)
            recorder.attach(self.make_way)
            self._abandoned = AbandonedWindows(self._clock, self._end_abandoned_window)
        ledger.on_change = self._after_change
        if self.watcher:
            self.watcher.start(self._state)

    def unfinished(self) -> list["Session"]:
        """This one and those before it, oldest first, as far as they have not ended."""
        return [one for one in (*self._earlier, self) if not one.is_finished]

    def advance(self, step: int) -> None:
        """The slow half of step()."""
        for earlier in self._earlier:
            earlier.advance(step)
        with self._exclusively() as may_act:
            if may_act and not self._is_stopped:
                if self.driver:
                    self.driver.advance(max(step, self._clock.step))
                if self._snapshots and step >= self._snapshots.wake:
                    self._snapshots.advance(step)
        if sigterm.is_fatal() and not self._clock.is_recording:
            sigterm.wait_until_passed_on()
        if self._is_stopped:
            self.stop(STOP_WAS_CALLED)
        self.ledger.raise_if_strict()

    @deferring_child_signal()
    def stop(self, reason: str) -> None:
        """Called again by whoever can end a recording that this thread could not."""
        with self._exclusively() as may_act:
            if self.is_finished:
                return
            was_stopped, self._is_stopped = self._is_stopped, True
            self.stop_reason = self.stop_reason or reason
            if self.driver and may_act:
                self.driver.close(self._clock.step, reason)
            if self.driver and self.driver.window:
                if not was_stopped:
                    self.ledger.warn(
                        "stop() cannot end the open capture yet: it belongs to another thread, or a CUDA graph is "
                        "being captured. It is saved when its thread next calls step() or stop(), or ends."
                    )
                return
            self.is_finished = True
        self._close()

    def trigger(self, steps: int, steps_ahead: int = 1, source: str = "trigger()") -> None:
        """Several ranks agree on a step of their own, about a second ahead."""
        with self.ledger.absorbing("trigger()"):
            if self.watcher and self.watcher.has_peers:
                self.watcher.ask_for_capture(source, steps)
            elif self.driver:
                with self._schedule.lock:
                    start = self._schedule.free_start(self._clock.step + steps_ahead, steps)
                    if start is None:
                        gap = counted(steps, "step")
                        self.ledger.warn(f"trigger() was ignored: the schedule leaves no gap of {gap}.")
                    else:
                        self._add_window(Window(start, start + steps, self._config.static_param, source), True)

    def metrics(self) -> dict[str, float]:
        with self.ledger.absorbing("Counting the monitor's steps"):
            if self.watcher and self.watcher.monitor:
                return self.watcher.monitor.metrics()
        return {}

    def open_range(self, name: str) -> Callable[[], None] | None:
        """If this thread is being recorded, opens a named range and returns what closes it."""

        def close() -> None:
            with self.ledger.absorbing("Closing a span"):
                annotation.__exit__(None, None, None)

        with self.ledger.absorbing("Opening a span"):
            if self.driver and self.driver.records_this_thread:
                annotation = self.driver.recorder.annotate(name)
                annotation.__enter__()
                return close
        return None

    def set_paused(self, is_paused: bool) -> None:
        """Leave a stretch out of the open capture, if there is one."""
        with self._exclusively() as may_act:
            if may_act and self.driver:
                self.driver.set_paused(is_paused)

    def make_way(self, reason: str = "another profiler started in this process") -> None:
        """End the open window, so that another profiler can start."""
        if driver := self.driver:
            ended = None
            with self._exclusively():
                ended = driver.close_or_ask(self._clock.step, reason)
            if ended:
                ended.wait(MAKE_WAY_SECONDS)
            driver.exporter.wait(_EXPORT_SECONDS)

    def before_opening(self) -> None:
        if self._abandoned:
            self._abandoned.end_others()

    def end_if_asked(self, is_before_backward: bool = False) -> None:
        """On the recording thread, in the middle of a step."""
        is_safe = not is_tracing() if is_before_backward else may_interrupt()
        if is_safe and not self._is_busy:
            with self._exclusively() as may_act:
                if may_act and self.driver:
                    self.driver.close_if_asked(self._clock.step)

    def on_thread_exit(self) -> None:
        if self.driver and self.driver.records_this_thread:
            if self._is_stopped:
                self.stop(STOP_WAS_CALLED)
            else:
                with self._exclusively():
                    self.driver.close(self._clock.step, THREAD_ENDED)

    def is_bad_moment_to_save(self) -> bool:
        return self._clock.is_recording and may_be_inside_an_operator()

    def save_before_sigterm(self, is_fatal: bool, deadline: Deadline) -> None:
        if not (self.driver and self.publisher):
            return
        driver, ended = self.driver, None
        with self._exclusively() as may_act:
            if (is_fatal and not is_capturing_graph()) or (may_act and not may_be_inside_an_operator()):
                ended = driver.close_or_ask(self._clock.step, GOT_SIGTERM)
            elif driver.ask_to_end(GOT_SIGTERM):
                self.ledger.warn(
                    "SIGTERM came while torch cannot stop recording. If the job ends before its next step(), the "
                    "open capture is lost."
                )
        if ended and not ended.wait(min(MAKE_WAY_SECONDS, deadline.left)):
            with self._exclusively():  # That thread may be in the middle of its stop, which is worth waiting for.
                if driver.is_recording:
                    self.ledger.warn(
                        "SIGTERM came, and the recording thread has not called step() since. If the job ends "
                        "before it does, the open capture is lost."
                    )
        if not driver.exporter.wait(deadline.left):
            self.ledger.warn("SIGTERM came, and a capture is still being exported. It may be lost.")
        self.publisher.wait_after_sigterm(is_fatal, min(deadline.left, self._config.stop_timeout))

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[bool]:
        """Yields whether the recorder may be touched: not in a signal's interruption, backward or a graph's capture."""
        with deferring_signals(), self._lock:
            was_busy, self._is_busy = self._is_busy, True
            try:
                with self.ledger.absorbing("Profiling"):
                    yield not was_busy and not in_backward() and not is_capturing_graph()
            finally:
                self._is_busy = was_busy
                with self.ledger.absorbing("Profiling"):
                    self._after_change()
                self._update_clock()

    def _update_clock(self) -> None:
        with self._schedule.lock:
            parts = [] if self.is_finished else [part.wake for part in (self.driver, self._snapshots) if part]
            self._clock.wake = min(parts, default=NEVER)
        self._clock.is_recording = bool(self.driver and self.driver.is_recording)
        self._earlier = [earlier for earlier in self._earlier if not earlier.is_finished]
        if self.ledger.must_raise or self._earlier:
            self._clock.wake = 0

    def _add_window(self, window: Window, includes_this_rank: bool) -> None:
        """From any thread."""
        if self.watcher:
            self.watcher.note_window(window)
        if includes_this_rank and self.driver:
            with self._schedule.lock:
                self._schedule.add(window)
                self._clock.wake = min(self._clock.wake, window.warm_up_from - TIMED_STEPS)
            self._after_change()

    def _after_change(self) -> None:
        """From any thread, when a window or a capture has moved on."""
        if self.driver:
            self.driver.release_sigterm_if_safe()
        if self.watcher:
            self.watcher.note_state()

    def _state(self) -> str:
        """What `profiler status` shows of captures."""
        if self.driver and self.driver.window:
            return "recording" if self.driver.is_recording else "warming up"
        if any(capture.state == "exported" for capture in self.ledger.own_captures[-8:]):
            return "publishing"
        return "armed" if self.driver and self._schedule.pending() else "idle"

    def _end_abandoned_window(self, reason: str) -> None:
        if (driver := self.driver) and driver.window and (driver.records_this_thread or not driver.is_recording):
            self.make_way(reason)

    def _at_exit(self) -> None:
        if self.driver:
            self.driver.is_exiting = True
        error = self.error = self.error or error_at_exit()
        self._knows_exit_status = error is not None or self._is_stopped
        self.stop(f"the job ended with {type(error).__name__}" if is_failure(error) else "the script ended")
        if not self.is_finished:
            self.is_finished = True
            skip_native_destructors_at_exit()
            for capture in self.ledger.own_captures:
                if capture.state == "recording":
                    cause = "the job ended, and torch could not stop the recording from this thread"
                    self.ledger.fail(capture, "failed", cause)
            self._close()

    def _leave_in_child(self) -> None:
        """The child of a fork inherits a session whose threads, files and recording are the parent's."""
        self._lock, self._schedule.lock = threading.RLock(), threading.RLock()
        self._clock.wake, self._clock.is_recording = NEVER, False
        self._is_stopped = self.is_finished = True
        self.ledger.on_event = lambda _: None
        self._undo_at_close.close()
        watcher, self.watcher = self.watcher, None
        if watcher:
            watcher.leave_in_child()
        if self.driver:
            self.driver.leave_in_child()

    def _close(self) -> None:
        config, ledger, deadline = self._config, self.ledger, Deadline(self._config.stop_timeout)
        sigterm.wait_until_passed_on()
        self._hooks.remove()
        try:
            if self._abandoned:
                self._abandoned.close()
            if self.watcher:
                with ledger.absorbing("Stopping the monitor"):
                    self.watcher.end_monitor()
                    if self.error and shortage_in(self.error):
                        self.watcher.note_shortage(self.owners.measure(self._position.world_size))
            with ledger.absorbing("Writing the memory snapshot"):
                if self._snapshots:
                    self._snapshots.close()
            with ledger.absorbing("Publishing"):
                if self.driver:
                    self.driver.stop_timing_steps()
                    self.driver.exporter.close(deadline)
                    self.driver.recorder.detach()
                    is_first = select_ranks(config.ranks, self._position.world_size)[:1] == [self._position.rank]
                    is_first &= self._warns_of_no_step or self._clock.step > self._first_step
                    note_windows_not_reached(
                        ledger, self._schedule, config, self._first_step, self._clock.step, is_first
                    )
                if self.publisher:
                    self.publisher.wait(deadline.left)
        except BaseException:
            deadline = Deadline(0)  # Ctrl-C ends the wait for traces.
            raise
        finally:
            sigterm.release(self)
            with ledger.absorbing("Stopping the watcher"):
                error, self.error = self.error, None
                if self.watcher:
                    ended = ended_note(self.stop_reason, error, self.watcher.ended_at, self._knows_exit_status)
                    if (folder := self.watcher.close(deadline, ended)) and self.publisher:
                        self.publisher.copy_out(folder)
            with self._undo_at_close, ledger.absorbing("Publishing"):
                if self.publisher:
                    self.publisher.close(deadline)
