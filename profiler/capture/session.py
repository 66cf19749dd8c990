"""Everything between one start() and its stop(), on a rank that has something to do."""

import atexit
import contextlib
import multiprocessing.util
import os
import shlex
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from profiler.capture.clock import NEVER, StepClock
from profiler.capture.engines.allocator import AllocatorSnapshots
from profiler.capture.engines.choice import choose_engine
from profiler.capture.engines.runtime import in_backward
from profiler.capture.engines.stranded import skip_native_destructors_at_exit
from profiler.capture.ledger import Capture, Ledger
from profiler.capture.listener import Listener
from profiler.capture.monitor.monitor import Monitor
from profiler.capture.output import open_output
from profiler.capture.publisher import Publisher
from profiler.capture.ranks import Position
from profiler.capture.recorder import Recorder
from profiler.capture.signals import TerminationGuard, absorb_signal
from profiler.capture.windows import Agenda, Window
from profiler.config.schema import ProfilerConfig
from profiler.config.values import ALL_RANKS, is_url
from profiler.logs import log

# Launchers follow SIGTERM with SIGKILL, torchrun after 30 s. The worker outlives both.
_SIGTERM_WAIT_SECONDS = 15.0
# How long a profiler that starts on another thread is kept waiting for the recording thread's next step.
MAKE_WAY_SECONDS = 5.0
_LINGER_SECONDS = 2.0


def is_selected(ranks: tuple[int, ...], rank: int) -> bool:
    return ranks == ALL_RANKS or rank in ranks


