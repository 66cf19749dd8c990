"""Which steps are captured next: the static schedule and the windows that were asked for."""

import dataclasses
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from profiler.config.schema import StaticParam
from profiler.records.control import Plan

_PLACES_TRIED = 100


@dataclass(frozen=True, eq=False)
class Window:
    start: int
    end: int
    options: StaticParam
    source: str = "schedule"
    ranks: str | None = None
    """The ranks that capture it, if not those of the config."""
    plan: int | None = None
    """Its number in the control folder. Ranks agreed on such a window, so it cannot start late."""
    subfolder: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def warm_up_from(self) -> int:
        return max(self.start - self.options.warmup_steps, 0)


def scheduled_window(options: StaticParam, step: int) -> Window | None:
    """The first window of the static schedule that is not over at `step`."""
    index = 0
    if step >= options.end_step:
        if options.every is None:
            return None
        index = (step - options.end_step) // options.every + 1
    if options.repeat is not None and index >= options.repeat:
        return None
    offset = index * (options.every or 0)
    return Window(options.start_step + offset, options.end_step + offset, options)


def window_of(number: int, plan: Plan, defaults: StaticParam) -> Window:
    request = plan.request
    changes = {key: value for key, value in msgspec.structs.asdict(request.options).items() if value is not None}
    options = dataclasses.replace(defaults, **changes)
    return Window(
        plan.start_step, plan.end_step, options, request.source, plan.ranks, number, request.subfolder, request.metadata
    )


class Schedule:
    """The windows to come. Safe to use from any thread, and from a signal handler."""

    def __init__(self, static: StaticParam | None, step: int) -> None:
        self._static = static
        self._scheduled = scheduled_window(static, step) if static else None
        self._requested: list[Window] = []
        self.lock = threading.RLock()

    def pending(self) -> list[Window]:
        return sorted(filter(None, [*self._requested, self._scheduled]), key=lambda window: window.start)

    def add(self, window: Window) -> None:
        with self.lock:
            self._requested.append(window)

    def finish(self, window: Window) -> None:
        with self.lock:
            if window is self._scheduled:
                self._scheduled = scheduled_window(window.options, window.end)
            elif window in self._requested:
                self._requested.remove(window)

    def end_static(self) -> None:
        with self.lock:
            self._scheduled = None

    def free_start(self, start: int, steps: int) -> int | None:
        """The first step from `start` on at which `steps` steps overlap no other window."""
        for _ in range(_PLACES_TRIED):
            ends = [other.end for other in self._around(start) if other.start < start + steps and start < other.end]
            if not ends:
                return start
            start = max(ends)
        return None

    def _around(self, step: int) -> Iterator[Window]:
        yield from self.pending()
        if self._static and (window := scheduled_window(self._static, step)):
            yield window
