"""A Profiler with what the trainers' callbacks and `profiler run` need beyond the public interface."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from time import perf_counter_ns
from typing import Any, Literal

import torch

from profiler.capture.clock import StepClock
from profiler.capture.collectors.phases import mark_phase, time_forward
from profiler.capture.guard import Guard
from profiler.capture.position import Position, find_position
from profiler.capture.private.torch_state import is_compiling
from profiler.capture.probes.helper_answers import follow_children
from profiler.capture.probes.models import FollowedModels, Method
from profiler.capture.profiler import Profiler
from profiler.capture.publishing import PublishingOptions
from profiler.capture.session import Session
from profiler.capture.spans import Span
from profiler.capture.window import RUN_SOURCE
from profiler.common.errors import ProfilerError
from profiler.integrations.child_notes import leave_note
from profiler.integrations.helper_budget import config_within_budget
from profiler.integrations.withdrawal import KeptRun, silenced_log, take_back
from profiler.records.journal import FORWARD, PHASE_BEGINS, PHASE_ENDS
from profiler.records.journal_notes import EarlierLines, StepsFound
from profiler.records.step_on import StepFound

Timer = Literal["checkpoint"]
"""The monitor's timers that a callback feeds."""

_LOGGED_DECIMALS = 3
# It stands for the run's name in the note of a process that writes no output.
_NO_RUN = "-"


