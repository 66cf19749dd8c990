"""One rank's profiling, from start() to stop().

A `Session` builds the parts that the config asks for, and closes them in order:

    driver      takes each window of the schedule through warm-up, recording and export (window.py)
    sampled     takes the captures that are tied to no thread, of stack samples alone (sampled.py)
    publisher   hands finished exports to the worker process (publishing.py)
    watcher     writes the journal for the watcher process, and runs the monitor (watcher_link.py)

`Profiler.step()` calls `advance`, which passes the step on to the driver. But stop(), a signal, another profiler, the
end of a thread and the process's exit can all end the open window too. Each of them goes through `_exclusively`, which
lets one caller act at a time, and afterwards sets the next step at which `advance` must be called.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator

from profiler.capture import guard
from profiler.capture.clock import NEVER, StepClock
from profiler.capture.devices import is_capturing_graph
from profiler.capture.ledger import (
    ANOTHER_PROFILER_STARTED,
    Ledger,
    note_windows_not_reached,
    warn_if_nothing_was_captured,
)
from profiler.capture.membership import reason_for_sigterm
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
from profiler.capture.private.torch_state import (
    in_backward,
    may_be_inside_an_operator,
    may_stop_mid_step,
    would_stop_be_traced,
)
from profiler.capture.publishing import Publisher, PublishingOptions
from profiler.capture.recorders.allocator import AllocatorSnapshots
from profiler.capture.recorders.base import Recorder
from profiler.capture.recorders.kineto import KinetoRecorder
from profiler.capture.recorders.npu import NpuRecorder, npu_is_present
from profiler.capture.recorders.nsight import NsightRecorder
from profiler.capture.sampled import SampledCaptures
from profiler.capture.tracked_models import TrackedModels
from profiler.capture.watcher_link import CaptureActivity, WatcherLink
from profiler.capture.window import WindowDriver
from profiler.common.helper_process import ready_for_helpers
from profiler.common.ranks import is_selected, select_ranks
from profiler.common.units import counted
from profiler.config.schema import ProfilerConfig
from profiler.records.journal_notes import STOP_WAS_CALLED
from profiler.records.schedule import Schedule, Window

# How long SIGTERM, or a profiler that starts on another thread, is kept waiting for the recording thread's next step.
MAKE_WAY_SECONDS = 5.0
# How long another profiler is kept waiting for our export.
_EXPORT_WAIT_SECONDS = 120.0
# The status is "publishing" while one of this many latest captures awaits the worker.
_CAPTURES_CHECKED_FOR_STATUS = 8
_IPYTHON_CELL_EVENT = "post_run_cell"

_open_watches: "weakref.WeakSet[_AbandonedWindowWatch]" = weakref.WeakSet()


class Session:
    """The parts that profile one rank, and the lock that orders their callers.

    A session is *stopped* once stop() has been called, and *finished* once its parts are closed. The two differ because
    torch lets only the thread that began a recording end it.
    """

    def __init__(
        self,
        config: ProfilerConfig,
        position: Position,
        clock: StepClock,
        ledger: Ledger,
        publishing: PublishingOptions,
        snapshots: AllocatorSnapshots | None,
        earlier_sessions: list["Session"],
    ) -> None:
        """Build the parts. `earlier_sessions` were stopped with a capture open, and our steps let them end it."""
        self.ledger = ledger
        self.tracked_models = TrackedModels()
        self.is_finished = False
        self.stop_reason = ""
        self.error: BaseException | None = None
        """The exception that ends the job, until the watcher has been told of it."""

        # Each part is None unless the config asks for it on this rank.
        self.output: Output | None = None
        self.publisher: Publisher | None = None
        self.driver: WindowDriver | None = None
        self.sampled: SampledCaptures | None = None
        self.watcher: WatcherLink | None = None
        self._snapshots = snapshots
        self._abandoned_windows: _AbandonedWindowWatch | None = None

        self._config = config
        self._position = position
        self._clock = clock
        self._first_step = clock.step
        self._earlier_sessions = earlier_sessions
        self._schedule = Schedule(config.static_param if config.profile_type == "static" else None, clock.step)
        self._lock = threading.RLock()
        self._is_busy = False
        """Whether a caller is inside `_exclusively`. The lock cannot tell, since a signal's handler re-enters it."""
        self._is_stopped = False
        self._knows_exit_status = True
        self._warns_of_no_step = publishing.warns_of_no_step
        self._undo_at_close = contextlib.ExitStack()

        captures_here = config.enable and is_selected(config.ranks, position.rank)
        is_monitored = config.enable and config.monitor.enable
        if captures_here or is_monitored:
            with contextlib.ExitStack() as undo_on_error:
                undo_on_error.enter_context(ready_for_helpers())
                self._build_parts(captures_here, publishing)
                self._undo_at_close = undo_on_error.pop_all()
            guard.reporters.append(ledger.fault)
            self._undo_at_close.callback(guard.reporters.remove, ledger.fault)
        self._hooks = ProcessHooks(self._at_exit, self._leave_in_child)

    def _build_parts(self, captures_here: bool, publishing: PublishingOptions) -> None:
        config = self._config
        ledger = self.ledger
        recorder = _choose_recorder(config) if captures_here else None
        self.output = open_output(config, self._position)
        if config.profile_type == "dynamic" or config.monitor.enable:
            self.watcher = WatcherLink(config, self.output, self._clock, ledger, self._add_window)
        self.publisher = Publisher(self.output, ledger, publishing)
        if recorder:
            self.sampled = SampledCaptures(config, self.output, ledger, self.publisher, self._clock)
            self.driver = WindowDriver(
                config, recorder, self._schedule, self.output, ledger, self.publisher, self.sampled, self
            )
            recorder.attach(self.make_way)
            self._abandoned_windows = _AbandonedWindowWatch(self._clock, self._end_abandoned_window)
        ledger.on_change = self._after_change
        if self.watcher:
            self.watcher.start(self._capture_activity)

    # The path of a step

    def advance(self, step: int) -> None:
        """Do what is due as step `step` begins. `Profiler.step()` calls this from `clock.wake` on."""
        for earlier_session in self._earlier_sessions:
            earlier_session.advance(step)

        with self._exclusively() as may_act:
            if may_act and not self._is_stopped:
                if self.driver:
                    # Other threads may have stepped while this one waited for the lock.
                    self.driver.advance(max(step, self._clock.step))
                if self._snapshots and step >= self._snapshots.wake:
                    self._snapshots.advance(step)

        # A SIGTERM that will kill the job has only been held back for the capture's sake.
        if sigterm.is_fatal() and not self._clock.is_recording:
            sigterm.wait_until_passed_on()
        # An earlier stop() could not end the recording, and this thread may be able to.
        if self._is_stopped:
            self.stop(STOP_WAS_CALLED)
        self.ledger.raise_if_strict()

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[bool]:
        """Hold the lock, put signals off, and turn errors into faults. Yield whether the recorder may be touched.

        It may not be touched when a signal has interrupted another caller, inside a backward pass, or while a CUDA
        graph is being captured.
        """
        with deferring_signals(), self._lock:
            was_busy = self._is_busy
            self._is_busy = True
            try:
                with self.ledger.absorbing("Profiling"):
                    yield not was_busy and not in_backward() and not is_capturing_graph()
            finally:
                self._is_busy = was_busy
                with self.ledger.absorbing("Profiling"):
                    self._after_change()
                self._update_clock()

    def _update_clock(self) -> None:
        """Tell step() at which step to call `advance` next, and tell spans whether a window is being recorded."""
        with self._schedule.lock:
            wake = NEVER
            if not self.is_finished:
                if self.driver:
                    wake = min(wake, self.driver.wake)
                if self._snapshots:
                    wake = min(wake, self._snapshots.wake)
            self._clock.wake = wake
        self._clock.is_recording = bool(self.driver and self.driver.is_recording)
        self._earlier_sessions = [session for session in self._earlier_sessions if not session.is_finished]
        if self.ledger.must_raise or self._earlier_sessions:
            self._clock.wake = 0

    def _after_change(self) -> None:
        """Pass on that a window or a capture has changed its state. Any thread may call this."""
        if self.driver:
            self.driver.release_sigterm_if_safe()
        if self.watcher:
            self.watcher.note_state()

    def _capture_activity(self) -> CaptureActivity:
        """Return what `profiler status` shows of this rank's captures."""
        if self.sampled and self.sampled.is_busy:
            return "recording"
        if self.driver and self.driver.window and not self.driver.is_stranded:
            return "recording" if self.driver.is_recording else "warming up"
        latest_captures = self.ledger.session_captures[-_CAPTURES_CHECKED_FOR_STATUS:]
        if any(capture.state == "exported" for capture in latest_captures):
            return "publishing"
        if self.driver and self._schedule.pending():
            return "armed"
        return "idle"

    # What the job asks for between start() and stop()

    def trigger(self, steps: int, steps_ahead: int = 1, source: str = "trigger()") -> None:
        """Add a window of `steps` steps, which begins at least `steps_ahead` steps from now.

        Several ranks ignore `steps_ahead`, and agree through their watchers on a step about a second ahead.
        """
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
                        window = Window(start, start + steps, self._config.static_param, source)
                        self._add_window(window, includes_this_rank=True)

    def shorten_scheduled_window(self, steps: int) -> None:
        """Have the schedule's one window take only this many steps, unless a window is open already."""
        with self._exclusively():
            if self.driver and not self.driver.window:
                self._schedule.shorten_static(steps)

    def trigger_seconds(self, seconds: float) -> None:
        """Sample all threads for that long, from now. Several ranks begin as soon as their watchers have told them."""
        with self.ledger.absorbing("trigger()"):
            if self.watcher and self.watcher.has_peers:
                self.watcher.ask_for_capture("trigger()", seconds=seconds)
            else:
                step = self._clock.step
                window = Window(step, step, self._config.static_param, "trigger()", seconds=seconds)
                self._add_window(window, includes_this_rank=True)

    def _add_window(self, window: Window, includes_this_rank: bool) -> None:
        """Tell the watcher of a new window, and schedule it if this rank captures it. Any thread may call this."""
        if window.seconds:
            if includes_this_rank and self.sampled:
                self.sampled.begin(window)
            return
        if self.watcher:
            self.watcher.note_window(window)
        if includes_this_rank and self.driver:
            with self._schedule.lock:
                self._schedule.add(window)
                self._clock.wake = min(self._clock.wake, window.warm_up_from - TIMED_STEPS)
            self._after_change()

    def metrics(self) -> dict[str, float]:
        """Return the monitor's figures. They are empty if the monitor is off or fails."""
        with self.ledger.absorbing("Counting the monitor's steps"):
            if self.watcher and self.watcher.monitor:
                return self.watcher.monitor.metrics()
        return {}

    def open_range(self, name: str) -> Callable[[], None] | None:
        """Open a named range if this thread is being recorded, and return the function that closes it."""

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
        """Pause or resume the open capture, if there is one, to leave a stretch of the job out of it."""
        with self._exclusively() as may_act:
            if may_act and self.driver:
                self.driver.set_paused(is_paused)

    # What can end a window before its last step

    def make_way(self, reason: str = ANOTHER_PROFILER_STARTED) -> None:
        """End the open window and wait for its export, so that another profiler can start."""
        driver = self.driver
        if driver is None:
            return
        recording_ended = None
        with self._exclusively():
            recording_ended = driver.close_or_ask(self._clock.step, reason)
        if recording_ended:
            recording_ended.wait(MAKE_WAY_SECONDS)
        driver.exporter.wait(_EXPORT_WAIT_SECONDS)

    def before_opening(self) -> None:
        """End the windows that other sessions have abandoned. The driver calls this before it opens one."""
        if self._abandoned_windows:
            self._abandoned_windows.end_windows_of_idle_sessions()

    def _end_abandoned_window(self, reason: str) -> None:
        """End the open window, unless another thread is recording it."""
        driver = self.driver
        if driver and driver.window and (driver.records_this_thread or not driver.is_recording):
            self.make_way(reason)

    def end_if_asked(self, is_before_backward: bool = False) -> None:
        """End the recording in the middle of a step, if that was asked for and is safe. Its own thread calls this."""
        is_safe = not would_stop_be_traced() if is_before_backward else may_stop_mid_step()
        if is_safe and not self._is_busy:
            with self._exclusively() as may_act:
                if may_act and self.driver:
                    self.driver.close_if_asked(self._clock.step)

    def on_thread_exit(self) -> None:
        """Save the recording of a thread that is ending, since no other thread can."""
        if not (self.driver and self.driver.records_this_thread):
            return
        if self._is_stopped:
            self.stop(STOP_WAS_CALLED)
        else:
            with self._exclusively():
                self.driver.close_at_thread_exit(self._clock.step)

    def go_on_without_thread(self, has_ended: threading.Event) -> None:
        """Hand a recording's samples over, unless it has ended by now. This runs on a thread of ours."""
        with self._lock, self.ledger.absorbing("Profiling"):
            if self.driver and not has_ended.is_set():
                self.driver.hand_over_samples()

    def is_bad_moment_to_save(self) -> bool:
        """Return whether ending the recording at this point of the stack could crash torch."""
        return self._clock.is_recording and may_be_inside_an_operator()

    def save_before_sigterm(self, is_fatal: bool, deadline: Deadline) -> None:
        """End the open window, and wait for its export and the publisher. `is_fatal` says that the job dies next."""
        if not (self.driver and self.publisher):
            return
        driver = self.driver
        recording_ended = None
        with self._exclusively() as may_act:
            is_last_chance = is_fatal and not is_capturing_graph()
            if is_last_chance or (may_act and not may_be_inside_an_operator()):
                recording_ended = driver.close_or_ask(self._clock.step, reason_for_sigterm())
            elif driver.ask_to_end(reason_for_sigterm()):
                self.ledger.warn(
                    "SIGTERM came while torch cannot stop recording. If the job ends before its next step(), the "
                    "open capture is lost."
                )

        # If another thread is recording, it has only been asked to end at its next step.
        if recording_ended and not recording_ended.wait(min(MAKE_WAY_SECONDS, deadline.left)):
            with self._exclusively():  # That thread may be in the middle of its stop, which is worth waiting for.
                if driver.is_recording and not driver.is_stranded:
                    self.ledger.warn(
                        "SIGTERM came, and the recording thread has not called step() since. If the job ends "
                        "before it does, the open capture is lost."
                    )

        if not driver.exporter.wait(deadline.left):
            self.ledger.warn("SIGTERM came, and a capture is still being exported. It may be lost.")
        self.publisher.wait_after_sigterm(is_fatal, min(deadline.left, self._config.stop_timeout))

    # The end of the session

    def unfinished(self) -> list["Session"]:
        """Return those of the earlier sessions and this one that have not finished, oldest first."""
        return [session for session in (*self._earlier_sessions, self) if not session.is_finished]

    @deferring_child_signal()
    def stop(self, reason: str) -> None:
        """End the open window, and close the parts.

        If this thread cannot end the recording, the session stays unfinished, and the one that can calls this again.
        """
        is_still_open = False
        with self._exclusively() as may_act:
            if self.is_finished:
                return
            was_stopped = self._is_stopped
            self._is_stopped = True
            self.stop_reason = self.stop_reason or reason
            if self.driver and may_act:
                self.driver.close(self._clock.step, reason)
            if self.driver:
                self.driver.end_sampled_captures(reason)
            is_still_open = bool(self.driver and self.driver.window)
            self.is_finished = not is_still_open
        if not is_still_open:
            self._close()
        elif not was_stopped:
            self._stop_beside_open_recording()

    def _stop_beside_open_recording(self) -> None:
        """Do what stop() can while torch's recording is still open."""
        if self.publisher and self.driver and self.driver.is_stranded:
            self.publisher.wait(self._config.stop_timeout)
        else:
            self.ledger.warn(
                "stop() cannot end the open capture yet: it belongs to another thread, or a CUDA graph is "
                "being captured. It is saved when its thread next calls step() or stop(), or ends."
            )

    def _at_exit(self) -> None:
        """Finish a session that is still open as the process exits."""
        if self.driver:
            self.driver.is_exiting = True
        error = self.error or error_at_exit()
        self.error = error
        self._knows_exit_status = error is not None or self._is_stopped
        reason = f"the job ended with {type(error).__name__}" if is_failure(error) else "the script ended"
        self.stop(reason)
        if self.is_finished:
            return

        # The recording could not be ended from here, and there will be no other chance.
        self.is_finished = True
        skip_native_destructors_at_exit()
        for capture in self.ledger.session_captures:
            if capture.state == "recording":
                cause = "the job ended, and torch could not stop the recording from this thread"
                self.ledger.fail(capture, "failed", cause)
        self._close()

    def _leave_in_child(self) -> None:
        """Turn the session off in the child of a fork, since its threads, files and recording are the parent's."""
        self._lock = threading.RLock()
        self._schedule.lock = threading.RLock()
        self._clock.wake = NEVER
        self._clock.is_recording = False
        self._is_stopped = True
        self.is_finished = True
        self.ledger.on_event = lambda _: None
        self._undo_at_close.close()
        watcher = self.watcher
        self.watcher = None
        if watcher:
            watcher.leave_in_child()
        if self.driver:
            self.driver.leave_in_child()
        if self.sampled:
            self.sampled.leave_in_child()

    def _close(self) -> None:
        """Close the parts in order, within `stop_timeout`. A fault in one does not keep the others open."""
        ledger = self.ledger
        deadline = Deadline(self._config.stop_timeout)
        sigterm.wait_until_passed_on()
        self._hooks.remove()
        try:
            if self._abandoned_windows:
                self._abandoned_windows.close()
            with ledger.absorbing("Stopping the monitor"):
                self._end_monitor()
            with ledger.absorbing("Writing the memory snapshot"):
                if self._snapshots:
                    self._snapshots.close()
            with ledger.absorbing("Publishing"):
                self._close_driver(deadline)
                if self.publisher:
                    self.publisher.wait(deadline.left)
        except BaseException:
            deadline = Deadline(0)  # Ctrl-C ends the wait for traces.
            raise
        finally:
            sigterm.release(self)
            with ledger.absorbing("Stopping the watcher"):
                self._close_watcher(deadline)
            with self._undo_at_close, ledger.absorbing("Publishing"):
                if self.publisher:
                    self.publisher.close(deadline)

    def _end_monitor(self) -> None:
        """Stop the monitor. If the job has run out of memory, tell the watcher what holds it."""
        if self.watcher:
            self.watcher.end_monitor()
            if self.error and shortage_in(self.error):
                self.watcher.note_shortage(self.tracked_models.measure(self._position.world_size))

    def _close_driver(self, deadline: Deadline) -> None:
        """Finish the exports, let go of the recorder, and account for the windows that never opened."""
        if self.driver is None:
            return
        self.driver.stop_timing_steps()
        self.driver.exporter.close(deadline)
        self.driver.recorder.detach()

        last_step = self._clock.step
        note_windows_not_reached(self.ledger, self._schedule, last_step)
        # What is true of the whole job is logged by the first of its capturing ranks alone.
        capturing_ranks = select_ranks(self._config.ranks, self._position.world_size)
        is_first_rank = bool(capturing_ranks) and capturing_ranks[0] == self._position.rank
        has_stepped = last_step > self._first_step
        if is_first_rank and (has_stepped or self._warns_of_no_step):
            warn_if_nothing_was_captured(self.ledger, self._config, self._first_step, last_step)

    def _close_watcher(self, deadline: Deadline) -> None:
        """Tell the watcher how the job has ended, and have its last figures copied to `save_path`."""
        error = self.error
        self.error = None  # Its traceback keeps the job's tensors alive.
        if self.watcher is None:
            return
        ended = ended_note(self.stop_reason, error, self.watcher.ended_ns, self._knows_exit_status)
        monitor_folder = self.watcher.close(deadline, ended)
        if monitor_folder and self.publisher:
            self.publisher.copy_out(monitor_folder)


