"""Take one window at a time through warm-up and recording, and hand it on for export.

A window is the steps that one capture is meant to hold. It goes this way from step() to the published trace:

1. At each step near a window, the session calls `WindowDriver.advance`. The steps just before the window are timed.
2. `_open_or_give_up` starts the recorder (recorders/), which warms up until the window's first step.
3. `_prepare_recording` makes the `Capture`. `_continue` follows each step, and the budget may end the window early.
4. `close` calls `_save`, which stops the recorder and describes the capture in a manifest.
5. publishing.py exports the events and starts the worker, which publishes the trace (worker/pipeline.py).

Torch records one thread, and only that thread can stop it. In a server it may end, or get no more requests. The
window's stack samples, which cover all threads, are then handed over to sampled.py, which finishes the capture. A
recording that is left open on an idle thread is *stranded*, and is thrown away when that thread comes back.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from profiler.capture.budget import WindowBudget, pause_budget
from profiler.capture.clock import NEVER
from profiler.capture.collectors.crowding import CrowdingMeter
from profiler.capture.devices import wait_for_devices
from profiler.capture.guard import Guard, Undo
from profiler.capture.ledger import ANOTHER_PROFILER_STARTED, Capture, Ledger, State
from profiler.capture.output import Output, describe_capture
from profiler.capture.pace import TIMED_STEPS, TIMED_STEPS_AFTER, LastingSlowdownCheck, UnrecordedPace
from profiler.capture.private import sigterm
from profiler.capture.private.signals import deferring_signals
from profiler.capture.private.threads import AtThreadExit, call_on_main_thread, start_thread
from profiler.capture.private.torch_profiler import is_in_recorded_compiled_call, mark_open_compiled_calls
from profiler.capture.private.torch_state import in_backward
from profiler.capture.probes.torch_calls import ANY_MODULE_CALL, BACKWARD_PASS, watch_garbage_collections
from profiler.capture.publishing import THREAD_ENDED, Exporter, Publisher, StoppedRecording
from profiler.capture.recorders.base import EndConditions, Recorder
from profiler.capture.sampled import SampledCaptures, StepTimes
from profiler.common.accelerators import used_accelerators
from profiler.common.errors import ProfilerError, describe
from profiler.config.schema import ProfilerConfig
from profiler.records.manifest import Manifest
from profiler.records.schedule import Schedule, Window
from profiler.records.step_on import StepFound

RUN_SOURCE = "profiler run"
"""The source of the captures that `profiler run` adds by itself."""
# Nobody has asked for the captures from these sources, so they get the default budget.
_AUTOMATIC_SOURCES = ("monitor", RUN_SOURCE)

_ANOTHER_PROFILER = "another profiler is running in this process, and torch allows one at a time"
_ENDING_EARLY = "Ending a capture in the middle of a step"

# A window that is due waits for the export before it, for this part of the pause that the job allows.
_EXPORT_WAIT_SHARE = 0.5
# How long a job that is ending waits for its device. Its own SIGTERM handler, which may save a checkpoint, comes next.
_HURRIED_DEVICE_SECONDS = 3.0
# A recording that ends with the job, this soon into its only step, may hold no work at all.
_EMPTY_STEP_SECONDS = 1.0
# A capture is held back while the steps after it are timed: for the time of this many steps, and at most this long.
_HELD_STEPS = TIMED_STEPS_AFTER + 2
_MAX_HELD_SECONDS = 10.0
# Once other threads have finished a window, the recording thread has this long to come back and stop torch.
_COME_BACK_SECONDS = 2.0
# This bounds the memory that a recording's list of garbage collections takes.
_MAX_GARBAGE_COLLECTIONS = 100_000


class DriverSession(sigterm.Saver, Protocol):
    """What the driver needs from the session. What begins outside step() goes through it, since it has the lock."""

    def before_opening(self) -> None:
        """End the abandoned windows of other sessions, which would block the one that is about to open."""

    def on_thread_exit(self) -> None:
        """End the calling thread's recording, since that thread is ending."""

    def end_if_asked(self, is_before_backward: bool = False) -> None:
        """Call `close_if_asked` in the middle of a step, if this is a safe moment."""

    def go_on_without_thread(self, has_ended: threading.Event) -> None:
        """Call `hand_over_samples`, unless the event is set by then."""


