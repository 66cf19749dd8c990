"""What the window driver needs from a recorder."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from profiler.capture.tracked_models import TrackedModels
from profiler.records.manifest import Manifest
from profiler.records.schedule import Window
from profiler.storage.layout import RankFiles


class RawResult(Protocol):
    """A finished recording that is still in memory. Call `export`, and then `free`."""

    can_leave_thread: bool
    """Whether another thread may make both calls while the job goes on."""

    def export(self, path: Path) -> bool:
        """Write the raw trace, and say whether it came out whole."""

    def free(self) -> None: ...


class Ending(NamedTuple):
    process_may_go_on: bool = False
    device_has_finished: bool = True


class Recorder:
    """For each window: `begin`, `step` for each later step, `end`, `take_result`, then `release`."""

    marks_steps = True
    """`record()` marks its one step itself, so that our own start and stop are no part of it."""
    owners = TrackedModels()
    """The Profiler puts its own here."""

    def begin(self, window: Window, step: int, files: RankFiles) -> None:
        """Warm up, or record if `step` is already inside the window."""
        raise NotImplementedError

    def step(self, step: int) -> None:
        raise NotImplementedError

    def lost_events(self) -> str | None:
        """Why the device's events are missing from the current step on, if they are."""
        return None

    def end_last_step(self) -> None:
        """Before the wait for the device, which is no part of the step."""

    def end(self, ending: Ending) -> list[Path]:
        """Stop warming up or recording. Returns what a vendor's tool wrote. The caller has waited for the device."""
        raise NotImplementedError

    def annotate(self, name: str) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def set_paused(self, is_paused: bool) -> None:
        """Stop or resume collecting events, where the recorder can. The caller has waited for the device."""

    def add_notes(self, manifest: Manifest) -> None:
        """After `end`: add what the recorder knows and its trace does not say."""

    def why_nothing_was_written(self) -> str | None:
        """After `end`, for a vendor's tool."""
        return None

    def take_result(self, in_background: bool | None) -> RawResult | None:
        """After `end`: a Chrome trace for the worker. None where the vendor's tool writes its own output."""
        return None

    def release(self) -> None:
        """Leave the window, however far it got."""

    def attach(self, make_way: Callable[[], None]) -> None:
        """Get ready for a job. `make_way` is called just before another profiler starts."""

    def detach(self) -> None:
        """Undo `attach`."""

    def is_taken(self) -> bool:
        """Whether another profiler is at work in this process."""
        return False

    def why_unsafe(self) -> str | None:
        """Why a capture that began now could crash the job, if it could."""
        return None

    def was_displaced(self) -> bool:
        """Whether another profiler has started since `begin`."""
        return False

    def discard_displaced(self) -> None:
        """Stop a recording whose events another thread's profiler took over."""
        self.end(Ending())

    def leave_in_child(self) -> None:
        """After a fork: stop recording in the child, touching nothing that the parent owns."""