class Session:
    def __init__(
        self,
        config: ProfilerConfig,
        position: Position,
        clock: StepClock,
        captures: list[Capture],
        snapshots: AllocatorSnapshots | None,
        earlier: list["Session"],
    ) -> None:
        """`earlier` were stopped with a capture still open. This session's steps give them the chance to end it."""
        self.is_stopped = False
        self.ledger = Ledger(captures, clock, position.rank, config.strict)
        self.monitor: Monitor | None = None
        self._config = config
        self._clock = clock
        self._first_step = clock.step
        self._snapshots = snapshots
        self._earlier = earlier
        self._lock = threading.RLock()
        self._is_busy = self._is_finished = False
        self._guard = TerminationGuard(self._save_before_termination)
        self._agenda = Agenda(config.static_param if config.profile_type == "static" else None, clock.step)
        self._recorder: Recorder | None = None
        self._publisher: Publisher | None = None
        self._listener: Listener | None = None
        self._save_path = ""
        if config.enable:
            self._set_up(position)
        _hook_into_process(self)

    def _set_up(self, position: Position) -> None:
        config, clock = self._config, self._clock
        captures_here = is_selected(config.ranks, position.rank)
        if not captures_here and not config.monitor.enable:
            return
        engine = choose_engine(config.engine) if captures_here else None
        output = open_output(config, position)
        self._save_path = output.save_path
        if config.profile_type == "dynamic" or config.monitor.enable:
            self._listener = Listener(
                config, output, clock, self._agenda, self.ledger, self._expect, self._describe_state
            )
        publisher = self._publisher = Publisher(output, self.ledger)
        if engine:
            self._recorder = Recorder(
                config, engine, self._agenda, output, self.ledger, publisher, self._guard, self._on_thread_exit
            )
            engine.attach(self._make_way)
        if self._listener:
            if config.monitor.enable:
                with self.ledger.absorbing("Starting the monitor"):
                    self.monitor = Monitor(config, output, clock, self.ledger, publisher, self._listener.ask)
            self._listener.start()

    def unfinished(self) -> list["Session"]:
        """This session and those before it, oldest first, as far as they have not ended."""
        return [session for session in (*self._earlier, self) if not session._is_finished]

    def advance(self, step: int) -> None:
        """The slow half of step()."""
        for earlier in self._earlier:
            earlier.advance(step)
        with self._exclusively() as may_act:
            if may_act and not self.is_stopped:
                if self._recorder:
                    self._recorder.advance(max(step, self._clock.step))
                if self._snapshots and step >= self._snapshots.wake:
                    self._snapshots.advance(step)
        if self.is_stopped:
            self.stop("stop() was called")
        self.ledger.raise_if_strict()

    def trigger(self, steps: int) -> None:
        if self._listener and self._listener.has_peers:
            self._listener.ask("trigger()", steps)
        elif self._recorder:
            with self._agenda.lock:
                start = self._agenda.free_start(self._clock.step + 1, steps)
                if start is None:
                    self.ledger.warn(f"trigger() was ignored: the schedule leaves no gap of {steps} steps.")
                else:
                    self._expect(Window(start, start + steps, self._config.static_param, "trigger()"), True)

    def open_range(self, name: str) -> Callable[[], None] | None:
        """If this thread is being recorded, opens a named range and returns what closes it."""

        def close() -> None:
            with self.ledger.absorbing("Closing a span"):
                annotation.__exit__(None, None, None)

        with self.ledger.absorbing("Opening a span"):
            if self._recorder and self._recorder.records_this_thread:
                annotation = self._recorder.engine.annotate(name)
                annotation.__enter__()
                return close
        return None

    def set_paused(self, is_paused: bool) -> None:
        """Leave a stretch out of the open capture, if there is one."""
        with self._exclusively() as may_act:
            if may_act and self._recorder and self._recorder.records_this_thread:
                self._recorder.engine.set_paused(is_paused)

    def stop(self, reason: str, is_exit: bool = False) -> None:
        """Called again by whoever can end a recording that this thread could not."""
        with self._exclusively() as may_act:
            if self._is_finished:
                return
            was_stopped, self.is_stopped = self.is_stopped, True
            if self._recorder and may_act:
                self._close_patiently(self._recorder, reason, was_stopped, is_exit)
            if self._recorder and self._recorder.window:
                if not was_stopped:
                    self.ledger.warn(
                        "stop() cannot end the open capture yet: it belongs to another thread, or has a collective in "
                        "flight. It is saved when its thread next calls step() or stop(), or ends."
                    )
                return
            self._is_finished = True
        self._finish()

    def _close_patiently(self, recorder: Recorder, reason: str, was_stopped: bool, is_last_chance: bool) -> None:
        """The first stop() gives a collective in flight a moment to end."""
        deadline = time.monotonic() + _LINGER_SECONDS * (not was_stopped)
        recorder.close(self._clock.step, reason)
        while recorder.is_lingering and time.monotonic() < deadline:
            time.sleep(0.01)
            recorder.close(self._clock.step, reason)
        recorder.close(self._clock.step, reason, is_last_chance)

    def _finish(self) -> None:
        atexit.unregister(self._at_exit)
        with self.ledger.absorbing("Stopping the monitor"):
            if self.monitor:
                self.monitor.close()
        with self.ledger.absorbing("Writing the memory snapshot"):
            if self._snapshots:
                self._snapshots.close()
        try:
            with self.ledger.absorbing("Publishing"):
                if self._recorder:
                    self._recorder.engine.detach()
                    self._note_windows_not_reached()
                if self._publisher:
                    self._publisher.close(self._config.stop_timeout)
                self._say_where_traces_are()
        finally:
            with self.ledger.absorbing("Closing the control folder"):
                if self._listener:
                    self._listener.close()

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[bool]:
        """Yields whether the recorder may be touched: not while a signal has interrupted it, nor in backward."""
        with self._guard.holding(), self._lock:
            was_busy, self._is_busy = self._is_busy, True
            try:
                with self.ledger.absorbing("Profiling"):
                    yield not was_busy and not in_backward()
            finally:
                self._is_busy = was_busy
                self._set_wake()

    def _set_wake(self) -> None:
        with self._agenda.lock:
            parts = [] if self._is_finished else [part.wake for part in (self._recorder, self._snapshots) if part]
            self._clock.wake = min(parts, default=NEVER)
        self._earlier = [earlier for earlier in self._earlier if not earlier._is_finished]
        if self.ledger.must_raise or self._earlier:
            self._clock.wake = 0

    def _expect(self, window: Window, captures_here: bool) -> None:
        """A requested window, from any thread. Ranks that do not capture it still wait for those that do."""
        if self.monitor:
            self.monitor.excuse_window(window)
        if captures_here and self._recorder:
            with self._agenda.lock:
                self._agenda.add(window)
                self._clock.wake = min(self._clock.wake, window.warm_up_from)

    def _describe_state(self) -> str:
        if self._recorder and self._recorder.window:
            return "recording" if self._recorder.is_recording else "warming up"
        if self._publisher and self._publisher.is_busy:
            return "publishing"
        if self.monitor and self.monitor.is_hanging:
            return "hanging"
        return "armed" if self._recorder and self._agenda.pending() else "idle"

    def _make_way(self) -> None:
        made_way = None
        with self._exclusively():
            made_way = self._recorder.make_way(self._clock.step) if self._recorder else None
        if made_way:
            made_way.wait(MAKE_WAY_SECONDS)

    def _on_thread_exit(self) -> None:
        if self._recorder and self._recorder.records_this_thread:
            if self.is_stopped:
                self.stop("stop() was called", is_exit=True)
            else:
                with self._exclusively():
                    self._recorder.close(self._clock.step, "the thread that was recording ended", is_last_chance=True)

    def _save_before_termination(self, is_fatal: bool) -> None:
        with self._exclusively() as may_act:
            if self._recorder and (may_act or is_fatal):
                self._recorder.close(self._clock.step, "the job got SIGTERM", is_fatal)
        if self._publisher and is_fatal:
            self._publisher.wait(min(self._config.stop_timeout, _SIGTERM_WAIT_SECONDS))
            self._say_where_traces_are()
        elif self._publisher:
            # The job's own handler needs the time that is left, and may end the process without a word.
            self._publisher.wait_for_worker()

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        self.stop(
            f"the job ended with {type(error).__name__}" if error else "the job exited without stop()", is_exit=True
        )
        if not self._is_finished:
            self._is_finished = True
            skip_native_destructors_at_exit()
            for capture in self.ledger.own_captures:
                if capture.state == "recording":
                    self.ledger.fail(
                        capture, "failed", "the job ended, and torch could not stop the recording from this thread"
                    )
            self._finish()

    def _leave_in_child(self) -> None:
        """The child of a fork inherits a session whose threads, files and recording are the parent's."""
        self._lock, self._agenda.lock = threading.RLock(), threading.RLock()
        self._clock.wake, self._clock.marks, self._clock.timings = NEVER, None, None
        atexit.unregister(self._at_exit)
        self.is_stopped = self._is_finished = True
        self._guard.uninstall()
        if self._recorder:
            self._recorder.leave_in_child()
        if self._listener:
            self._listener.release_signal()
            absorb_signal(self._config.dynamic_param.signal)

    def _note_windows_not_reached(self) -> None:
        step, options = self._clock.step, self._config.static_param
        for window in self._agenda.pending():
            if window.source != "schedule" or not self.ledger.own_captures:
                cause = f"the job stopped at step {step}, before its window at step {window.start}"
                self.ledger.add(Capture(list(range(window.start, window.end)), "missed", error=cause), window.plan)
        missed = [capture for capture in self.ledger.own_captures if capture.state == "missed"]
        if missed and len(missed) == len(self.ledger.own_captures):
            remedy = (
                "Call step() after each step." if step == self._first_step else "Lower start_step, or run for longer."
            )
            self.ledger.warn(f"Nothing was captured: {missed[-1].error}. {remedy}")
        elif not self.ledger.own_captures and self._config.profile_type == "static":
            self.ledger.warn(
                f"Nothing was captured: the job started at step {self._first_step}, after its last window. "
                f"start_step ({options.start_step}) and end_step count global steps."
            )

    def _say_where_traces_are(self) -> None:
        paths = [
            path
            for capture in self.ledger.own_captures
            if capture.state in ("published", "partial")
            for path in capture.paths
        ]
        if paths:
            folder = shlex.quote(self._save_path)
            view = (
                f"profiler report {folder} -o report.html"
                if is_url(self._save_path)
                else f"tensorboard --logdir {folder}"
            )
            count = "Trace" if len(paths) == 1 else f"{len(paths)} traces, the latest"
            log.info(
                "%s: %s\n  Why is it slow?  profiler analyse %s\n  View it:         %s", count, paths[-1], folder, view
            )


def _hook_into_process(session: Session) -> None:
    atexit.register(session._at_exit)
    if multiprocessing.parent_process():  # A process that multiprocessing forked skips atexit.
        multiprocessing.util.Finalize(None, session._at_exit, exitpriority=100)
    # Fork hooks cannot be removed, so this one must not keep the session alive.
    reference, uses_recorder = weakref.ref(session), session._recorder is not None

    def in_child() -> None:
        if uses_recorder:
            skip_native_destructors_at_exit()
        if inherited := reference():
            inherited._leave_in_child()

    os.register_at_fork(after_in_child=in_child)
