"""The exit status of a job that ends without stop(). Its exit handlers, which write its last files, cannot know that.

The C library writes it afterwards, as one byte, into a file beside the rank's status and beside its monitor record.
"""

import contextlib
import os

from profiler.store.attempt import Ending
from profiler.store.layout import RANK_NAME
from profiler.store.places import read_bytes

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
