"""The `Profiler` class, which users start, step and stop.

Most calls of `step()` only count the step on a `StepClock` and, with the monitor on, write it in the journal. All else
is the work of a `Session`, which each `start()` makes. The session sets `clock.wake` to the next step at which it has
something to do, and `step()` calls it only from that step on.

Any of these methods may be called below a compiled function, where dynamo would compile our code too. So calls into the
session go through `call_outside_graph` there. That choice is written out at each call, since dynamo would also compile
a helper that made it.
"""

import contextlib
import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from sys import exc_info
from threading import get_ident
from time import monotonic_ns
from types import TracebackType
from typing import SupportsIndex, TypeVar

import torch

from profiler.capture.clock import StepClock
from profiler.capture.collectors.phases import require_model, time_forward
from profiler.capture.events import Event, Events
from profiler.capture.guard import Guard
from profiler.capture.ledger import Capture, Ledger
from profiler.capture.position import Position, find_position, warn_of_absent_ranks
from profiler.capture.private.exit_and_fork import HandledError, is_failure
from profiler.capture.private.green_threads import GREEN_THREADS_MESSAGE, has_green_threads
from profiler.capture.private.signals import absorb_signal
from profiler.capture.private.threads import NEEDS_GIL_MESSAGE, has_gil
from profiler.capture.private.torch_state import call_directly, call_outside_graph, dynamo_callback, is_compiling
from profiler.capture.probes.helper_answers import follow_children
from profiler.capture.publishing import PublishingOptions
from profiler.capture.recorders.allocator import MemoryProfiling
from profiler.capture.session import Session
from profiler.capture.spans import Span, TimedLoader
from profiler.capture.tracked_models import TrackedModels
from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.common.ranks import is_selected
from profiler.common.stacks import claim_caller
from profiler.config.loading import load_config
from profiler.config.schema import StaticParam
from profiler.records.control import require_seconds
from profiler.records.journal import STEP, STEP_BEGAN, STEP_BEGINS, THREAD
from profiler.records.journal_notes import STOP_WAS_CALLED

# A float holds every whole number below this one exactly.
_MAX_STEPS = 1 << 53

Batch = TypeVar("Batch")
Callback = TypeVar("Callback", bound=Callable[[Event], object])


