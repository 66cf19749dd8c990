"""Named ranges and timed loaders. They show in captures, and the monitor adds them up."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter_ns
from typing import Any, Generic, Protocol, TypeVar

from profiler.capture.private.torch_state import call_directly, call_outside_graph, dynamo_callback, is_compiling
from profiler.trace.classify import TIMED_LOADER

T = TypeVar("T")


class RangeSink(Protocol):
    def _open_range(self, name: str) -> Callable[[], None] | None: ...

    def _add_timing(self, timer: str, nanoseconds: int) -> None: ...


class Span:
    """A context manager and a decorator. It does nothing in compiled code, where it would break the graph."""

    __slots__ = ("_name", "_open", "_sink", "_timer")

    def __init__(self, sink: RangeSink, name: str, timer: str) -> None:
        self._sink = sink
        self._name = name
        self._timer = timer
        self._open: list[tuple[Callable[[], None] | None, int]] = []

    def __enter__(self) -> None:
        if not is_compiling():
            self._open.append((self._sink._open_range(self._name), perf_counter_ns()))

    def __exit__(self, *_: object) -> None:
        if not is_compiling() and self._open:
            close, began = self._open.pop()
            self._sink._add_timing(self._timer, perf_counter_ns() - began)
            if close is not None:
                (call_directly if dynamo_callback() is None else call_outside_graph)(close)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        sink, name, timer = self._sink, self._name, self._timer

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


class TimedLoader(Generic[T]):
    """Stands in for the loader: it can be iterated once for each epoch, and has its length and attributes."""

    def __init__(self, sink: RangeSink, loader: Iterable[T]) -> None:
        self._sink = sink
        self._loader = loader
        self._iterator: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        wait = Span(self._sink, TIMED_LOADER, "data")
        # Now, not at the first batch: a DataLoader draws its seed here, and the order of draws must not change.
        with wait:
            batches = iter(self._loader)
        return _yield_timed(wait(next), batches)

    def __next__(self) -> T:
        self._iterator = self._iterator or iter(self)
        return next(self._iterator)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def _yield_timed(fetch: Callable[[Iterator[T]], T], batches: Iterator[T]) -> Iterator[T]:
    while True:
        try:
            yield fetch(batches)
        except StopIteration:
            return