@dataclass
class _Recording:
    """The state of a window from its first recorded step on."""

    capture: Capture
    step_times: StepTimes
    thread: int = field(default_factory=threading.get_ident)
    began: float = field(default_factory=time.perf_counter)
    crowding_meter: CrowdingMeter = field(default_factory=CrowdingMeter)
    garbage_collections: list[tuple[int, int, int, int]] = field(default_factory=list)
    reason_to_end: str | None = None
    """Why it should end at once. Another thread can only ask."""
    ended: threading.Event = field(default_factory=threading.Event)
    other_threads_stepped: bool = False
    is_awaiting_thread: bool = False
    """Whether it is over, and its thread's time to come back is running."""
    is_handed_over: bool = False
    """Whether its capture goes on from the samples alone, so that torch's events are of no more use."""


class _Stop(NamedTuple):
    """What stopping the recorder has shown."""

    stuck_device: str | None
    """What to say of a device that did not finish its work in time."""
    lost_events: str | None
    """Why the last step lacks some of the device's events, if it does. A stuck device is one such reason."""
    vendor_output: list[Path]


@dataclass
class _AwaitingPace:
    """A capture with too few steps before it. It is published once the steps after it have been timed."""

    manifest: Manifest
    from_step: int


class WindowDriver:
    """Opens, follows and closes the windows of a schedule.

    The caller holds the session's lock, unless a method says otherwise. Torch ties a recording to one thread, which
    alone may end it.
    """

    def __init__(
        self,
        config: ProfilerConfig,
        recorder: Recorder,
        schedule: Schedule,
        output: Output,
        ledger: Ledger,
        publisher: Publisher,
        sampled: SampledCaptures,
        session: DriverSession,
    ) -> None:
        self.recorder = recorder
        self.exporter = Exporter(output, ledger, publisher)
        self.window: Window | None = None
        """The window that is warming up or recording."""
        self.is_exiting = False
        self.has_default_window = False
        """Whether nobody has chosen the schedule's steps."""
        self.step_on: StepFound | None = None
        """What ends the steps, under `profiler run`."""
        self.has_cut_a_capture = False
        """Whether a capture has ended before its last step, while the job went on."""
        self._config = config
        self._schedule = schedule
        self._output = output
        self._ledger = ledger
        self._publisher = publisher
        self._sampled = sampled
        self._session = session
        self._world_size = output.position.world_size
        self._is_holding_sigterm = False
        self._thread_storage = threading.local()
        self._first_stepping_thread: int | None = None
        self._steps_on_several_threads = False

        # These belong to the open window.
        self._recording: _Recording | None = None
        self._budget: WindowBudget | None = None
        self._budget_observers = contextlib.ExitStack()
        self._stop_timing_garbage_collections: Undo = lambda: None
        self._opening_seconds = 0.0

        # These time the steps around a window, to learn how fast the job is when nothing records it.
        self._first_step: int | None = None
        self._pace = UnrecordedPace(self._world_size)
        self._slowdown_check = LastingSlowdownCheck([])
        self._awaiting_pace: _AwaitingPace | None = None

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    @property
    def records_this_thread(self) -> bool:
        recording = self._recording
        return recording is not None and recording.thread == threading.get_ident()

    @property
    def is_stranded(self) -> bool:
        """Whether torch still records a thread, although the capture has gone on without it."""
        recording = self._recording
        return recording is not None and recording.is_handed_over

    @property
    def wake(self) -> int:
        """The step from which `advance` must be called. Until then, step() takes its fast path."""
        if self._sampled.counts_steps:
            return 0
        if self.window or self._is_holding_sigterm or self._awaiting_pace or not self._slowdown_check.is_over:
            return 0
        window = self._next_window()
        return window.warm_up_from - TIMED_STEPS if window else NEVER

    def advance(self, step: int) -> None:
        """Move on to `step`, which is beginning: follow the open window, and open the next one if it is due."""
        if not self._recording:
            self._time_step(step)
        self._note_stepping_thread(step)
        self._warn_if_job_stays_slower()
        self._sampled.advance(step)
        if self.window:
            self._continue(self.window, step)
        if self.is_stranded:
            self._sample_window_if_due(step)
        while not self.window:
            window = self._next_window()
            if window is None or step < window.warm_up_from:
                return
            if not self._open_or_give_up(window, step):
                return

    def close(self, step: int, reason: str | None, job_goes_on: bool = False) -> None:
        """End the open window, if this thread may. `reason` says why it ends early."""
        window = self.window
        recording = self._recording
        if window is None or (recording and not self.records_this_thread):
            return
        is_displaced = self.recorder.was_displaced()
        if is_displaced and self.recorder.is_taken():
            return  # Stopping now would crash the other profiler.
        self._stop_timing_garbage_collections()
        if recording:
            mark_open_compiled_calls()
        with deferring_signals(interrupts=True):
            try:
                if recording is None:  # A warm-up has nothing to save.
                    stuck_device = self._wait_for_devices(job_goes_on)
                    self.recorder.end(self._end_conditions(stuck_device))
                elif is_displaced:
                    self.recorder.discard_displaced()
                    self._fail(window, "failed", _ANOTHER_PROFILER)
                elif recording.is_handed_over:
                    self._stop_recorder(job_goes_on)
                else:
                    self._save(window, recording, step, reason, job_goes_on)
            except Exception as error:
                self._fail(window, "failed", describe(error))
            finally:
                if recording:
                    self._schedule.finish(window)
                self._reset()

    def close_at_thread_exit(self, step: int) -> None:
        """End the recording of the calling thread, which is ending. If other threads step, their steps are sampled."""
        recording = self._recording
        if recording and not recording.is_awaiting_thread:
            has_made_no_step = step == recording.capture.steps[0]
            if recording.other_threads_stepped or (self._steps_on_several_threads and has_made_no_step):
                self.hand_over_samples()
        self.close(step, THREAD_ENDED)

    def hand_over_samples(self) -> None:
        """Have the open window's capture go on from its stack samples alone. This does not touch torch."""
        window = self.window
        recording = self._recording
        sampler = self.recorder.sampler
        if window and recording and sampler:
            self._sampled.take_over(window, recording.capture, sampler, recording.step_times, recording.reason_to_end)
            self.recorder.give_up_sampler()
            recording.is_handed_over = True
            self._schedule.finish(window)

    def end_sampled_captures(self, reason: str) -> None:
        """At stop(), finish the captures of samples. A server's recording that could not be ended becomes one."""
        if self._recording and self._recording.other_threads_stepped:
            self.hand_over_samples()
        self._sampled.close(reason)

    def close_if_asked(self, step: int) -> None:
        """End the recording in the middle of `step`, if something has asked for that."""
        if self._recording and self._recording.reason_to_end:
            self.close(step, self._recording.reason_to_end, job_goes_on=True)

    def ask_to_end(self, reason: str) -> bool:
        """Have the recording end at its thread's next step. Return False if there is none."""
        recording = self._recording
        if recording is None:
            return False
        recording.reason_to_end = reason
        return True

    def close_or_ask(self, step: int, reason: str) -> threading.Event | None:
        """End the window now. A warm-up is dropped, and its window tried again later.

        Another thread's recording is asked to end at its next step. The event that is returned says when it has.
        """
        recording = self._recording
        if recording and not self.records_this_thread:
            self.ask_to_end(reason)
            return None if self.recorder.was_displaced() else recording.ended
        self.close(step, reason)
        return None

    def set_paused(self, is_paused: bool) -> None:
        """Pause or resume the recording, unless the device is stuck: torch synchronises the device for this."""
        if self.records_this_thread and self._wait_for_devices(job_goes_on=True) is None:
            self.recorder.set_paused(is_paused)

    def stop_timing_steps(self) -> None:
        """Stop timing unrecorded steps, and let a capture that was waiting for their times be published."""
        self._pace.pause()
        if awaiting := self._awaiting_pace:
            self._awaiting_pace = None
            self._pace.write_into(awaiting.manifest)
            self._publisher.release()

    def release_sigterm_if_safe(self) -> None:
        """Stop holding SIGTERM back, if it would lose no capture. Any thread may call this, without the lock."""

        def is_safe() -> bool:
            would_strand_an_export = sigterm.is_fatal() and self._publisher.has_unclaimed_exports
            has_open_capture = self.window is not None and not self.is_stranded
            return not (has_open_capture or self.exporter.is_busy or would_strand_an_export)

        self._is_holding_sigterm = not sigterm.release(self._session, is_safe)

    def leave_in_child(self) -> None:
        """Forget the window in the child of a fork, since it is the parent's."""
        self._stop_timing_garbage_collections()
        self._pace.pause()
        self._budget_observers.close()
        self._recording = None
        self.window = None
        self._awaiting_pace = None
        self._is_holding_sigterm = False
        self.recorder.leave_in_child()

    # Timing the steps around a window.

    def _next_window(self) -> Window | None:
        pending = self._schedule.pending()
        return pending[0] if pending else None

    def _time_step(self, step: int) -> None:
        if self._first_step is None:
            self._first_step = step
        window = self._next_window()
        is_near_window = window is not None and step >= window.warm_up_from - TIMED_STEPS
        if is_near_window or self._awaiting_pace:
            self._pace.mark(step, counts=step > self._first_step)
        if self._awaiting_pace and step >= self._awaiting_pace.from_step + TIMED_STEPS_AFTER:
            self.stop_timing_steps()

    def _warn_if_job_stays_slower(self) -> None:
        if self._slowdown_check.is_over:
            return
        is_disturbed = bool(self.window) or self.exporter.is_busy or self._publisher.is_busy
        if warning := self._slowdown_check.mark(is_disturbed):
            self._ledger.warn(warning, "slower after a capture")

    # Steps on several threads.

    def _note_stepping_thread(self, step: int) -> None:
        if step == self._first_step or self._steps_on_several_threads:
            return  # The first call is that of start().
        thread = threading.get_native_id()
        self._first_stepping_thread = self._first_stepping_thread or thread
        self._steps_on_several_threads = thread != self._first_stepping_thread

    def _note_step_of_any_thread(self, window: Window, recording: _Recording, step: int) -> None:
        recording.step_times.note(step)
        if self.records_this_thread:
            return
        recording.other_threads_stepped = True
        if step >= window.end:
            self._await_thread(recording)

    def _await_thread(self, recording: _Recording) -> None:
        """End the samples of a recording that is over, and hand them over unless its thread comes back soon."""
        if recording.is_awaiting_thread:
            return
        recording.is_awaiting_thread = True
        if sampler := self.recorder.sampler:
            sampler.end()

        def wait() -> None:
            if not recording.ended.wait(_COME_BACK_SECONDS):
                self._session.go_on_without_thread(recording.ended)

        with contextlib.suppress(RuntimeError):  # Python starts no thread while it is exiting.
            start_thread("come-back", wait)

    def _sample_window_if_due(self, step: int) -> None:
        """Capture a window from samples alone, since torch allows no recording beside the stranded one."""
        window = self._next_window()
        if window and step >= window.start:
            self._schedule.finish(window)
            self._sampled.begin(_moved_to(window, step))

    # Opening a window.

    def _open_or_give_up(self, window: Window, step: int) -> bool:
        """Open the window, or give up on it. Return False if neither was done, and the next step is to look again."""
        # A window that the ranks have agreed on, in a plan of the control folder, is not begun late.
        is_agreed = window.plan is not None
        if is_agreed and step > window.start and self._steps_on_several_threads and self._world_size == 1:
            # Threads that step at once can pass a short window while it opens, and no other rank counts on its steps.
            self._schedule.finish(window)
            self._schedule.add(_moved_to(window, step))
            return True
        if step >= window.end or (is_agreed and step > window.start):
            self._give_up(window, "missed", f"this rank was at step {step} when it could first begin")
            return True
        is_due = step >= window.start
        if obstacle := self._find_obstacle(is_due):
            if not is_due:
                return False
            self._give_up(window, "skipped", obstacle)
            return True
        self.window = window
        began = time.perf_counter()
        self._run_recorder(window, step, lambda: self.recorder.begin(window, step, self._output.files(window)))
        self._opening_seconds = time.perf_counter() - began
        return True

    def _find_obstacle(self, is_due: bool) -> str | None:
        """Return why no window can open now, if none can. `is_due` is False while only its warm-up is at stake."""
        if is_in_recorded_compiled_call():
            return "the capture before it ended inside the same call of a compiled function. Leave a step between them"
        if self.exporter.is_busy:
            # The job would rather lose a warm-up step than wait.
            wait_seconds = pause_budget(self._config) * _EXPORT_WAIT_SHARE if is_due else 0.0
            if not self.exporter.wait(wait_seconds):
                return "the capture before it is still being exported. Leave more steps between windows"
        self._session.before_opening()
        if self.recorder.is_taken():
            return _ANOTHER_PROFILER
        if danger := self.recorder.why_unsafe():
            return danger
        if self._publisher.backlog_bytes >= self._config.max_backlog_mb * 1e6:
            return f"raw exports waiting for the worker have reached max_backlog_mb ({self._config.max_backlog_mb:g})"
        return None

    def _run_recorder(self, window: Window, step: int, begin_or_step: Callable[[], None]) -> None:
        """Take the recorder into `step`. If that fails, the window is given up and the job goes on."""
        is_first_recorded_step = step >= window.start and self._recording is None
        with deferring_signals(interrupts=self._recording is None):
            try:
                budget = self._budget or self._start_budget(window)
                if is_first_recorded_step:
                    self._prepare_recording(window)
                if self._recording:
                    self._recording.capture.steps.append(step)
                begin_or_step()
                if is_first_recorded_step:
                    budget.begin_recording()
                if is_first_recorded_step and self._recording:
                    self._recording.step_times.note(step)
            except Exception as error:
                self._give_up(window, "failed", describe(error))
                self._reset()

    def _prepare_recording(self, window: Window) -> None:
        self.stop_timing_steps()
        sigterm.hold_back(self._session)
        self._is_holding_sigterm = True
        self._wait_for_devices(job_goes_on=True)  # Otherwise the trace would begin with kernels of the step before.
        capture = self._ledger.add(Capture([], "recording"), window.plan)
        self._recording = _Recording(capture, StepTimes(window.end))
        self._stop_timing_garbage_collections = watch_garbage_collections(self._note_garbage_collection)
        if not hasattr(self._thread_storage, "at_exit"):
            self._thread_storage.at_exit = AtThreadExit(self._session.on_thread_exit)

    # Following an open window.

    def _continue(self, window: Window, step: int) -> None:
        recording = self._recording
        if recording is None:
            self._continue_warm_up(window, step)
            return
        if not recording.is_handed_over:
            self._note_step_of_any_thread(window, recording, step)
        if not self.records_this_thread:
            return
        if step >= window.end or recording.is_handed_over or self._should_end_early(recording):
            self.close(step, recording.reason_to_end, job_goes_on=True)
        else:
            self._run_recorder(window, step, lambda: self.recorder.step(step))

    def _continue_warm_up(self, window: Window, step: int) -> None:
        if step >= window.end:  # Other threads' steps have passed the window.
            self.close(step, None)
            return
        if step >= window.start and self._budget:
            excess = self._budget.end_warm_up()
            if excess:
                self.has_cut_a_capture = True
                self.close(step, None)
                self._give_up(window, "skipped", excess)
                return
        self._run_recorder(window, step, lambda: self.recorder.step(step))

    def _should_end_early(self, recording: _Recording) -> bool:
        """Look for a reason to end the recording between two steps, and leave it in `reason_to_end`."""
        # The budget's thread may give a reason during either call, which must not be overwritten with None.
        if not recording.reason_to_end:
            recording.reason_to_end = self.recorder.lost_events() or recording.reason_to_end
        if self._budget and not recording.reason_to_end:
            recording.reason_to_end = self._budget.excess_after_step() or recording.reason_to_end
        return bool(recording.reason_to_end)

    def _note_garbage_collection(self, duration_ns: int, generation: int) -> None:
        recording = self._recording
        end_ns = time.time_ns()
        if recording and len(recording.garbage_collections) < _MAX_GARBAGE_COLLECTIONS:
            recording.garbage_collections.append((end_ns - duration_ns, end_ns, generation, threading.get_native_id()))

    # Keeping a window to its budget. The `_on_` methods are called inside a step, without the lock.

    def _start_budget(self, window: Window) -> WindowBudget:
        is_default = window.source in _AUTOMATIC_SOURCES or (window.source == "schedule" and self.has_default_window)
        self._budget = WindowBudget(self._config, window.options, is_default, self._world_size, self._on_excess)
        self._budget_observers.callback(BACKWARD_PASS.observe("Keeping a capture to its budget", self._on_backward))
        return self._budget

    def _on_backward(self, _: object) -> None:
        """End the recording just before a backward pass, if it is over its budget or has been asked to end."""
        budget = self._budget
        recording = self._recording
        if budget is None or in_backward() or (recording and not self.records_this_thread):
            return
        excess = budget.excess_before_backward()
        if recording is None:
            return
        if excess and not recording.reason_to_end:
            recording.reason_to_end = excess
        if recording.reason_to_end:
            self._session.end_if_asked(is_before_backward=True)

    def _on_excess(self, reason: str) -> None:
        """Interrupt the recording thread, whose step may go on for long. This runs on the budget's thread."""
        recording = self._recording
        if recording is None:
            return
        is_first_request = recording.reason_to_end is None
        if not recording.reason_to_end:
            recording.reason_to_end = reason
        if recording.other_threads_stepped:
            self._await_thread(recording)
        if recording.thread == threading.main_thread().ident:
            call_on_main_thread(lambda: Guard(_ENDING_EARLY).run(self._session.end_if_asked))
        elif is_first_request:
            # Python interrupts no thread but the main one. So another ends its capture as it calls its next module.
            self._budget_observers.callback(ANY_MODULE_CALL.observe(_ENDING_EARLY, self._on_module_call))

    def _on_module_call(self, _: object) -> None:
        if self.records_this_thread:
            self._session.end_if_asked()

    # Closing a window.

    def _save(self, window: Window, recording: _Recording, step: int, reason: str | None, job_goes_on: bool) -> None:
        """Stop the recorder, describe the capture in a manifest, and hand both on. The job stands still meanwhile."""
        paused_at = time.perf_counter()
        recorded_seconds = paused_at - recording.began
        capture = recording.capture
        self.recorder.end_last_step()
        core_shortage = recording.crowding_meter.read(self._world_size)
        core_use = self._pace.core_use()
        stop = self._stop_recorder(job_goes_on)
        if recording.other_threads_stepped:
            self._ledger.log_once(
                "Steps run on several threads. A capture's operators are only the work of the thread that began it, "
                "and the other threads are counted from stack samples."
            )

        partial, unfinished_step = _find_what_is_missing(window, capture.steps[-1], step, reason, stop.lost_events)
        finished_steps = [number for number in capture.steps if number != unfinished_step]
        capture.steps = finished_steps or capture.steps
        manifest = describe_capture(self._output, window, capture.steps, self._config.keep_last)
        if partial and job_goes_on:
            self.has_cut_a_capture = True
        manifest.step_on = self.step_on
        manifest.partial = partial
        if recording.other_threads_stepped:
            manifest.thread_steps = recording.step_times.finished()
        manifest.unfinished_step = unfinished_step
        manifest.garbage_collections = recording.garbage_collections
        manifest.opening_ms = round(self._opening_seconds * 1e3, 3)
        manifest.core_use = core_use
        manifest.starved_share = core_shortage.starved_share
        manifest.crowding = core_shortage.crowding
        self._note_pace(manifest, step, recorded_seconds, job_goes_on)
        self.recorder.add_notes(manifest)

        in_background = self._config.background_export if job_goes_on else False
        result = self.recorder.take_result(in_background)
        if cause := self.recorder.why_nothing_was_written():
            raise ProfilerError(f"{stop.stuck_device}, and {cause}" if stop.stuck_device else cause)
        if result is None:
            capture.error = partial
            self._publisher.submit_vendor_output(capture, stop.vendor_output)
            return
        has_barely_begun = capture.steps == [unfinished_step] and recorded_seconds < _EMPTY_STEP_SECONDS
        may_be_empty = has_barely_begun and not job_goes_on and not stop.stuck_device
        files = self._output.files(window)
        made_way = reason == ANOTHER_PROFILER_STARTED
        self.exporter.submit(StoppedRecording(result, capture, files, manifest, paused_at, may_be_empty, made_way))

    def _stop_recorder(self, job_goes_on: bool) -> _Stop:
        if self._budget:
            self._budget.close()
        stuck_device = self._wait_for_devices(job_goes_on)
        lost_events = stuck_device or self.recorder.lost_events()
        vendor_output = self.recorder.end(self._end_conditions(stuck_device))
        return _Stop(stuck_device, lost_events, vendor_output)

    def _note_pace(self, manifest: Manifest, step: int, recorded_seconds: float, job_goes_on: bool) -> None:
        """Note how fast the steps before the window were. If there were too few, time those after it too."""
        pace_before = self._pace
        self._pace = UnrecordedPace(self._world_size)
        pace_before.write_into(manifest)
        if job_goes_on and not pace_before.is_known:
            self._awaiting_pace = _AwaitingPace(manifest, from_step=step + 1)
            step_seconds = recorded_seconds / len(manifest.steps)
            self._publisher.hold(min(_HELD_STEPS * step_seconds, _MAX_HELD_SECONDS))
        if self._slowdown_check.is_over and any(used_accelerators(torch)):
            self._slowdown_check = LastingSlowdownCheck([timed.seconds for timed in pace_before.steps])

    def _wait_for_devices(self, job_goes_on: bool) -> str | None:
        """Wait for the devices to finish their work. If one does not in time, return what to say of it."""
        usual_seconds = pause_budget(self._config)

        def allowed_seconds() -> float:
            # SIGTERM may come during the wait, which shortens it.
            if job_goes_on and not sigterm.is_held_back():
                return usual_seconds
            return min(usual_seconds, _HURRIED_DEVICE_SECONDS)

        return wait_for_devices(allowed_seconds)

    def _end_conditions(self, stuck_device: str | None) -> EndConditions:
        # A job can catch the exception that has ended its window, and go on. So only an exit or SIGTERM rules that out.
        is_ending = self.is_exiting or sigterm.is_held_back()
        return EndConditions(process_may_go_on=not is_ending, device_has_finished=stuck_device is None)

    def _give_up(self, window: Window, state: State, cause: str) -> None:
        """Take the window off the schedule, and report why it has no trace."""
        self._schedule.finish(window)
        self.stop_timing_steps()
        self._fail(window, state, cause)

    def _fail(self, window: Window, state: State, cause: str) -> None:
        """Report why the window has no trace. If it never got as far as recording, it gets its `Capture` here."""
        if self.is_stranded:
            return  # Its trace is made of samples, and does not depend on torch.
        capture = self._recording.capture if self._recording else self._ledger.add(Capture([], state), window.plan)
        capture.steps = capture.steps or list(range(window.start, window.end))
        self._ledger.fail(capture, state, cause)

    def _reset(self) -> None:
        """Leave the window, however far it got."""
        self._stop_timing_garbage_collections()
        if self._budget:
            self._budget.close()
        self._budget_observers.close()
        recording = self._recording
        self._recording = None
        self.window = None
        self._budget = None
        with self._ledger.absorbing("Releasing the recorder"):
            self.recorder.release()
        if recording:
            recording.ended.set()


def _moved_to(window: Window, step: int) -> Window:
    """Return a window like this one that begins at `step`."""
    return dataclasses.replace(window, start=step, end=step + window.end - window.start)


def _find_what_is_missing(
    window: Window, last_recorded_step: int, step: int, reason: str | None, lost_events: str | None
) -> tuple[str | None, int | None]:
    """Return why a capture that ends at `step` is partial, and which of its steps is unfinished. Each may be None."""
    if step >= window.end and last_recorded_step < step:
        reason = None  # It has all of its steps, whatever has asked it to end.
    ends_inside_a_step = reason and last_recorded_step == step
    unfinished_step = last_recorded_step if lost_events or ends_inside_a_step else None
    if reason and lost_events and reason != lost_events:
        return f"{reason}, and {lost_events}", unfinished_step
    return reason or lost_events or None, unfinished_step
