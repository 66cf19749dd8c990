"""What `Profiler.span` and `Profiler.timed` return. Both show as ranges in captures, and the monitor adds them up.

Users' checkpoints hold objects of these classes, so their module, names and attributes must stay.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter_ns
from typing import Any, Generic, Protocol, TypeVar

from profiler.capture.private.torch_state import call_directly, call_outside_graph, dynamo_callback, is_compiling
from profiler.trace.classify import TIMED_LOADER

# The monitor's timer for the waits of all timed loaders.
_LOADER_TIMER = "data"

Batch = TypeVar("Batch")


class RangeSink(Protocol):
    """What a span needs of its `Profiler`. The methods are private, since they are not for users."""

    def _open_range(self, name: str) -> Callable[[], None] | None:
        """Open a named range if this thread is being recorded, and return the function that closes it."""

    def _add_timing(self, timer: str, nanoseconds: int) -> None:
        """Add a duration to one of the monitor's timers."""


class Span:
    """A named range, as a context manager or a decorator.

    It does nothing in compiled code, where it would break the graph.
    """

    __slots__ = ("_name", "_open", "_sink", "_timer")

    def __init__(self, sink: RangeSink, name: str, timer: str) -> None:
        self._sink = sink
        self._name = name
        self._timer = timer
        self._open: list[tuple[Callable[[], None] | None, int]] = []
        """For each `with` block that has not ended, the function that closes its range and the time when it began."""

    def __enter__(self) -> None:
        if not is_compiling():
            close_range = self._sink._open_range(self._name)
            self._open.append((close_range, perf_counter_ns()))

    def __exit__(self, *_: object) -> None:
        if not is_compiling() and self._open:
            close_range, began_ns = self._open.pop()
            self._sink._add_timing(self._timer, perf_counter_ns() - began_ns)
            if close_range is not None:
                call = call_directly if dynamo_callback() is None else call_outside_graph
                call(close_range)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function or a coroutine function, so that each call runs in a span of its own."""
        sink = self._sink
        name = self._name
        timer = self._timer

        async def await_in_span(*args: Any, **kwargs: Any) -> Any:
            with Span(sink, name, timer):
                return await function(*args, **kwargs)

        def call_in_span(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return function(*args, **kwargs)
            with Span(sink, name, timer):
                return function(*args, **kwargs)

        if inspect.iscoroutinefunction(function):
            return functools.wraps(function)(await_in_span)
        # Dynamo caches by code object. With one shared by all decorated functions, each would recompile the others.
        call_in_span.__code__ = call_in_span.__code__.replace()
        return functools.wraps(function)(call_in_span)


class TimedLoader(Generic[Batch]):
    """Stands in for a loader, and times the wait for each batch.

    It can be iterated once for each epoch, and has the loader's length and public attributes.
    """

    def __init__(self, sink: RangeSink, loader: Iterable[Batch]) -> None:
        self._sink = sink
        self._loader = loader
        self._iterator: Iterator[Batch] | None = None
        """The iterator behind direct calls of next()."""

    def __iter__(self) -> Iterator[Batch]:
        span = Span(self._sink, TIMED_LOADER, _LOADER_TIMER)
        # A DataLoader draws its seed here. Putting this off until the first batch would change the order of draws.
        with span:
            batches = iter(self._loader)
        timed_next = span(next)
        return _yield_timed(timed_next, batches)

    def __next__(self) -> Batch:
        if self._iterator is None:
            self._iterator = iter(self)
        return next(self._iterator)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._loader)

    def __getattr__(self, name: str) -> Any:
        # While this object is being unpickled or copied it has no `_loader`, and asking for that would recurse.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def _yield_timed(timed_next: Callable[[Iterator[Batch]], Batch], batches: Iterator[Batch]) -> Iterator[Batch]:
    """Yield each batch without keeping it in a variable, which would keep it alive during the next fetch."""
    while True:
        try:
            yield timed_next(batches)
        except StopIteration:
            return
