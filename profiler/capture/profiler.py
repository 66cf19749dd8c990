"""The public face of capture. step() counts, and calls the session only at the steps that it has asked for."""

import contextlib
import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from sys import exc_info
from threading import get_ident
from time import monotonic_ns
from types import TracebackType
from typing import Any, TypeVar

import torch

from profiler.capture.clock import StepClock
from profiler.capture.collectors.phases import require_model, time_forward
from profiler.capture.events import Event, Events
from profiler.capture.guard import Guard
from profiler.capture.ledger import Capture, Ledger
from profiler.capture.position import find_position, warn_of_absent_ranks
from profiler.capture.private.exit_and_fork import HandledError, is_failure
from profiler.capture.private.signals import absorb_signal
from profiler.capture.private.threads import NEEDS_GIL, has_gil
from profiler.capture.private.torch_state import call_directly, call_outside_graph, dynamo_callback, is_compiling
from profiler.capture.probes.loader_workers import follow_workers
from profiler.capture.publishing import PublishingOptions
from profiler.capture.recorders.allocator import MemoryProfiling
from profiler.capture.session import Session
from profiler.capture.spans import Span, TimedLoader
from profiler.capture.tracked_models import TrackedModels
from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.common.ranks import is_selected
from profiler.config.loading import load_config
from profiler.config.schema import StaticParam
from profiler.records.journal import STEP, STEP_BEGAN, STEP_BEGINS, THREAD
from profiler.records.journal_notes import STOP_WAS_CALLED

T = TypeVar("T")
C = TypeVar("C", bound=Callable[[Event], object])
_MAX_STEPS = 1 << 53