class Profiler:
    """Captures traces of a training or inference loop.

        with Profiler("configs/static.yaml") as prof:
            for batch in loader:
                train(batch)
                prof.step()

    `config` is anything that `load_config` takes. A wrong one raises ConfigError here.
    """

    # The subclasses behind `record()` and `profiler run` change these two.
    _publishing = PublishingOptions()
    _marks_steps = True

    def __init__(self, config: object = None) -> None:
        claim_caller()
        self.config = load_config(config)

        # Each start() replaces these three.
        self._clock = StepClock()
        self._session: Session | None = None
        self._handled_error = HandledError(None)

        self._is_started = False
        self._events = Events()
        self._captures: list[Capture] = []
        self._early_triggers: list[Callable[[Session], None]] = []
        """Each trigger() that came before the first start()."""
        self._models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        """The attached models by id. The monitor times their forward passes."""
        self._tracked_models = TrackedModels()
        """The models and optimizers whose memory is counted."""
        self._has_default_window = _is_left_at_default(self.config.static_param)
        self._undo_at_stop = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._lock_owner = os.getpid()
        self._memory = MemoryProfiling(self.config.memory_profile, self._fault)

    @property
    def captures(self) -> list[Capture]:
        """One record for each capture on this rank: steps, state, paths and error."""
        return list(self._captures)

    def start(self, step: int = 0) -> "Profiler":
        """Begin at global step `step`. Raises ConfigError if the config cannot work on this machine."""
        claim_caller()
        step = _require_whole_number(step, "start(step=)", minimum=0)
        with self._lock_of_this_process():
            if not self._is_started:
                self._start(step)
        return self

    def step(self) -> None:
        """Mark the end of a step, which is also the beginning of the next. Call it at the end of each step."""
        # This runs in every step of every job, so it calls no helper. Analysis looks for its name in stacks.
        if is_compiling():
            call_outside_graph(self.step)
            return

        clock = self._clock
        step = clock.step + 1
        clock.step = step

        # Tell the watcher that the step has begun. `write` is None while the monitor is off.
        slots = clock.slots
        write = clock.write
        try:
            if write is not None:
                thread = get_ident()
                slots[THREAD] = thread
                now_ns = monotonic_ns()
                slots[STEP_BEGAN] = now_ns
                write(STEP_BEGINS, 0, step, thread, now_ns, 0)
                if (on_step := clock.on_step) is not None:
                    on_step(step - 1, thread)
                # A job that goes on stepping inside an `except` block has survived that exception.
                error = exc_info()[1]
                if error is not None:
                    self._handled_error.note_step(error)
            slots[STEP] = step
        except ValueError:
            return  # stop() has just closed the journal, on another thread.

        if step < clock.wake:
            return
        session = self._session
        if session:
            call = call_directly if dynamo_callback() is None else call_outside_graph
            call(session.advance, step)

    def stop(self) -> None:
        """End any open capture, and wait until every trace is published or `stop_timeout` has passed."""
        # If this is called from a `finally` block, the job may be ending with an exception.
        error = exc_info()[1]
        if error is not None and not self._handled_error.was_survived(error):
            self._note_error(error)
        self._stop(STOP_WAS_CALLED)

    def trigger(self, steps: int = 1, *, seconds: float | None = None) -> None:
        """Capture the next steps. With several ranks listening, they first agree on a step about a second ahead.

        With `seconds`, sample the stacks of all threads for that long instead, whether or not the job makes steps.
        """
        steps = _require_whole_number(steps, "trigger(steps=)", minimum=1)
        if seconds is None:
            ask = functools.partial(Session.trigger, steps=steps)
        elif steps == 1:
            ask = functools.partial(Session.trigger_seconds, seconds=require_seconds(seconds, "trigger(seconds=)"))
        else:
            raise ProfilerError("trigger() cannot take both steps and seconds. Keep one of the two.")
        if self._session and self._is_started:
            ask(self._session)
        elif self._session is None and not self._is_started:
            self._early_triggers.append(ask)

    def span(self, name: str) -> Span:
        """Return a named range, for use as a context manager or a decorator."""
        if is_compiling():
            return contextlib.nullcontext()  # type: ignore[return-value]
        return Span(self, str(name), f"span/{name}")

    def timed(self, loader: Iterable[Batch]) -> TimedLoader[Batch]:
        """Return an iterable that yields the loader's batches and times the wait for each. It does not call step()."""
        return TimedLoader(self, loader)

    def attach(self, model: object, optimizer: object = None) -> None:
        """Count the memory of a model and its optimizer, and time the model's forward pass for the monitor.

        Nothing is put on either object.
        """
        if self._is_monitored:
            require_model(model, optimizer)
        self._tracked_models.add(model, optimizer)
        if isinstance(model, torch.nn.Module) and id(model) not in self._models:
            self._models[id(model)] = model
            if self._is_started and self._is_monitored:
                self._time_forward(model)

    def metrics(self) -> dict[str, float]:
        """Return the monitor's current figures on this rank. They are empty while the monitor is off."""
        return self._session.metrics() if self._session else {}

    def on_event(self, callback: Callback) -> Callback:
        """Call back with an `Event` on a slow step, a slowdown, a hang and a finished capture, on another thread."""
        if not callable(callback):
            raise ProfilerError(f"on_event() cannot take {callback!r}: give it a function that takes one event.")
        self._events.add(callback)
        return callback

    def __enter__(self) -> "Profiler":
        return self.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self._stop(STOP_WAS_CALLED)
            return
        self._note_error(error)
        # Even under `strict`, the job's own exception comes before any of ours.
        with contextlib.suppress(ProfilerError):
            self._stop(f"the job ended with {kind.__name__}")

    def __deepcopy__(self, memo: object) -> "Profiler":
        """Share this profiler with the copy. A model that holds it may be copied, for a moving average of weights."""
        return self

    def __reduce__(self) -> tuple[Callable[[], "Profiler"], tuple[()]]:
        """Pickle only the config. In another process, or out of a checkpoint, it is a new profiler, not yet started."""
        return functools.partial(type(self), self.config), ()

    # Starting and stopping

    @property
    def _is_monitored(self) -> bool:
        return self.config.enable and self.config.monitor.enable

    def _start(self, step: int) -> None:
        """Do the work of start(). The caller holds the lock."""
        config = self.config
        position = find_position()
        clock = StepClock(step)
        warn_of_absent_ranks(config, position)
        self._handled_error = HandledError(exc_info()[1])
        if config.enable and (refusal := _why_python_is_unsafe()):
            if config.strict:
                raise ProfilerError(refusal)
            log.warning("%s The job goes on without profiling.", refusal)
            return

        profiles_this_rank = self._is_monitored or (config.enable and is_selected(config.ranks, position.rank))
        session = self._make_session(position, clock, profiles_this_rank)
        self._clock = clock
        self._session = session
        self._is_started = True

        if profiles_this_rank:
            self._undo_at_stop.callback(follow_children())
        elif config.enable:
            # The signal that asks for a capture may be sent to all ranks, and must not kill this one.
            self._undo_at_stop.callback(absorb_signal(config.dynamic_param.signal))
        if self._is_monitored:
            for model in list(self._models.values()):
                self._time_forward(model)
        if session:
            self._begin_session(session, step)

    def _make_session(self, position: Position, clock: StepClock, profiles_this_rank: bool) -> Session | None:
        """Return a new session, or None if it would have nothing to do on this rank."""
        config = self.config
        snapshots = self._memory.take(position.rank)
        earlier_sessions = self._session.unfinished() if self._session else []
        if not (profiles_this_rank or snapshots or earlier_sessions):
            return None
        ledger = Ledger(self._captures, clock, position.rank, position.world_size, config.strict, self._events.send)
        return Session(config, position, clock, ledger, self._publishing, snapshots, earlier_sessions)

    def _begin_session(self, session: Session, step: int) -> None:
        """Hand the session what was set up before start(), and begin its first step."""
        self._events.open()
        session.tracked_models = self._tracked_models
        if session.driver:
            session.driver.recorder.tracked_models = self._tracked_models
            session.driver.recorder.marks_steps = self._marks_steps
            session.driver.has_default_window = self._has_default_window
        while self._early_triggers:
            ask = self._early_triggers.pop(0)
            ask(session)
        call = call_directly if dynamo_callback() is None else call_outside_graph
        call(session.advance, step)

    def _stop(self, reason: str) -> None:
        """Stop the session, and any earlier one that could not end its capture at the time."""
        with self._lock_of_this_process():
            self._is_started = False
            latest_session = self._session
            self._undo_at_stop.close()
        if latest_session is None:
            return
        unfinished_sessions = latest_session.unfinished()
        for session in unfinished_sessions:
            session.stop(reason)
        self._events.close()
        for session in (*unfinished_sessions, latest_session):
            session.ledger.raise_if_strict()

    def _lock_of_this_process(self) -> "threading.RLock":
        """Return the lock of start() and stop(). A forked child gets a new one, since its copy may be held for good."""
        if self._lock_owner != os.getpid():
            self._lock = threading.RLock()
            self._lock_owner = os.getpid()
        return self._lock

    def _time_forward(self, model: torch.nn.Module) -> None:
        """Time the model's forward pass until stop(). This is guarded, since its class may refuse a new attribute."""
        Guard("Timing the forward pass").run(lambda: self._undo_at_stop.callback(time_forward(model, self._clock)))

    def _note_error(self, error: BaseException | None) -> None:
        """Tell the session which exception is ending the job, if it is a failure."""
        if self._session and not self._session.is_finished and is_failure(error):
            self._session.error = error

    def _fault(self, message: str) -> None:
        """Report a fault of memory profiling, which can come while there is no session."""
        if self._session:
            self._session.ledger.fault(message)
        else:
            log.warning("%s", message)

    # What a `Span` calls: see `RangeSink`

    def _open_range(self, name: str) -> Callable[[], None] | None:
        if not self._clock.is_recording:
            return None
        session = self._session
        if session is None:
            return None
        call = call_directly if dynamo_callback() is None else call_outside_graph
        return call(session.open_range, name)

    def _add_timing(self, timer: str, nanoseconds: int) -> None:
        self._clock.add_timing(timer, nanoseconds)


def _why_python_is_unsafe() -> str | None:
    if not has_gil():
        return NEEDS_GIL_MESSAGE
    return GREEN_THREADS_MESSAGE if has_green_threads() else None


def _is_left_at_default(options: StaticParam) -> bool:
    """Return whether the config says nothing of what is recorded, or when."""
    return options == StaticParam(save_path=options.save_path, analyse_flag=options.analyse_flag)


def _require_whole_number(value: SupportsIndex, argument: str, minimum: int) -> int:
    """Return `value` as an int, or raise a ProfilerError that names the argument."""
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        if minimum <= number < _MAX_STEPS:
            return number
    raise ProfilerError(f"{argument} cannot be {value!r}: use a whole number, {minimum} or more.")
