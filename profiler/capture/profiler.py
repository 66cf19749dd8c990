"""The public face of capture."""

import contextlib
import functools
import operator
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from threading import get_ident
from time import perf_counter_ns
from types import TracebackType
from typing import Any, TypeVar

from profiler.capture.clock import StepClock
from profiler.capture.engines.runtime import call_outside_graph, is_compiling
from profiler.capture.ledger import Capture
from profiler.capture.memory import MemoryProfiling
from profiler.capture.monitor.hooks import PhaseHooks
from profiler.capture.ranks import Position, find_position
from profiler.capture.session import Session, is_selected
from profiler.capture.signals import absorb_signal
from profiler.capture.spans import Span, TimedLoader
from profiler.config.loading import load_config
from profiler.config.values import format_ranks
from profiler.errors import ProfilerError
from profiler.logs import log

T = TypeVar("T")


class Profiler:
    """Captures traces of a training or inference loop.

        with Profiler("configs/static.yaml") as prof:
            for batch in loader:
                train(batch)
                prof.step()

    `config` is anything that `load_config` takes. A wrong one raises ConfigError here.
    """

    def __init__(self, config: object = None) -> None:
        self.config = load_config(config)
        self._clock = StepClock()
        self._captures: list[Capture] = []
        self._session: Session | None = None
        self._hooks: list[PhaseHooks] = []
        self._early_triggers: list[int] = []
        self._is_started = False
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
            if self._is_started:
                return self
            config, position = self.config, find_position()
            self._warn_of_absent_ranks(position)
            clock = StepClock(step)
            snapshots = self._memory.take(position.rank)
            has_work = config.enable and (config.monitor.enable or is_selected(config.ranks, position.rank))
            earlier = self._session.unfinished() if self._session else []
            needs_session = has_work or snapshots or earlier
            session = Session(config, position, clock, self._captures, snapshots, earlier) if needs_session else None
            self._clock, self._session, self._is_started = clock, session, True
            if config.enable and not has_work:
                self._undo_at_stop.callback(absorb_signal(config.dynamic_param.signal))
            if session:
                while self._early_triggers:
                    session.trigger(self._early_triggers.pop(0))
                for hooks in self._hooks:
                    hooks.register()
                call_outside_graph(session.advance, step)
        return self

    def step(self) -> None:
        """Call at the end of each step."""
        if is_compiling():
            call_outside_graph(self.step)
            return
        clock = self._clock
        clock.step = step = clock.step + 1
        marks = clock.marks
        if marks is not None:
            marks.append((step, perf_counter_ns()))
            clock.thread = get_ident()
        if step >= clock.wake and self._session:
            call_outside_graph(self._session.advance, step)

    def stop(self) -> None:
        """End any open capture, and wait until every trace is published or `stop_timeout` has passed."""
        self._stop("stop() was called")

    def trigger(self, steps: int = 1) -> None:
        """Capture the next steps. With several ranks listening, they first agree on a step about a second ahead."""
        steps = _whole_number(steps, "trigger(steps=)", least=1)
        if self._session and self._is_started:
            with self._session.ledger.absorbing("trigger()"):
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
        """Time forward, backward and optimizer for the monitor. The hooks come off at stop()."""
        if self.config.enable and self.config.monitor.enable and not any(hooks.model is model for hooks in self._hooks):
            self._hooks.append(PhaseHooks(model, optimizer, self._add_timing, lambda: self._clock.step))
            if self._is_started:
                self._hooks[-1].register()

    def __enter__(self) -> "Profiler":
        return self.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.stop()
        else:
            with contextlib.suppress(ProfilerError):  # Even under `strict`, the job's own exception comes first.
                self._stop(f"the job ended with {kind.__name__}")

    def __deepcopy__(self, memo: object) -> "Profiler":
        """A model that holds the profiler may be copied, for a moving average of its weights. The copy shares it."""
        return self

    def __reduce__(self) -> tuple[Callable[..., "Profiler"], tuple[Any, ...]]:
        """In another process, or out of a checkpoint, it is a new profiler that has not been started."""
        return functools.partial(type(self), self.config), ()

    def _stop(self, reason: str) -> None:
        with self._own_lock():
            self._is_started = False
            session = self._session
            self._undo_at_stop.close()
            for hooks in self._hooks:
                hooks.remove()
        if session:
            unfinished = session.unfinished()
            for stopping in unfinished:
                stopping.stop(reason)
            for stopped in (*unfinished, session):
                stopped.ledger.raise_if_strict()

    def _own_lock(self) -> AbstractContextManager[Any]:
        if self._lock_owner != os.getpid():  # A fork may have copied it while another thread held it.
            self._lock, self._lock_owner = threading.RLock(), os.getpid()
        return self._lock

    def _warn_of_absent_ranks(self, position: Position) -> None:
        absent = [rank for rank in self.config.ranks if rank >= position.world_size]
        if absent and self.config.enable and position.rank == 0 and position.size_is_known:
            outcome = "No rank is profiled" if len(absent) == len(self.config.ranks) else "The others are profiled"
            log.warning(
                "ranks lists %s, outside the world size of %d. %s. Use global ranks from 0 to %d.",
                *(format_ranks(absent), position.world_size, outcome, position.world_size - 1),
            )

    def _fault(self, message: str) -> None:
        if self._session:
            self._session.ledger.fault(message)
        else:
            log.warning("%s", message)

    def _open_range(self, name: str) -> Callable[[], None] | None:
        if self._clock.wake == 0 and self._session:
            return call_outside_graph(self._session.open_range, name)
        return None

    def _add_timing(self, timer: str, nanoseconds: int) -> None:
        clock = self._clock
        timings = clock.timings
        if timings is not None:
            timings.append((clock.step, timer, nanoseconds))


def _whole_number(value: Any, argument: str, least: int) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise ProfilerError(f"{argument} cannot be {value!r}: use a whole number, {least} or more.")
