"""End a window whose loop is over although stop() was never called, so that it blocks no later capture."""

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from profiler.capture.clock import StepClock

_CELL_EVENT = "post_run_cell"


class AbandonedWindows:
    """One for each session that captures. It watches for a notebook's cell that fails, and knows the earlier ones."""

    def __init__(self, clock: StepClock, end: Callable[[str], None]) -> None:
        self.clock, self.end = clock, end
        self._steps_of_others = weakref.WeakKeyDictionary({other: other.clock.step for other in _open})
        get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
        self._cell_events = getattr(get_shell(), "events", None)
        if self._cell_events:
            self._cell_events.register(_CELL_EVENT, self._after_cell)
        _open.add(self)

    def end_others(self) -> None:
        """Of those that have not stepped since this one started."""
        for other, step in list(self._steps_of_others.items()):
            if other.clock.step == step:
                other.end("another profiler started in this process")

    def close(self) -> None:
        _open.discard(self)
        if self._cell_events:
            with contextlib.suppress(ValueError):
                self._cell_events.unregister(_CELL_EVENT, self._after_cell)

    def _after_cell(self, result: Any) -> None:
        if error := getattr(result, "error_in_exec", None):
            self.end(f"its cell ended with {type(error).__name__}")


_open: weakref.WeakSet[AbandonedWindows] = weakref.WeakSet()
