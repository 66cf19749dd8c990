"""Which steps are captured next: the static schedule, and the windows that were asked for."""

import dataclasses
import threading
from dataclasses import dataclass, field
from typing import Any

import msgspec

from profiler.config.schema import StaticParam
from profiler.records.control import Plan

# A schedule that repeats may never leave room for a window, so the search ends after this many start steps.
_MAX_STARTS_TRIED = 100


@dataclass(frozen=True, eq=False)
class Window:
    """The steps of one capture, from `start` until before `end`, and how they are captured."""

    start: int
    end: int
    options: StaticParam
    source: str = "schedule"
    """Who asked for it."""
    ranks: str | None = None
    """The ranks that capture it, if not those of the config."""
    plan: int | None = None
    """Its number in the control folder. Ranks agreed on such a window, so it cannot start late."""
    subfolder: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    seconds: float | None = None
    """The length of a window that goes by time. It begins at once, has no steps, and is never on a `Schedule`."""
    number: int | None = None
    """It tells apart the windows that go by time, since an idle job begins them all at one step."""

    @property
    def warm_up_from(self) -> int:
        """The first step of its warm-up."""
        return max(self.start - self.options.warmup_steps, 0)


class Schedule:
    """The windows to come. It is safe to use from any thread, and from a signal handler."""

    def __init__(self, static: StaticParam | None, step: int) -> None:
        """`static` is the static schedule, if there is one, and `step` is the job's current step."""
        self._static = static
        self._next_static_window = scheduled_window(static, step) if static else None
        self._requested_windows: list[Window] = []
        self.lock = threading.RLock()

    def pending(self) -> list[Window]:
        """Return the requested windows and the next one of the static schedule, earliest first."""
        windows = list(self._requested_windows)
        # It is read once, since another thread may change it.
        static_window = self._next_static_window
        if static_window is not None:
            windows.append(static_window)
        return sorted(windows, key=lambda window: window.start)

    def add(self, window: Window) -> None:
        with self.lock:
            self._requested_windows.append(window)

    def finish(self, window: Window) -> None:
        """Remove a window. One of the static schedule is replaced by the next."""
        with self.lock:
            if window is self._next_static_window:
                self._next_static_window = scheduled_window(window.options, window.end)
            elif window in self._requested_windows:
                self._requested_windows.remove(window)

    def shorten_static(self, steps: int) -> None:
        """Cut the next window of a static schedule that does not repeat down to this many steps."""
        with self.lock:
            if window := self._next_static_window:
                options = dataclasses.replace(window.options, end_step=window.start + steps)
                self._next_static_window = dataclasses.replace(window, end=options.end_step, options=options)

    def end_static(self) -> None:
        """Give up the remaining windows of the static schedule."""
        with self.lock:
            self._next_static_window = None

    def free_start(self, start: int, steps: int) -> int | None:
        """Return the first step from `start` on at which `steps` steps overlap no other window, if one is found."""
        for _ in range(_MAX_STARTS_TRIED):
            end = start + steps
            overlapping = [other for other in self._windows_near(start) if other.start < end and start < other.end]
            if not overlapping:
                return start
            start = max(other.end for other in overlapping)
        return None

    def _windows_near(self, step: int) -> list[Window]:
        """Return the pending windows, and the one that the static schedule has next at that step."""
        windows = self.pending()
        static_window = scheduled_window(self._static, step) if self._static else None
        if static_window is not None:
            windows.append(static_window)
        return windows


def scheduled_window(options: StaticParam, step: int) -> Window | None:
    """Return the first window of the static schedule that is not over at `step`."""
    index = 0
    if step >= options.end_step:
        if options.every is None:
            return None
        index = (step - options.end_step) // options.every + 1
    if options.repeat is not None and index >= options.repeat:
        return None
    offset = index * (options.every or 0)
    return Window(options.start_step + offset, options.end_step + offset, options)


def window_of_plan(number: int, plan: Plan, defaults: StaticParam) -> Window:
    """Return the window of the plan with that number. Options that its request leaves open come from `defaults`."""
    request = plan.request
    changes = {key: value for key, value in msgspec.structs.asdict(request.options).items() if value is not None}
    return Window(
        start=plan.start_step,
        end=plan.end_step,
        options=dataclasses.replace(defaults, **changes),
        source=request.source,
        ranks=plan.ranks,
        plan=number,
        subfolder=request.subfolder,
        metadata=request.metadata,
        seconds=request.seconds or None,
    )
