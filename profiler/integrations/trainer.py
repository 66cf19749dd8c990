"""What the callbacks and the launcher need beyond the public Profiler."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from profiler.capture.collectors.phases import mark_phase
from profiler.capture.guard import Guard
from profiler.capture.private.torch_state import is_compiling
from profiler.capture.probes.loader_workers import follow_workers
from profiler.capture.profiler import Profiler
from profiler.capture.publishing import PublishingOptions
from profiler.capture.spans import Span
from profiler.capture.window import SETTLED_STEPS
from profiler.common.errors import ProfilerError
from profiler.integrations.run_orders import leave_note
from profiler.records.journal import FORWARD, PHASE_BEGINS, PHASE_ENDS


def guarded(hook: Callable[..., None]) -> Callable[..., None]:
    """For a hook of a trainer's callback, which has its TrainerProfiler in `profiler`."""

    @functools.wraps(hook)
    def run_guarded(callback: Any, /, *args: Any, **kwargs: Any) -> None:
        guards = callback.profiler.guards
        if hook.__qualname__ not in guards:
            guards[hook.__qualname__] = Guard(hook.__qualname__)
        guards[hook.__qualname__].run(hook, callback, *args, **kwargs)

    return run_guarded


class TrainerProfiler(Profiler):
    def __init__(self, config: object = None) -> None:
        super().__init__(config)
        self.guards: dict[str, Guard] = {}
        """For each hook of a trainer's callback."""
        self._follows_workers = False
        self._phase: tuple[str | None, int] = (None, 0)
        self._interlude: contextlib.ExitStack | None = None

    @property
    def run_of_first_rank(self) -> str | None:
        """The run's name. None on other ranks, and before start()."""
        output = self._session.output if self._session else None
        return output.run if output and output.position.rank == 0 else None

    @property
    def has_cut_a_capture(self) -> bool:
        return bool(self._session and self._session.driver and self._session.driver.has_cut_a_capture)

    def keep_captures_small(self) -> None:
        """Before start(), where `profiler run` has chosen the schedule's steps itself."""
        self._has_default_window = True

    def count_memory_of(self, *owners: object) -> None:
        """Models and optimizers."""
        self._owners.add(*owners)

    def capture_soon(self, steps: int, steps_ahead: int) -> None:
        if self._session and self._is_started:
            self._session.trigger(steps, steps_ahead, SETTLED_STEPS)

    def restart(self, global_step: int) -> None:
        """A trainer may train again, without having said that its last attempt was over."""
        self.end()
        self.guards.clear()
        try:
            self.start(step=global_step)
        except ProfilerError as error:
            # As from any start(), the job is told of a config that cannot work.
            error.is_for_the_job = True
            raise

    def start_in_launcher(self) -> None:
        """`profiler run` itself says so if there is no step, since it knows whether the script's children made any."""
        self._publishing = PublishingOptions(warns_of_no_step=False)
        self.start()

    def start_in_child(self, step: int, notes_folder: str) -> None:
        """Below `profiler run`, which gives the one closing message for all of its processes."""
        self._publishing = PublishingOptions(has_closing_message=False)
        self.start(step=step)
        if (session := self._session) and session.output:
            leave_note(notes_folder, session.output.run, session.output.staging, session.output.position.rank == 0)
        else:
            leave_note(notes_folder, "-", Path(notes_folder), is_first_rank=False)

    def follow_loader_workers(self) -> None:
        """Until stop(). A trainer may start its workers before its first step."""
        if self.config.enable and not self._follows_workers:
            self._follows_workers = True
            self._undo_at_stop.callback(setattr, self, "_follows_workers", False)
            self._undo_at_stop.callback(follow_workers())

    def follow(self, global_step: int) -> None:
        while self._is_started and self._clock.step < global_step:
            self.step()

    def end(self, error: BaseException | None = None) -> None:
        self.end_interlude()
        self.enter_phase(None)
        self.__exit__(type(error) if error else None, error, None)

    def mark_forward(self, is_beginning: bool) -> None:
        if not is_compiling():
            mark_phase(self._clock, PHASE_BEGINS if is_beginning else PHASE_ENDS, FORWARD)

    def enter_phase(self, timer: str | None) -> None:
        """The host's time until the next call goes to the monitor's `timer`."""
        (previous, began), now = self._phase, perf_counter_ns()
        self._phase = (timer, now)
        if previous:
            self._add_timing(previous, now - began)

    def metrics_for_loggers(self) -> dict[str, float]:
        """Medians and rates, which are few enough for a line of a log."""
        figures = self.metrics()
        return {
            f"profiler/{name}": round(value, 3)
            for name, value in figures.items()
            if name != "step" and (name == "step_ms/p99" or not name.endswith(("/p90", "/p99")))
        }

    def ignore_step(self) -> None:
        """The monitor takes the current step for a long one by design."""
        if self._session and self._session.watcher:
            self._session.watcher.ignore_step()

    @property
    def is_in_interlude(self) -> bool:
        return self._interlude is not None

    def begin_interlude(self, name: str) -> None:
        """Work that is no part of a step, such as validation. A trace shows it as one empty range."""
        if self._is_started and self._interlude is None:
            self.ignore_step()
            self._interlude = contextlib.ExitStack()
            self._interlude.enter_context(Span(self, name, name))
            if self._session:
                self._session.set_paused(True)
                self._interlude.callback(self._session.set_paused, False)

    def end_interlude(self) -> None:
        interlude, self._interlude = self._interlude, None
        if interlude:
            interlude.close()
