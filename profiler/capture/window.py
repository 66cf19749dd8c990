"""
Takes one window at a time through warm-up, recording and export.

How short of cores the process is during a capture, which distorts it.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from profiler.capture.budget import WindowBudget, pause_budget
from profiler.capture.clock import NEVER
from profiler.capture.devices import wait_for_devices
from profiler.capture.guard import Guard
from profiler.capture.ledger import Capture, Ledger, State
from profiler.capture.output import Output, describe_capture
from profiler.capture.pace import STEPS_AFTER, TIMED_STEPS, PaceAfter, UnrecordedPace
from profiler.capture.private import sigterm
from profiler.capture.private.signals import deferring_signals
from profiler.capture.private.threads import AtThreadExit, call_on_main_thread
from profiler.capture.private.torch_profiler import is_in_recorded_compiled_call, note_recording_ends
from profiler.capture.private.torch_state import in_backward
from profiler.capture.probes.torch_calls import ANY_MODULE_CALL, BACKWARD_PASS, watch_collections
from profiler.capture.publishing import Exporter, Publisher, StoppedRecording
from profiler.capture.recorders.base import Ending, Recorder
from profiler.common.accelerators import used_accelerators
from profiler.common.errors import ProfilerError, describe
from profiler.common.host import ranks_on_host
from profiler.config.schema import ProfilerConfig
from profiler.records.manifest import Crowding, Manifest
from profiler.records.schedule import Schedule, Window

_MAX_READING_SECONDS = 0.05


class CoreWatch:
    """How short of cores the process is from when this is made, as far as the kernel says."""

    def __init__(self) -> None:
        self._began, self._before = time.perf_counter(), _thread_times()

    def take(self, world_size: int) -> tuple[float, Crowding]:
        """Also returns the part of the time in which this thread was ready to run but had no core."""
        elapsed, starved, runnable = (time.perf_counter() - self._began) * 1e9, 0, 0
        for thread, (running, ready) in _thread_times().items():
            ran_before, ready_before = self._before.get(thread, (running, ready))
            runnable += running - ran_before + ready - ready_before
            starved += (ready - ready_before) * (thread == str(threading.get_native_id()))
        cores, threads = len(os.sched_getaffinity(0)), torch.get_num_threads()
        crowding = Crowding(cores, threads, ranks_on_host(world_size), round(runnable / elapsed, 2))
        return round(starved / elapsed, 3), crowding


def _thread_times() -> dict[str, tuple[int, int]]:
    """For each thread, the nanoseconds that it has run, and that it has waited for a core."""
    times = {}
    with contextlib.suppress(OSError):
        # Beside a busy thread, each read waits for the GIL.
        until = time.monotonic() + _MAX_READING_SECONDS
        for thread in [str(threading.get_native_id()), *os.listdir("/proc/self/task")]:
            with contextlib.suppress(OSError, ValueError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
                running, ready, _ = map(int, file.read(100).split())
                times[thread] = (running, ready)
            if time.monotonic() > until:
                break
    return times


ANOTHER_PROFILER = "another profiler is running in this process, and torch allows one at a time"
SETTLED_STEPS = "profiler run"
"""The source of the captures that `profiler run` adds by itself."""
_UNASKED = ("monitor", SETTLED_STEPS)
_ENDING_EARLY = "Ending a capture in the middle of a step"
_MAX_COLLECTIONS = 100_000
_EMPTY_STEP_SECONDS = 1.0
_MAX_HELD_SECONDS = 10.0
# How long a job that is ending waits for its device. Its own SIGTERM handler, which may save a checkpoint, comes next.
_HURRIED_DEVICE_SECONDS = 3.0


@dataclass
class _Recording:
    capture: Capture
    thread: int = field(default_factory=threading.get_ident)
    began: float = field(default_factory=time.perf_counter)
    cores: CoreWatch = field(default_factory=CoreWatch)
    collections: list[tuple[int, int, int, int]] = field(default_factory=list)
    end_asked: str | None = None
    """Why it should end at once. Another thread can only ask."""
    ended: threading.Event = field(default_factory=threading.Event)
    other_threads_stepped: bool = False


@dataclass
class _AwaitingPace:
    """A capture with too few steps before it. It is published once the steps after it have been timed."""

    manifest: Manifest
    from_step: int


class Owner(sigterm.Saver, Protocol):
    """The session. What begins outside step() goes through it, since it has the lock."""

    def before_opening(self) -> None: ...

    def on_thread_exit(self) -> None: ...

    def end_if_asked(self, is_before_backward: bool = False) -> None: ...


class WindowDriver:
    """The caller holds the session's lock. Torch ties a recording to one thread, which alone may end it."""

    def __init__(
        self,
        config: ProfilerConfig,
        recorder: Recorder,
        schedule: Schedule,
        output: Output,
        ledger: Ledger,
        publisher: Publisher,
        owner: Owner,
    ) -> None:
        self.recorder = recorder
        self.exporter = Exporter(output, ledger, publisher)
        self.window: Window | None = None
        self.is_exiting = False
        self.has_default_window = False
        """Nobody has chosen the schedule's steps."""
        self.has_cut_a_capture = False
        """One has ended before its last step, while the job went on."""
        self._config, self._schedule, self._output, self._ledger = config, schedule, output, ledger
        self._publisher, self._owner = publisher, owner
        self._recording: _Recording | None = None
        self._budget: WindowBudget | None = None
        self._budget_observers = contextlib.ExitStack()
        self._is_guarding = False
        self._opening_seconds = 0.0
        self._pace, self._pace_after = UnrecordedPace(output.position.world_size), PaceAfter([])
        self._first_step: int | None = None
        self._awaiting_pace: _AwaitingPace | None = None
        self._thread_storage = threading.local()
        self._stop_timing_collections: Callable[[], None] = lambda: None

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    @property
    def records_this_thread(self) -> bool:
        recording = self._recording
        return recording is not None and recording.thread == threading.get_ident()

    @property
    def wake(self) -> int:
        if self.window or self._is_guarding or self._awaiting_pace or not self._pace_after.is_over:
            return 0
        return min((window.warm_up_from - TIMED_STEPS for window in self._schedule.pending()[:1]), default=NEVER)

    def advance(self, step: int) -> None:
        """Step `step` begins."""
        if not self._recording:
            self._time_step(step)
        is_disturbed = bool(self.window) or self.exporter.is_busy or self._publisher.is_busy
        if not self._pace_after.is_over and (warning := self._pace_after.mark(is_disturbed)):
            self._ledger.warn(warning, "slower after a capture")
        if self.window:
            self._continue(self.window, step)
        while not self.window and (pending := self._schedule.pending()) and step >= pending[0].warm_up_from:
            if not self._try_window(pending[0], step):
                break

    def stop_timing_steps(self) -> None:
        self._pace.pause()
        if awaiting := self._awaiting_pace:
            self._awaiting_pace = None
            self._pace.write_into(awaiting.manifest)
            self._publisher.release()

    def close(self, step: int, reason: str | None, job_goes_on: bool = False) -> None:
        """End the open window if this thread may. `reason` says why it ends early."""
        window, recording = self.window, self._recording
        if window is None or (recording and not self.records_this_thread):
            return
        is_displaced = self.recorder.was_displaced()
        if is_displaced and self.recorder.is_taken():
            return  # Stopping now would crash the other profiler.
        self._stop_timing_collections()
        if recording:
            note_recording_ends()
        with deferring_signals(interrupts=True):
            try:
                if recording is None:
                    self.recorder.end(self._ending(self._wait_for_devices(job_goes_on)))
                elif is_displaced:
                    self.recorder.discard_displaced()
                    self._ledger.fail(recording.capture, "failed", ANOTHER_PROFILER)
                else:
                    self._save(window, recording, step, reason, job_goes_on)
            except Exception as error:
                self._fail(window, "failed", describe(error))
            finally:
                if recording:
                    self._schedule.finish(window)
                self._reset()

    def set_paused(self, is_paused: bool) -> None:
        """Torch synchronises the device for this, so it is left out beside one that does not finish."""
        if self.records_this_thread and self._wait_for_devices(job_goes_on=True) is None:
            self.recorder.set_paused(is_paused)

    def close_if_asked(self, step: int) -> None:
        if self._recording and self._recording.end_asked:
            self.close(step, self._recording.end_asked, job_goes_on=True)

    def ask_to_end(self, reason: str) -> bool:
        """The recording ends at its thread's next step. False if there is none."""
        if recording := self._recording:
            recording.end_asked = reason
        return recording is not None

    def close_or_ask(self, step: int, reason: str) -> threading.Event | None:
        """End the window now. A warm-up is dropped, and its window tried again later.

        Another thread's recording is asked to end at its next step. The event says when it has.
        """
        recording = self._recording
        if recording and not self.records_this_thread:
            self.ask_to_end(reason)
            return None if self.recorder.was_displaced() else recording.ended
        self.close(step, reason)
        return None

    def release_sigterm_if_safe(self) -> None:
        """From any thread, without the lock."""

        def is_safe() -> bool:
            is_unclaimed = sigterm.is_fatal() and self._publisher.has_unclaimed_exports
            return not (self.window or self.exporter.is_busy or is_unclaimed)

        self._is_guarding = not sigterm.release(self._owner, is_safe)

    def leave_in_child(self) -> None:
        self._stop_timing_collections()
        self._pace.pause()
        self._budget_observers.close()
        self._recording = self.window = self._awaiting_pace = None
        self._is_guarding = False
        self.recorder.leave_in_child()

    def _time_step(self, step: int) -> None:
        self._first_step = step if self._first_step is None else self._first_step
        is_near = any(step >= window.warm_up_from - TIMED_STEPS for window in self._schedule.pending()[:1])
        if is_near or self._awaiting_pace:
            self._pace.mark(step, counts=step > self._first_step)
        if self._awaiting_pace and step >= self._awaiting_pace.from_step + STEPS_AFTER:
            self.stop_timing_steps()

    def _try_window(self, window: Window, step: int) -> bool:
        """Open the window or give up on it. False means: look again at the next step."""
        if step >= window.end or (window.plan is not None and step > window.start):
            self._give_up(window, "missed", f"this rank was at step {step} when it could first begin")
        elif obstacle := self._obstacle(is_due=step >= window.start):
            if step < window.start:
                return False
            self._give_up(window, "skipped", obstacle)
        else:
            self.window, began = window, time.perf_counter()
            self._run_recorder(window, step, lambda: self.recorder.begin(window, step, self._output.files(window)))
            self._opening_seconds = time.perf_counter() - began
        return True

    def _obstacle(self, is_due: bool) -> str | None:
        if is_in_recorded_compiled_call():
            return "the capture before it ended inside the same call of a compiled function. Leave a step between them"
        # The job would rather lose a warm-up step than wait. For the window itself it waits, up to half a pause.
        if self.exporter.is_busy and not self.exporter.wait(pause_budget(self._config) / 2 * is_due):
            return "the capture before it is still being exported. Leave more steps between windows"
        self._owner.before_opening()
        if self.recorder.is_taken():
            return ANOTHER_PROFILER
        if danger := self.recorder.why_unsafe():
            return danger
        if self._publisher.backlog_bytes >= self._config.max_backlog_mb * 1e6:
            return f"raw exports waiting for the worker have reached max_backlog_mb ({self._config.max_backlog_mb:g})"
        return None

    def _continue(self, window: Window, step: int) -> None:
        recording = self._recording
        if recording and not self.records_this_thread:
            recording.other_threads_stepped = True
        elif recording is None and step >= window.end:
            self.close(step, None)  # Other threads' steps have passed it during its warm-up.
        elif recording is None and step >= window.start and self._budget and (cause := self._budget.end_warm_up()):
            self.has_cut_a_capture = True
            self.close(step, None)
            self._give_up(window, "skipped", cause)
        elif recording and (step >= window.end or self._reason_to_end(recording)):
            self.close(step, recording.end_asked, job_goes_on=True)
        else:
            self._run_recorder(window, step, lambda: self.recorder.step(step))

    def _reason_to_end(self, recording: _Recording) -> str | None:
        recording.end_asked = recording.end_asked or self.recorder.lost_events()
        if self._budget and not recording.end_asked:
            recording.end_asked = self._budget.excess_after_step() or recording.end_asked
        return recording.end_asked

    def _start_budget(self, window: Window) -> WindowBudget:
        is_default = window.source in _UNASKED or (window.source == "schedule" and self.has_default_window)
        world_size = self._output.position.world_size
        self._budget = WindowBudget(self._config, window.options, is_default, world_size, self._on_excess)
        self._budget_observers.callback(BACKWARD_PASS.observe("Keeping a capture to its budget", self._on_backward))
        return self._budget

    def _on_backward(self, _: object) -> None:
        budget = self._budget
        recording = self._recording
        if budget is None or in_backward() or (recording and not self.records_this_thread):
            return
        if (reason := budget.excess_before_backward()) and recording:
            recording.end_asked = recording.end_asked or reason
        if recording and recording.end_asked:
            self._owner.end_if_asked(is_before_backward=True)

    def _on_excess(self, reason: str) -> None:
        """On the budget's thread. The step may go on for long, so the recording thread is interrupted in it."""
        if recording := self._recording:
            is_new = recording.end_asked is None
            recording.end_asked = recording.end_asked or reason
            if recording.thread == threading.main_thread().ident:
                call_on_main_thread(lambda: Guard(_ENDING_EARLY).run(self._owner.end_if_asked))
            elif is_new:
                self._budget_observers.callback(ANY_MODULE_CALL.observe(_ENDING_EARLY, self._on_module_call))

    def _on_module_call(self, _: object) -> None:
        """Python interrupts no thread but the main one. So another ends its capture as it calls its next module."""
        if self.records_this_thread:
            self._owner.end_if_asked()

    def _run_recorder(self, window: Window, step: int, action: Callable[[], None]) -> None:
        is_first = step >= window.start and self._recording is None
        with deferring_signals(interrupts=self._recording is None):
            try:
                budget = self._budget or self._start_budget(window)
                if is_first:
                    self._prepare_recording(window)
                if self._recording:
                    self._recording.capture.steps.append(step)
                action()
                if is_first:
                    budget.begin_recording()
            except Exception as error:
                self._give_up(window, "failed", describe(error))
                self._reset()

    def _prepare_recording(self, window: Window) -> None:
        self.stop_timing_steps()
        sigterm.hold_back(self._owner)
        self._is_guarding = True
        self._wait_for_devices(job_goes_on=True)  # Or the trace would begin with kernels of the step before.
        self._recording = _Recording(self._ledger.add(Capture([], "recording"), window.plan))
        self._stop_timing_collections = watch_collections(self._note_collection)
        if not hasattr(self._thread_storage, "at_exit"):
            self._thread_storage.at_exit = AtThreadExit(self._owner.on_thread_exit)

    def _wait_for_devices(self, job_goes_on: bool) -> str | None:
        usual = pause_budget(self._config)
        return wait_for_devices(
            lambda: usual if job_goes_on and not sigterm.has_come() else min(usual, _HURRIED_DEVICE_SECONDS)
        )

    def _ending(self, stuck: str | None) -> Ending:
        """A job can catch the exception that has ended its window, and go on."""
        return Ending(process_may_go_on=not (self.is_exiting or sigterm.has_come()), device_has_finished=stuck is None)

    def _save(self, window: Window, recording: _Recording, step: int, reason: str | None, job_goes_on: bool) -> None:
        paused = time.perf_counter()
        self.recorder.end_last_step()
        capture, cores = recording.capture, recording.cores.take(self._output.position.world_size)
        core_use = self._pace.core_use()
        if self._budget:
            self._budget.close()
        stuck = self._wait_for_devices(job_goes_on)
        missing = stuck or self.recorder.lost_events()
        written = self.recorder.end(self._ending(stuck))
        if recording.other_threads_stepped:
            self._ledger.warn(
                "Several threads called step(). A capture holds only the work of the thread that began it."
            )
        if step >= window.end and capture.steps[-1] < step:
            reason = None
        unfinished = capture.steps[-1] if missing or (reason and capture.steps[-1] == step) else None
        reason = ", and ".join(dict.fromkeys(filter(None, (reason, missing)))) or None
        capture.steps = [number for number in capture.steps if number != unfinished] or capture.steps
        manifest = describe_capture(self._output, window, capture.steps, self._config.keep_last)
        manifest.partial, manifest.unfinished_step = reason, unfinished
        self.has_cut_a_capture |= job_goes_on and reason is not None
        manifest.garbage_collections = recording.collections
        manifest.opening_ms = round(self._opening_seconds * 1e3, 3)
        before, self._pace = self._pace, UnrecordedPace(self._output.position.world_size)
        before.write_into(manifest)
        manifest.core_use = core_use
        if job_goes_on and not before.is_known:
            self._awaiting_pace = _AwaitingPace(manifest, from_step=step + 1)
            step_seconds = (paused - recording.began) / len(capture.steps)
            self._publisher.hold(min((STEPS_AFTER + 2) * step_seconds, _MAX_HELD_SECONDS))
        if self._pace_after.is_over and any(used_accelerators(torch)):
            self._pace_after = PaceAfter([one.seconds for one in before.steps])
        manifest.starved_share, manifest.crowding = cores
        self.recorder.add_notes(manifest)
        result = self.recorder.take_result(self._config.background_export if job_goes_on else False)
        if nothing := self.recorder.why_nothing_was_written():
            raise ProfilerError(f"{stuck}, and {nothing}" if stuck else nothing)
        if result is None:
            capture.error = reason
            self._publisher.submit_vendor_output(capture, written)
            return
        is_brief = (
            not job_goes_on
            and not stuck
            and capture.steps == [unfinished]
            and paused - recording.began < _EMPTY_STEP_SECONDS
        )
        self.exporter.submit(StoppedRecording(result, capture, self._output.files(window), manifest, paused, is_brief))

    def _give_up(self, window: Window, state: State, cause: str) -> None:
        self._schedule.finish(window)
        self.stop_timing_steps()
        self._fail(window, state, cause)

    def _fail(self, window: Window, state: State, cause: str) -> None:
        capture = self._recording.capture if self._recording else self._ledger.add(Capture([], state), window.plan)
        capture.steps = capture.steps or list(range(window.start, window.end))
        self._ledger.fail(capture, state, cause)

    def _reset(self) -> None:
        self._stop_timing_collections()
        if self._budget:
            self._budget.close()
        self._budget_observers.close()
        recording, self._recording, self.window, self._budget = self._recording, None, None, None
        with self._ledger.absorbing("Releasing the recorder"):
            self.recorder.release()
        if recording:
            recording.ended.set()

    def _note_collection(self, nanoseconds: int, generation: int) -> None:
        recording, end = self._recording, time.time_ns()
        if recording and len(recording.collections) < _MAX_COLLECTIONS:
            recording.collections.append((end - nanoseconds, end, generation, threading.get_native_id()))
