"""One process's attempt at a job: which job it is, where its time has gone, and how it ended.

A job that ends without stop() writes its last files from exit handlers, which cannot know its exit status. The C
library writes that afterwards, as one byte, into a file beside the rank's status and beside its monitor record.
`read_ending` reads it.

A `Literal` is checked when a record is read, so it keeps every value that a release has written.
"""

import os
from typing import Annotated, Literal

from msgspec import Meta, Struct

from profiler.common.stacks import Location
from profiler.storage.file_systems import read_bytes
from profiler.storage.layout import RANK_NAME

STATUS_UNKNOWN = "the job ended with an exit status that is not known"
"""The reason that a rank's files give for its end, until the exit status has been read."""
_MAX_EXIT_FILE_BYTES = 16

Ending = Literal["finished", "ended", "failed", "killed"]
"""How a rank has stopped. `ended` is for a job whose exit status is not known."""
Shortage = Literal["device", "host", "dev_shm", "worker_killed"]
"""What an error says has run out. Of a DataLoader's worker it says only that SIGKILL ended it."""
JobActivity = Literal[
    "training",
    "startup",
    "lost",  # Steps that no checkpoint kept.
    "down",  # The time between two attempts.
    "evaluation",
    "checkpoint",
    "first_batch",  # Waiting for the first batch of an epoch.
    "compile",
    "stall",
    "profiling",
    "idle",  # Waiting for requests.
    "other",
]
"""What a second of a job's time counts as."""
ActivityDetail = Literal[
    "imports", "process_group", "loading", "skipping_batches", "no_record", "reading_data", "model", "waiting"
]
Seconds = Annotated[float, Meta(ge=0, le=1e10)]


class Spent(Struct, gc=False):
    """The time that has gone into one activity at one place."""

    activity: JobActivity
    seconds: Seconds
    where: str | None = None
    detail: ActivityDetail | None = None
    """Start-up can be `imports`, building the `process_group`, `loading` a checkpoint, `skipping_batches`,
    `reading_data`, calls of a `model`, or `waiting` for another process.

    `no_record` is the `other` time of an attempt that has left no readable record.
    """
    location: Location | None = None
    is_before_line: bool = False
    """The time passed before anything was sampled, so only the line that the job had reached afterwards is known."""


class Launch(Struct, kw_only=True):
    """What tells the attempts of one job from other runs."""

    script: str = ""
    job_id: str | None = None
    """The id that Slurm or torchrun has given the job."""
    restarts: Annotated[int, Meta(ge=0, le=1 << 30)] = 0
    """How many attempts the launcher says that there have been before."""
    role: str = ""
    """The function or the script that the process runs."""
    script_id: str | None = None
    """The same for all processes under one `profiler run`."""
    is_helper: bool = False
    """The script of `profiler run` has started this process."""
    is_ray_worker: bool = False


class Failure(Struct):
    """The exception that ended a rank."""

    error: str
    """The exception's type. Its text may hold the user's data, and is left to the job's own log."""
    where: str | None = None
    shortage: Shortage | None = None
    location: Location | None = None


class TimeSpent(Struct, kw_only=True):
    """Where a rank's time has gone, from the start of its process until its record was written."""

    began_at: Seconds
    """The Unix time at which the process started."""
    launch: Launch
    first_step: int
    parts: list[Spent] = []
    slice_seconds: Annotated[float, Meta(gt=0, le=1e10)] = 0.25
    slices: list[dict[str, Seconds]] = []
    """The same time cut into slices of `slice_seconds`, each with its seconds by activity."""
    checkpoints: int = 0
    unsaved_seconds: Seconds = 0.0
    """The time in steps since the last checkpoint."""
    unsaved_steps: int = 0
    has_trained: bool = False
    restarts_workers: bool = False
    """A DataLoader starts new workers for each epoch."""

    @property
    def seconds(self) -> float:
        return sum(part.seconds for part in self.parts)

    def seconds_in(self, *activities: JobActivity) -> float:
        return sum(part.seconds for part in self.parts if part.activity in activities)


def exit_status_path(folder: str | os.PathLike[str], rank: int) -> str:
    return f"{folder}/{RANK_NAME.format(rank=rank)}.exit"


def read_ending(folder: str, rank: int) -> tuple[Ending, str]:
    """Return what the exit status says of a rank whose own files only say `ended`, and the same in words."""
    try:
        exit_status = read_bytes(exit_status_path(folder, rank), _MAX_EXIT_FILE_BYTES)[0]
    except (OSError, ValueError, IndexError):
        return "ended", STATUS_UNKNOWN
    if exit_status:
        return "failed", f"the job exited with status {exit_status}"
    return "finished", "the script ended"
