"""What the window driver needs from a recorder."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from profiler.capture.schedule import Window
from profiler.store.layout import RankFiles


class Recorder:
    """For each window: `begin`, `step` for each later step, `end`, `export` if `exports_raw`, then `release`."""

    exports_raw = False
    """The result is a Chrome trace for the worker. Otherwise the vendor's tool writes its own output."""

    def begin(self, window: Window, step: int, files: RankFiles) -> None:
        """Warm up, or record if `step` is already inside the window."""
        raise NotImplementedError

    def step(self, step: int) -> None:
        raise NotImplementedError

    def end(self) -> list[Path]:
        """Stop warming up or recording. Returns what a vendor's tool wrote."""
        raise NotImplementedError

    def annotate(self, name: str) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def set_paused(self, is_paused: bool) -> None:
        """Stop or resume collecting events, where the recorder can."""

    def has_collective_in_flight(self) -> bool:
        """Ending is unsafe while this is true. From the first true answer on, nothing more is collected."""
        return False

    def export(self, path: Path) -> bool:
        """Write the raw trace, and say whether it came out whole."""
        return False

    def release(self) -> None:
        """Leave the window, however far it got."""

    def attach(self, make_way: Callable[[], None]) -> None:
        """Get ready for a job. `make_way` is called just before another profiler starts."""

    def detach(self) -> None:
        """Undo `attach`."""

    def is_taken(self) -> bool:
        """Whether another profiler is at work in this process."""
        return False

    def was_displaced(self) -> bool:
        """Whether another profiler has started since `begin`."""
        return False

    def discard_displaced(self) -> None:
        """Stop a recording whose events another thread's profiler took over."""
        self.end()

    def leave_in_child(self) -> None:
        """After a fork: stop recording in the child, touching nothing that the parent owns."""
