"""What the window driver needs from a recorder, which is the tool that records a window's events."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from profiler.capture.collectors.stack_samples import StackSampler
from profiler.capture.tracked_models import TrackedModels
from profiler.records.manifest import Manifest
from profiler.records.schedule import Window
from profiler.storage.layout import RankFiles


class RawResult(Protocol):
    """A finished recording that is still in memory. Call `export`, and then `free`."""

    can_leave_thread: bool
    """Whether another thread may make both calls while the job goes on."""

    def export(self, path: Path) -> bool:
        """Write the raw trace, and return whether it came out whole."""

    def free(self) -> None: ...


class EndConditions(NamedTuple):
    """The state of the job as a window ends, which decides what a recorder may still do."""

    process_may_go_on: bool = False
    device_has_finished: bool = True


class Recorder:
    """The base of all recorders. A subclass must implement `begin`, `step`, `end` and `annotate`.

    For each window the driver calls `begin`, `step` for each later step, `end_last_step`, `end`, `add_notes`,
    `take_result` and `release`. A window that ends in its warm-up goes from `end` to `release`, and one that fails goes
    straight there.
    """

    marks_steps = True
    """False under `record()`, which marks its one step itself, so that our own start and stop are no part of it."""
    tracked_models = TrackedModels()
    """The job's models and optimizers. The Profiler puts its own here."""

    # Once for each session.

    def attach(self, make_way: Callable[[], None]) -> None:
        """Get ready for a job. `make_way` is to be called just before another profiler starts."""

    def detach(self) -> None:
        """Undo `attach`."""

    def leave_in_child(self) -> None:
        """Stop recording in the child of a fork, touching nothing that the parent owns."""

    # Before a window.

    def is_taken(self) -> bool:
        """Return whether another profiler is at work in this process."""
        return False

    def why_unsafe(self) -> str | None:
        """Return why a capture that began now could crash the job, if it could."""
        return None

    # During a window.

    def begin(self, window: Window, step: int, files: RankFiles) -> None:
        """Warm up, or record if `step` is already inside the window."""
        raise NotImplementedError

    def step(self, step: int) -> None:
        """Move on to `step`, which is beginning. At the window's first step, the warm-up turns into recording."""
        raise NotImplementedError

    def annotate(self, name: str) -> AbstractContextManager[object]:
        """Return a context manager that puts a named range into the recording."""
        raise NotImplementedError

    def set_paused(self, is_paused: bool) -> None:
        """Stop or resume collecting events, where the recorder can. The caller has waited for the device."""

    def lost_events(self) -> str | None:
        """Return why the device's events are missing from the current step on, if they are."""
        return None

    @property
    def sampler(self) -> StackSampler | None:
        """What samples the threads' stacks during the recorded steps, if anything does."""
        return None

    def give_up_sampler(self) -> None:
        """Leave the sampler running when the window is released, since the caller has taken it over."""

    def was_displaced(self) -> bool:
        """Return whether another profiler has started since `begin`."""
        return False

    # At the end of a window.

    def end_last_step(self) -> None:
        """Mark the end of the last step. The wait for the device comes next, and is no part of the step."""

    def end(self, conditions: EndConditions) -> list[Path]:
        """Stop warming up or recording, and return what a vendor's tool wrote. The caller has waited for the device."""
        raise NotImplementedError

    def discard_displaced(self) -> None:
        """Stop a recording whose events another thread's profiler took over. This is called in place of `end`."""
        self.end(EndConditions())

    def add_notes(self, manifest: Manifest) -> None:
        """Add what the recorder knows and its trace does not say."""

    def take_result(self, in_background: bool | None) -> RawResult | None:
        """Return a Chrome trace for the worker, or None where the vendor's tool writes its own output.

        `in_background` says whether another thread may export it. None leaves that to the recorder.
        """
        return None

    def why_nothing_was_written(self) -> str | None:
        """Return why a vendor's tool has no output after `end`, if it has none."""
        return None

    def release(self) -> None:
        """Leave the window, however far it got."""