class TrainerProfiler(Profiler):
    """A Profiler that a trainer's callback or `profiler run` drives, and not the user's own loop.

    Users' checkpoints may hold one, so it keeps its module, its name and its attributes.
    """

    def __init__(self, config: object = None) -> None:
        super().__init__(config)
        self.guards: dict[str, Guard] = {}
        """One guard for each hook of a trainer's callback, by the hook's name."""
        self._follows_workers = False
        self._phase: tuple[Timer | None, int] = (None, 0)
        """The timer that is running, and when it began."""
        self._interlude: contextlib.ExitStack | None = None
        self._found_models: weakref.WeakValueDictionary[tuple[int, Method], torch.nn.Module]
        self._found_models = weakref.WeakValueDictionary()
        self._timed_models = FollowedModels()
        self._kept_run: KeptRun | None = None

    # Both the callbacks and `profiler run` use these.

    def count_memory_of(self, *owners: object) -> None:
        """Count the tensors of these models and optimizers in the account of memory."""
        self._tracked_models.add(*owners)

    def follow_loader_workers(self) -> None:
        """Follow DataLoader workers from now until stop(), since a trainer may start them before its first step."""
        if self.config.enable and not self._follows_workers:
            self._follows_workers = True
            self._undo_at_stop.callback(setattr, self, "_follows_workers", False)
            self._undo_at_stop.callback(follow_children())

    # Only `profiler run` uses these.

    @property
    def run_of_first_rank(self) -> str | None:
        """The run's name. It is None on other ranks than 0, and before start()."""
        output = self._session.output if self._session else None
        if output and output.position.rank == 0:
            return output.run
        return None

    @property
    def has_cut_a_capture(self) -> bool:
        """Whether a capture had to be ended early."""
        return bool(self._session and self._session.driver and self._session.driver.has_cut_a_capture)

    def keep_captures_small(self) -> None:
        """Note that `profiler run`, and not the user, has chosen the steps to capture. Call it before start()."""
        self._has_default_window = True

    def capture_soon(self, steps: int, steps_ahead: int) -> None:
        """Ask for a capture of the settled job, which begins `steps_ahead` steps from now."""
        if self._session and self._is_started and self.config.profile_type == "static":
            self._session.trigger(steps, steps_ahead, RUN_SOURCE)

    def shorten_default_window(self, steps: int) -> None:
        if self._session and self._is_started:
            self._session.shorten_scheduled_window(steps)

    def follow_model(self, model: torch.nn.Module, method: Method) -> None:
        """Count a model's memory, and time this method of it and of the models that replace it."""
        self._tracked_models.add(model)
        self._found_models[id(model), method] = model
        if self._is_started:
            self._time_found_model(model, method)

    def note_step_on(self, found: StepFound) -> None:
        """Say what ends the steps, for the captures and the monitor's record."""
        if self._session and self._session.driver:
            self._session.driver.step_on = found
        if self._session and self._session.watcher:
            self._session.watcher.add_note(StepsFound(found))

    def skip_steps(self, count: int) -> None:
        """Count steps that have ended unnoticed. They get no duration."""
        self._clock.step += count

    @property
    def has_moved(self) -> bool:
        """Whether a process group has made this process another rank than it was at start()."""
        output = self._session.output if self._session else None
        if output is None:
            return False
        position = find_position()
        return (position.rank, position.world_size) != (output.position.rank, output.position.world_size)

    def withdraw(self, keeps_run: bool) -> bool:
        """Stop without a word, and delete what this attempt has written unasked. The next start() takes its time over.

        With `keeps_run`, that start() goes on under the same name, which other ranks may share. The result is False if
        nothing was done, because another thread is recording.
        """
        session = self._session
        driver = session.driver if session else None
        if driver and driver.is_recording and not driver.records_this_thread:
            return False
        with silenced_log(), contextlib.suppress(ProfilerError):
            self._stop("the steps are counted anew")
        self._captures.clear()
        self._session = None
        if session and session.output:
            control_folder = Path(self.config.dynamic_param.config_path)
            self._kept_run = take_back(
                session.output, session.ledger, control_folder, keeps_run, self._has_default_window
            )
        return True

    def start_in_launcher(self, step: int) -> None:
        """Start in the process of `profiler run` itself.

        If there is no step, it is the launcher that says so, since it knows whether the script's children made any.
        """
        self._publishing = PublishingOptions(warns_of_no_step=False)
        self.start(step=step)

    def start_in_child(self, step: int, notes_folder: str) -> None:
        """Start in a process below `profiler run`, which gives the one closing message for all of its processes."""
        self._publishing = PublishingOptions(has_closing_message=False)
        if self._has_default_window:
            self.config = config_within_budget(self.config)
        self.start(step=step)
        output = self._session.output if self._session else None
        if output:
            leave_note(notes_folder, output.run, output.staging, is_first_rank=output.position.rank == 0)
        else:
            leave_note(notes_folder, _NO_RUN, Path(notes_folder), is_first_rank=False)

    def _make_session(self, position: Position, clock: StepClock, profiles_this_rank: bool) -> Session | None:
        if self._kept_run:
            position = dataclasses.replace(position, run=self._kept_run.name)
        return super()._make_session(position, clock, profiles_this_rank)

    def _begin_session(self, session: Session, step: int) -> None:
        self._undo_at_stop.callback(self._timed_models.close)
        for (_, method), model in list(self._found_models.items()):
            self._time_found_model(model, method)
        kept_run = self._kept_run
        self._kept_run = None
        if kept_run and kept_run.stack_times and session.watcher:
            session.watcher.add_note(EarlierLines(kept_run.stack_times))
        super()._begin_session(session, step)

    def _time_found_model(self, model: torch.nn.Module, method: Method) -> None:
        """Time a model until stop(). This is guarded, since its class may refuse a new attribute."""
        if self._is_monitored:
            observe = functools.partial(self._timed_models.observe, method)
            Guard("Timing the forward pass").run(time_forward, model, self._clock, observe)

    # Only the callbacks use these.

    def restart(self, global_step: int) -> None:
        """Stop if need be, and start. A trainer may train again without having said that its last attempt was over."""
        self.end()
        self.guards.clear()
        try:
            self.start(step=global_step)
        except ProfilerError as error:
            # As from any start(), the job is told of a config that cannot work.
            error.is_for_the_job = True
            raise

    def step_until(self, global_step: int) -> None:
        """Step as often as it takes to catch up with the trainer's count."""
        while self._is_started and self._clock.step < global_step:
            self.step()

    def end(self, error: BaseException | None = None) -> None:
        """Close whatever is open, and stop as a `with` block would that `error` has ended."""
        self.end_interlude()
        self.switch_timer(None)
        self.__exit__(type(error) if error else None, error, None)

    def mark_forward(self, is_beginning: bool) -> None:
        """Note the beginning or the end of a forward pass."""
        if not is_compiling():
            mark_phase(self._clock, PHASE_BEGINS if is_beginning else PHASE_ENDS, FORWARD)

    def switch_timer(self, timer: Timer | None) -> None:
        """End the running timer, and charge the host's time until the next call to the monitor's `timer`, if given."""
        previous_timer, start_ns = self._phase
        now_ns = perf_counter_ns()
        self._phase = (timer, now_ns)
        if previous_timer:
            self._add_timing(previous_timer, now_ns - start_ns)

    def metrics_for_loggers(self) -> dict[str, float]:
        """Return the medians and rates, and the step's 99th percentile. These are few enough for a line of a log."""
        metrics = {}
        for name, value in self.metrics().items():
            is_tail_percentile = name.endswith(("/p90", "/p99"))
            if name == "step" or (is_tail_percentile and name != "step_ms/p99"):
                continue
            metrics[f"profiler/{name}"] = round(value, _LOGGED_DECIMALS)
        return metrics

    def ignore_step(self) -> None:
        """Tell the monitor that the current step is long by design."""
        if self._session and self._session.watcher:
            self._session.watcher.ignore_step()

    @property
    def is_in_interlude(self) -> bool:
        return self._interlude is not None

    def begin_interlude(self, name: str) -> None:
        """Begin work that is no part of a step, such as validation. A trace shows it as one empty range."""
        if not self._is_started or self._interlude is not None:
            return
        self.ignore_step()
        self._interlude = contextlib.ExitStack()
        self._interlude.enter_context(Span(self, name, name))
        if self._session:
            self._session.set_paused(True)
            self._interlude.callback(self._session.set_paused, False)

    def end_interlude(self) -> None:
        interlude = self._interlude
        self._interlude = None
        if interlude:
            interlude.close()


def guarded(hook: Callable[..., None]) -> Callable[..., None]:
    """Decorate a hook of a trainer's callback, so that a fault of ours in it does not reach the job.

    The callback must have its TrainerProfiler in the attribute `profiler`.
    """

    @functools.wraps(hook)
    def run_guarded(callback: Any, /, *args: Any, **kwargs: Any) -> None:
        guards = callback.profiler.guards
        hook_name = hook.__qualname__
        if hook_name not in guards:
            guards[hook_name] = Guard(hook_name)
        guards[hook_name].run(hook, callback, *args, **kwargs)

    return run_guarded
