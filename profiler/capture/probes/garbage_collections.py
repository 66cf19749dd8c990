"""Time Python's garbage collections, which torch does not record."""

import contextlib
import gc
from collections.abc import Callable
from time import monotonic_ns

from profiler.capture.process.patch import Undo

_subscribers: list[Callable[[int, int], None]] = []
_began = 0


def watch_collections(report: Callable[[int, int], None]) -> Undo:
    """Calls `report(nanoseconds, generation)` as each collection ends."""

    def undo() -> None:
        with contextlib.suppress(ValueError):
            _subscribers.remove(report)
            if not _subscribers:
                gc.callbacks.remove(_on_phase)

    _subscribers.append(report)
    if _on_phase not in gc.callbacks:
        gc.callbacks.append(_on_phase)
    return undo


def _on_phase(phase: str, info: dict[str, int]) -> None:
    global _began
    if phase == "start":
        _began = monotonic_ns()
    elif _began:
        duration, _began = monotonic_ns() - _began, 0
        for report in _subscribers:
            report(duration, info["generation"])
