"""The public face of capture."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable
from threading import get_ident
from time import perf_counter_ns
from types import TracebackType
from typing import Any, TypeVar

from profiler.capture.events import Event
from profiler.capture.lifecycle import Lifecycle
from profiler.capture.publishing.ledger import Capture
from profiler.capture.spans import Span, TimedLoader
from profiler.capture.torch_compat.compiling import call_directly, call_outside_graph, dynamo_callback, is_compiling
from profiler.config.loading import load_config
from profiler.errors import ProfilerError

T = TypeVar("T")
C = TypeVar("C", bound=Callable[[Event], object])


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
        self._lifecycle = Lifecycle(self.config)

    @property
    def captures(self) -> list[Capture]:
        """One record for each capture on this rank: steps, state, paths and error."""
        return list(self._lifecycle.captures)

    def start(self, step: int = 0) -> "Profiler":
        """Begin at global step `step`. Raises ConfigError if the config cannot work on this machine."""
        self._lifecycle.start(_whole_number(step, "start(step=)", least=0))
        return self

    def step(self) -> None:
        """Call at the end of each step."""
        if is_compiling():
            call_outside_graph(self.step)
            return
        clock = self._lifecycle.clock
        clock.step = step = clock.step + 1
        marks = clock.marks
        if marks is not None:
            clock.thread = thread = get_ident()
            marks.append((step, perf_counter_ns(), thread))
        if step >= clock.wake and (session := self._lifecycle.session):
            (call_directly if dynamo_callback() is None else call_outside_graph)(session.coordinator.advance, step)

    def stop(self) -> None:
        """End any open capture, and wait until every trace is published or `stop_timeout` has passed."""
        self._lifecycle.stop()

    def trigger(self, steps: int = 1) -> None:
        """Capture the next steps. With several ranks listening, they first agree on a step about a second ahead."""
        self._lifecycle.trigger(_whole_number(steps, "trigger(steps=)", least=1))

    def span(self, name: str) -> Any:
        """A named range, as a context manager or a decorator."""
        if is_compiling():
            return contextlib.nullcontext()
        return Span(self, str(name), f"span/{name}")

    def timed(self, loader: Iterable[T]) -> TimedLoader[T]:
        """Yields the loader's batches and times the wait for each. It does not call step()."""
        return TimedLoader(self, loader)

    def attach(self, model: Any, optimizer: Any = None) -> None:
        """Time the model's forward pass for the monitor, which times the rest by itself. Hooks come off at stop()."""
        self._lifecycle.attach(model, optimizer)

    def metrics(self) -> dict[str, float]:
        """The monitor's current figures on this rank. Empty while it is off."""
        session = self._lifecycle.session
        return session.monitor.metrics() if session and session.monitor else {}

    def on_event(self, callback: C) -> C:
        """Call back with an `Event` on a slow step, a slowdown, a hang and a finished capture, on another thread."""
        if not callable(callback):
            raise ProfilerError(f"on_event() cannot take {callback!r}: give it a function that takes one event.")
        self._lifecycle.events.add(callback)
        return callback

    def __enter__(self) -> "Profiler":
        return self.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.stop()
        else:
            self._lifecycle.stop(kind)

    def __deepcopy__(self, memo: object) -> "Profiler":
        """A model that holds the profiler may be copied, for a moving average of its weights. The copy shares it."""
        return self

    def __reduce__(self) -> tuple[Callable[..., "Profiler"], tuple[Any, ...]]:
        """In another process, or out of a checkpoint, it is a new profiler that has not been started."""
        return functools.partial(type(self), self.config), ()

    def _open_range(self, name: str) -> Callable[[], None] | None:
        lifecycle = self._lifecycle
        if lifecycle.clock.is_recording and lifecycle.session:
            return (call_directly if dynamo_callback() is None else call_outside_graph)(
                lifecycle.session.coordinator.open_range, name
            )
        return None

    def _add_timing(self, timer: str, nanoseconds: int) -> None:
        self._lifecycle.add_timing(timer, nanoseconds)


def lifecycle_of(profiler: Profiler) -> Lifecycle:
    """For the integrations, which need more than the public interface offers."""
    return profiler._lifecycle  # noqa: SLF001


def _whole_number(value: Any, argument: str, least: int) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise ProfilerError(f"{argument} cannot be {value!r}: use a whole number, {least} or more.")
