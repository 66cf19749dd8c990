"""Which run began last in a save_path. A run that ends before its window leaves nothing else to show for it."""

import contextlib
import time

import msgspec

from profiler.errors import ProfilerError
from profiler.store import places
from profiler.store.layout import is_capture_name

_FILE_NAME = ".latest-run"
_MOST_BYTES = 4096


class RunStart(msgspec.Struct):
    run: str
    began_at: float
    """Unix time."""


def note_run(save_path: str, run: str) -> None:
    """Only beside earlier captures, which could be taken for this run's."""
    if any(is_capture_name(name) and not name.startswith(run) for name in places.list_names(save_path)):
        places.write_bytes(f"{save_path}/{_FILE_NAME}", msgspec.json.encode(RunStart(run, time.time())))


def noted_run(save_path: str) -> RunStart | None:
    with contextlib.suppress(OSError, ProfilerError, msgspec.DecodeError):
        return msgspec.json.decode(places.read_bytes(f"{save_path}/{_FILE_NAME}", _MOST_BYTES), type=RunStart)
    return None
