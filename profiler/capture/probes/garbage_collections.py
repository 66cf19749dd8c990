"""Time Python's garbage collections, which torch does not record."""

import contextlib
import gc
from collections.abc import Callable
from time import monotonic_ns

from profiler.capture.process.guard import Guard
from profiler.capture.process.patch import Undo
from profiler.capture.torch_compat.compiling import never_compile_below

_subscribers: list[tuple[Guard, Callable[[int, int], None]]] = []
_began = 0


def watch_collections(report: Callable[[int, int], None]) -> Undo:
    """Calls `report(nanoseconds, generation)` as each collection ends."""
    subscriber = (Guard("Timing garbage collections"), report)

    def undo() -> None:
        with contextlib.suppress(ValueError):
            _subscribers.remove(subscriber)
            if not _subscribers:
                gc.callbacks.remove(_on_phase)

    _subscribers.append(subscriber)
    if _on_phase not in gc.callbacks:
        gc.callbacks.append(_on_phase)
    return undo


@never_compile_below
def _on_phase(phase: str, info: dict[str, int]) -> None:
    global _began
    if phase == "start":
        _began = monotonic_ns()
    elif _began:
        duration = monotonic_ns() - _began
        _began = 0
        for guard, report in _subscribers:
            guard.run(report, duration, info["generation"])
