"""Time Python's garbage collections, which torch does not record."""

import contextlib
import gc
import time
from collections.abc import Callable


class CollectionTimer:
    """Calls `report(start, end, generation)`, in Unix nanoseconds, after each collection."""

    def __init__(self, report: Callable[[int, int, int], None]) -> None:
        self._report = report
        self._began = 0

    def start(self) -> None:
        gc.callbacks.append(self._on_phase)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_phase)

    def _on_phase(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._began = time.time_ns()
        elif self._began:
            self._report(self._began, time.time_ns(), info["generation"])