class _AbandonedWindowWatch:
    """Ends a window whose loop is over although stop() was never called, so that it blocks no later capture.

    Each session that captures has one. A loop counts as over when its notebook cell fails, or when it has not stepped
    between the start of a later session and that session's window.
    """

    def __init__(self, clock: StepClock, end_window: Callable[[str], None]) -> None:
        self.clock = clock
        self.end_window = end_window
        self._steps_of_others = weakref.WeakKeyDictionary({other: other.clock.step for other in _open_watches})
        get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
        self._cell_events = getattr(get_ipython(), "events", None)
        if self._cell_events:
            self._cell_events.register(_IPYTHON_CELL_EVENT, self._after_cell)
        _open_watches.add(self)

    def end_windows_of_idle_sessions(self) -> None:
        """End the window of each earlier session that has not stepped since this one started."""
        for other, step_at_our_start in list(self._steps_of_others.items()):
            if other.clock.step == step_at_our_start:
                other.end_window(ANOTHER_PROFILER_STARTED)

    def close(self) -> None:
        _open_watches.discard(self)
        if self._cell_events:
            with contextlib.suppress(ValueError):
                self._cell_events.unregister(_IPYTHON_CELL_EVENT, self._after_cell)

    def _after_cell(self, result: object) -> None:
        if error := getattr(result, "error_in_exec", None):
            self.end_window(f"its cell ended with {type(error).__name__}")


def _choose_recorder(config: ProfilerConfig) -> Recorder:
    """Return the recorder that the config's `engine` key asks for."""
    if config.engine == "nsight":
        return NsightRecorder()
    if config.engine == "npu" or (config.engine == "auto" and npu_is_present()):
        return NpuRecorder()
    return KinetoRecorder()
