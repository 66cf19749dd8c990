"""Takes one window at a time through warm-up, recording and export."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from profiler.capture.clock import NEVER
from profiler.capture.process.gc_timer import CollectionTimer
from profiler.capture.process.sigterm import TerminationGuard
from profiler.capture.process.threads import AtThreadExit
from profiler.capture.publishing.export import describe_capture, discard, export_raw, holds_no_work
from profiler.capture.publishing.ledger import Capture, Ledger, State
from profiler.capture.publishing.output import Output
from profiler.capture.publishing.publisher import Publisher
from profiler.capture.recorders.base import Recorder
from profiler.capture.schedule import Schedule, Window
from profiler.config.schema import ProfilerConfig
from profiler.errors import describe
from profiler.logs import log
from profiler.store.manifest import write_manifest

ANOTHER_PROFILER = "another profiler is running in this process, and torch allows one at a time"
_MAKING_WAY = "another profiler started in this process"
_MAX_LINGERING_STEPS = 100
_MAX_COLLECTIONS = 100_000
# A loop that ends right after step() leaves a step open with nothing in it.
_EMPTY_STEP_SECONDS = 1.0


@dataclass
class _Recording:
    capture: Capture
    thread: int = field(default_factory=threading.get_ident)
    began: float = field(default_factory=time.perf_counter)
    collections: list[tuple[int, int, int, int]] = field(default_factory=list)
    ending: tuple[int, str | None] | None = None
    """The step and the reason, once it is over and only waits for a collective that it began."""
    made_way: threading.Event | None = None
    other_threads_stepped: bool = False


class WindowDriver:
    """The caller holds the coordinator's lock. Torch ties a recording to one thread, which alone may end it."""

    def __init__(
        self,
        config: ProfilerConfig,
        recorder: Recorder,
        schedule: Schedule,
        output: Output,
        ledger: Ledger,
        publisher: Publisher,
        guard: TerminationGuard,
        on_thread_exit: Callable[[], None],
    ) -> None:
        self.recorder = recorder
        self.window: Window | None = None
        self._config = config
        self._schedule = schedule
        self._output = output
        self._ledger = ledger
        self._publisher = publisher
        self._guard = guard
        self._on_thread_exit = on_thread_exit
        self._recording: _Recording | None = None
        self._opening_seconds = 0.0
        self._thread_storage = threading.local()
        self._gc_timer = CollectionTimer(self._note_collection)

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    @property
    def records_this_thread(self) -> bool:
        recording = self._recording
        return recording is not None and recording.thread == threading.get_ident()

    @property
    def is_lingering(self) -> bool:
        return self._recording is not None and self._recording.ending is not None and self.records_this_thread

    @property
    def wake(self) -> int:
        if self.window:
            return 0
        return min((window.warm_up_from for window in self._schedule.pending()[:1]), default=NEVER)

    def advance(self, step: int) -> None:
        """Step `step` begins."""
        if self.window:
            self._continue(self.window, step)
        while not self.window and step >= self.wake and self._try_window(self._schedule.pending()[0], step):
            pass

    def close(self, step: int, reason: str | None, is_last_chance: bool = False) -> None:
        """End the open window if this thread may. `reason` says why it ends early."""
        window, recording = self.window, self._recording
        if window is None or (recording and not self.records_this_thread):
            return
        is_displaced = self.recorder.was_displaced()
        if is_displaced and self.recorder.is_taken():
            return  # Stopping now would crash the other profiler.
        self._gc_timer.stop()
        if recording and not is_displaced:
            step, reason = recording.ending = recording.ending or (step, reason)
            if not is_last_chance and self.recorder.has_collective_in_flight():
                return
        with self._guard.holding(interrupts=True):
            try:
                if recording is None:
                    self.recorder.end()
                elif is_displaced:
                    self.recorder.discard_displaced()
                    self._ledger.fail(recording.capture, "failed", ANOTHER_PROFILER)
                else:
                    self._save(window, recording, step, reason)
            except Exception as error:
                self._fail(window, "failed", describe(error))
            finally:
                self._reset()
                if recording:
                    self._schedule.finish(window, step)
                    if recording.made_way:
                        recording.made_way.set()

    def make_way(self, step: int) -> threading.Event | None:
        """Another profiler is about to start. A warm-up is dropped, and its window tried again later.

        Another thread's recording is asked to end at its next step. The event says when it has.
        """
        if self._recording and not self.records_this_thread:
            self._recording.made_way = self._recording.made_way or threading.Event()
            return None if self.recorder.was_displaced() else self._recording.made_way
        self.close(step, _MAKING_WAY)
        return None

    def leave_in_child(self) -> None:
        self._gc_timer.stop()
        self._recording = self.window = None
        self.recorder.leave_in_child()

    def _try_window(self, window: Window, step: int) -> bool:
        """Open the window or give up on it. False means: look again at the next step."""
        if window.plan is not None and step > window.start:
            self._give_up(window, step, "missed", f"this rank was at step {step} when it could first begin")
        elif obstacle := self._obstacle():
            if step < window.start:
                return False
            self._give_up(window, step, "skipped", obstacle)
        else:
            self.window, began = window, time.perf_counter()
            self._run_recorder(window, step, lambda: self.recorder.begin(window, step, self._output.files(window)))
            self._opening_seconds = time.perf_counter() - began
        return True

    def _obstacle(self) -> str | None:
        if self.recorder.is_taken():
            return ANOTHER_PROFILER
        if self._publisher.backlog_bytes >= self._config.max_backlog_mb * 1e6:
            return f"raw exports waiting for the worker have reached max_backlog_mb ({self._config.max_backlog_mb:g})"
        return None

    def _continue(self, window: Window, step: int) -> None:
        recording = self._recording
        if recording and not self.records_this_thread:
            recording.other_threads_stepped = True
        elif recording and (step >= window.end or recording.made_way or recording.ending):
            self.close(step, _MAKING_WAY if recording.made_way else None, step >= window.end + _MAX_LINGERING_STEPS)
        else:
            self._run_recorder(window, step, lambda: self.recorder.step(step))

    def _run_recorder(self, window: Window, step: int, action: Callable[[], None]) -> None:
        is_first = step >= window.start and self._recording is None
        with self._guard.holding(interrupts=self._recording is None):
            try:
                if is_first:
                    self._prepare_recording(window)
                if self._recording:
                    self._recording.capture.steps.append(step)
                action()
            except Exception as error:
                self._give_up(window, step, "failed", describe(error))
                self._reset()

    def _prepare_recording(self, window: Window) -> None:
        self._recording = _Recording(self._ledger.add(Capture([], "recording"), window.plan))
        self._guard.install()
        self._gc_timer.start()
        if not hasattr(self._thread_storage, "at_exit"):
            self._thread_storage.at_exit = AtThreadExit(self._on_thread_exit)

    def _save(self, window: Window, recording: _Recording, step: int, reason: str | None) -> None:
        paused = time.perf_counter()
        capture = recording.capture
        written = self.recorder.end()
        if recording.other_threads_stepped:
            self._ledger.warn(
                "Several threads called step(). A capture holds only the work of the thread that began it."
            )
        if step >= window.end and capture.steps[-1] < step:
            reason = None
        unfinished = capture.steps[-1] if reason and capture.steps[-1] == step else None
        capture.steps = [number for number in capture.steps if number != unfinished] or capture.steps
        if not self.recorder.exports_raw:
            capture.error = reason
            self._publisher.submit_vendor_output(capture, written)
            return
        manifest = describe_capture(self._output, window, capture.steps, self._config.keep_last)
        manifest.partial, manifest.unfinished_step = reason, unfinished
        manifest.garbage_collections = recording.collections
        files = export_raw(self.recorder, self._output, window, manifest)
        is_brief = capture.steps == [unfinished] and paused - recording.began < _EMPTY_STEP_SECONDS
        if is_brief and manifest.partial == reason and holds_no_work(files.raw):
            discard(files)
            capture.state, capture.error = "missed", f"{reason} before any work of step {step}"
            return
        manifest.opening_ms = round(self._opening_seconds * 1e3, 3)
        manifest.pause_ms = round((time.perf_counter() - paused) * 1e3, 3)
        with contextlib.suppress(OSError):  # The export may have filled the disk. The first manifest will do.
            write_manifest(files.manifest, manifest)
        if manifest.partial:
            log.warning(
                "Rank %d: the capture at step %d is partial: %s.", manifest.rank, window.start, manifest.partial
            )
        self._publisher.submit(capture, files, manifest)

    def _give_up(self, window: Window, step: int, state: State, cause: str) -> None:
        self._schedule.finish(window, step)
        self._fail(window, state, cause)

    def _fail(self, window: Window, state: State, cause: str) -> None:
        capture = self._recording.capture if self._recording else self._ledger.add(Capture([], state), window.plan)
        capture.steps = capture.steps or list(range(window.start, window.end))
        self._ledger.fail(capture, state, cause)

    def _reset(self) -> None:
        self._gc_timer.stop()
        self._recording = self.window = None
        with self._ledger.absorbing("Releasing the recorder"):
            self.recorder.release()
        self._guard.uninstall()

    def _note_collection(self, start: int, end: int, generation: int) -> None:
        recording = self._recording
        if recording and len(recording.collections) < _MAX_COLLECTIONS:
            recording.collections.append((start, end, generation, threading.get_native_id()))
