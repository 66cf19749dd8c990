"""
The exit status of a job that ends without stop(). Its exit handlers, which write its last files, cannot know that.

The C library writes it afterwards, as one byte, into a file beside the rank's status and beside its monitor record.

One process's attempt at a job: which job it is, where its time has gone, and how it ended.
"""

import contextlib
import os
from typing import Annotated, Literal

from msgspec import Meta, Struct

from profiler.common.stacks import Location
from profiler.storage.file_systems import read_bytes
from profiler.storage.layout import RANK_NAME

Ending = Literal["finished", "ended", "failed", "killed"]
"""`ended` is for a job whose exit status is not known."""
Shortage = Literal["device", "host", "dev_shm", "worker_killed"]
"""What an error says has run out. Of a DataLoader's worker it says only that SIGKILL ended it."""
Seconds = Annotated[float, Meta(ge=0, le=1e10)]


class Spent(Struct, gc=False):
    activity: str
    seconds: Seconds
    where: str | None = None
    detail: str | None = None
    """Of start-up: `imports`, `process_group`, `loading` or `skipping_batches`. Of `other`: `no_record`."""
    location: Location | None = None
    is_before_line: bool = False
    """The time passed before anything was sampled, so only the line that the job had reached afterwards is known."""


class Launch(Struct, kw_only=True):
    """What tells the attempts of one job from other runs."""

    script: str = ""
    job_id: str | None = None
    """Slurm's or torchrun's."""
    restarts: Annotated[int, Meta(ge=0, le=1 << 30)] = 0
    """How many attempts the launcher says that there have been before."""


class Failure(Struct):
    error: str
    """The exception's type. Its text may hold the user's data, and is left to the job's own log."""
    where: str | None = None
    shortage: Shortage | None = None
    location: Location | None = None


class TimeSpent(Struct, kw_only=True):
    """From the process's start until the record was written."""

    began_at: Seconds
    launch: Launch
    first_step: int
    parts: list[Spent] = []
    slice_seconds: Annotated[float, Meta(gt=0, le=1e10)] = 0.25
    slices: list[dict[str, Seconds]] = []
    """The same by activity, for each slice of time."""
    checkpoints: int = 0
    unsaved_seconds: Seconds = 0.0
    """In steps since the last checkpoint."""
    unsaved_steps: int = 0
    has_trained: bool = False
    restarts_workers: bool = False
    """A DataLoader starts new workers for each epoch."""

    @property
    def seconds(self) -> float:
        return sum(part.seconds for part in self.parts)

    def seconds_in(self, *activities: str) -> float:
        return sum(part.seconds for part in self.parts if part.activity in activities)


STATUS_UNKNOWN = "the job ended with an exit status that is not known"


def exit_status_path(folder: str | os.PathLike[str], rank: int) -> str:
    return f"{folder}/{RANK_NAME.format(rank=rank)}.exit"


def read_ending(folder: str, rank: int) -> tuple[Ending, str]:
    """Of a rank that has `ended`: what became of it, and that in words."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        if status := read_bytes(exit_status_path(folder, rank), 16)[0]:
            return "failed", f"the job exited with status {status}"
        return "finished", "the script ended"
    return "ended", STATUS_UNKNOWN