class Profiler:
    """Captures traces of a training or inference loop.

        with Profiler("configs/static.yaml") as prof:
            for batch in loader:
                train(batch)
                prof.step()

    `config` is anything that `load_config` takes. A wrong one raises ConfigError here.
    """

    # `record()` and `profiler run` change these.
    _publishing = PublishingOptions()
    _marks_steps = True

    def __init__(self, config: object = None) -> None:
        self.config = load_config(config)
        self._clock, self._events = StepClock(), Events()
        self._session: Session | None = None
        self._is_started = False
        self._captures: list[Capture] = []
        self._early_triggers: list[int] = []
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._owners = TrackedModels()
        self._handled_error = HandledError(None)
        self._has_default_window = _is_left_at_default(self.config.static_param)
        self._undo_at_stop = contextlib.ExitStack()
        self._lock, self._lock_owner = threading.RLock(), os.getpid()
        self._memory = MemoryProfiling(self.config.memory_profile, self._fault)

    @property
    def captures(self) -> list[Capture]:
        """One record for each capture on this rank: steps, state, paths and error."""
        return list(self._captures)

    def start(self, step: int = 0) -> "Profiler":
        """Begin at global step `step`. Raises ConfigError if the config cannot work on this machine."""
        step = _whole_number(step, "start(step=)", least=0)
        with self._own_lock():
            if not self._is_started:
                self._start(step)
        return self

    def step(self) -> None:
        """Call at the end of each step."""
        if is_compiling():
            call_outside_graph(self.step)
            return
        clock = self._clock
        clock.step = step = clock.step + 1
        words, write = clock.words, clock.write
        try:
            if write is not None:
                words[THREAD] = thread = get_ident()
                words[STEP_BEGAN] = now = monotonic_ns()
                write(STEP_BEGINS, 0, step, thread, now, 0)
                if (error := exc_info()[1]) is not None:
                    self._handled_error.note_step(error)
            words[STEP] = step
        except ValueError:
            return  # stop() has just closed the journal, on another thread.
        if step >= clock.wake and (session := self._session):
            (call_directly if dynamo_callback() is None else call_outside_graph)(session.advance, step)

    def stop(self) -> None:
        """End any open capture, and wait until every trace is published or `stop_timeout` has passed."""
        # From a `finally` block, the job may be ending with an exception.
        if (error := exc_info()[1]) is not None and not self._handled_error.was_survived(error):
            self._note_error(error)
        self._stop(STOP_WAS_CALLED)

    def trigger(self, steps: int = 1) -> None:
        """Capture the next steps. With several ranks listening, they first agree on a step about a second ahead."""
        steps = _whole_number(steps, "trigger(steps=)", least=1)
        if self._session and self._is_started:
            self._session.trigger(steps)
        elif self._session is None and not self._is_started:
            self._early_triggers.append(steps)

    def span(self, name: str) -> Any:
        """A named range, as a context manager or a decorator."""
        if is_compiling():
            return contextlib.nullcontext()
        return Span(self, str(name), f"span/{name}")

    def timed(self, loader: Iterable[T]) -> TimedLoader[T]:
        """Yields the loader's batches and times the wait for each. It does not call step()."""
        return TimedLoader(self, loader)

    def attach(self, model: Any, optimizer: Any = None) -> None:
        """Count their memory, and time the model's forward pass for the monitor. Nothing is put on either."""
        if self._is_monitored:
            require_model(model, optimizer)
        self._owners.add(model, optimizer)
        if isinstance(model, torch.nn.Module) and id(model) not in self._models:
            self._models[id(model)] = model
            if self._is_started and self._is_monitored:
                self._time_forward(model)

    def metrics(self) -> dict[str, float]:
        """The monitor's current figures on this rank. Empty while it is off."""
        return self._session.metrics() if self._session else {}

    def on_event(self, callback: C) -> C:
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
        else:
            self._note_error(error)
            # Even under `strict`, the job's own exception comes before any of ours.
            with contextlib.suppress(ProfilerError):
                self._stop(f"the job ended with {kind.__name__}")

    def __deepcopy__(self, memo: object) -> "Profiler":
        """A model that holds the profiler may be copied, for a moving average of its weights. The copy shares it."""
        return self

    def __reduce__(self) -> tuple[Callable[..., "Profiler"], tuple[Any, ...]]:
        """In another process, or out of a checkpoint, it is a new profiler that has not been started."""
        return functools.partial(type(self), self.config), ()

    @property
    def _is_monitored(self) -> bool:
        return self.config.enable and self.config.monitor.enable

    def _start(self, step: int) -> None:
        config, position, clock = self.config, find_position(), StepClock(step)
        warn_of_absent_ranks(config, position)
        self._handled_error = HandledError(exc_info()[1])
        if config.enable and not has_gil():
            if config.strict:
                raise ProfilerError(NEEDS_GIL)
            log.warning("%s The job goes on without profiling.", NEEDS_GIL)
            return
        snapshots = self._memory.take(position.rank)
        has_work = self._is_monitored or (config.enable and is_selected(config.ranks, position.rank))
        earlier, session = self._session.unfinished() if self._session else [], None
        if has_work or snapshots or earlier:
            ledger = Ledger(self._captures, clock, position.rank, position.world_size, config.strict, self._events.send)
            session = Session(config, position, clock, ledger, self._publishing, snapshots, earlier)
        self._clock, self._session, self._is_started = clock, session, True
        if has_work:
            self._undo_at_stop.callback(follow_workers())
        elif config.enable:
            self._undo_at_stop.callback(absorb_signal(config.dynamic_param.signal))
        for model in list(self._models.values()) if self._is_monitored else ():
            self._time_forward(model)
        if session:
            self._events.open()
            session.owners = self._owners
            if session.driver:
                session.driver.recorder.owners, session.driver.recorder.marks_steps = self._owners, self._marks_steps
                session.driver.has_default_window = self._has_default_window
            while self._early_triggers:
                session.trigger(self._early_triggers.pop(0))
            (call_directly if dynamo_callback() is None else call_outside_graph)(session.advance, step)

    def _stop(self, reason: str) -> None:
        with self._own_lock():
            self._is_started, session = False, self._session
            self._undo_at_stop.close()
        if session:
            unfinished = session.unfinished()
            for stopping in unfinished:
                stopping.stop(reason)
            self._events.close()
            for stopped in (*unfinished, session):
                stopped.ledger.raise_if_strict()

    def _time_forward(self, model: Any) -> None:
        # The model's class may refuse a new attribute.
        Guard("Timing the forward pass").run(lambda: self._undo_at_stop.callback(time_forward(model, self._clock)))

    def _note_error(self, error: BaseException | None) -> None:
        if self._session and not self._session.is_finished and is_failure(error):
            self._session.error = error

    def _own_lock(self) -> AbstractContextManager[Any]:
        if self._lock_owner != os.getpid():  # A fork may have copied it while another thread held it.
            self._lock, self._lock_owner = threading.RLock(), os.getpid()
        return self._lock

    def _fault(self, message: str) -> None:
        if self._session:
            self._session.ledger.fault(message)
        else:
            log.warning("%s", message)

    def _open_range(self, name: str) -> Callable[[], None] | None:
        if self._clock.is_recording and (session := self._session):
            return (call_directly if dynamo_callback() is None else call_outside_graph)(session.open_range, name)
        return None

    def _add_timing(self, timer: str, nanoseconds: int) -> None:
        self._clock.add_timing(timer, nanoseconds)


def _is_left_at_default(options: StaticParam) -> bool:
    """Whether the config says nothing of what is recorded, or when."""
    return options == StaticParam(save_path=options.save_path, analyse_flag=options.analyse_flag)


def _whole_number(value: Any, argument: str, least: int) -> int:
    with contextlib.suppress(TypeError):
        if least <= (number := operator.index(value)) < _MAX_STEPS:
            return number
    raise ProfilerError(f"{argument} cannot be {value!r}: use a whole number, {least} or more.")
