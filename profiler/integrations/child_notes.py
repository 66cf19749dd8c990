"""What the processes below `profiler run` tell it, so that it can finish their exports and speak for them."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from profiler.errors import ProfilerError
from profiler.helper_process import is_running
from profiler.store import places
from profiler.store.layout import MANIFEST_SUFFIX, META_FOLDER
from profiler.store.manifest import read_manifest
from profiler.worker_process import WorkerProcess

_LOOK_SECONDS = 0.1


class ChildNote(NamedTuple):
    process: int
    run: str
    staging: str
    is_first_rank: bool


def leave_note(folder: str, run: str, staging: Path, is_first_rank: bool) -> None:
    with contextlib.suppress(OSError):  # The launcher may have ended.
        Path(folder, str(os.getpid())).write_text(json.dumps(ChildNote(os.getpid(), run, str(staging), is_first_rank)))


def read_notes(folder: str) -> list[ChildNote]:
    notes = []
    for path in Path(folder).glob("*"):
        with contextlib.suppress(OSError, ValueError):
            notes.append(ChildNote(*json.loads(path.read_text())))
    return notes


def finish_exports(notes: list[ChildNote], timeout: float) -> None:
    """A process may outlive the script and still be publishing. Ray may also kill it, and its worker too."""
    until = time.monotonic() + timeout
    while any(map(is_running, (unfinished := _unfinished_exports(notes)).values())) and time.monotonic() < until:
        time.sleep(_LOOK_SECONDS)
    if abandoned := [path for path, process in unfinished.items() if not is_running(process)]:
        WorkerProcess(abandoned, [], gives_way=False).wait()


def _unfinished_exports(notes: list[ChildNote]) -> dict[str, int]:
    """Each one's manifest, and the process that made it."""
    unfinished = {}
    for staging, run in {(note.staging, note.run) for note in notes}:
        for path in Path(staging).glob(f"**/{run}_*/{META_FOLDER}/*{MANIFEST_SUFFIX}"):
            with contextlib.suppress(OSError, ProfilerError):
                manifest = read_manifest(path)
                if not manifest.finished and not manifest.error:
                    unfinished[str(path)] = manifest.process
    return unfinished


def count_captures(notes: list[ChildNote], save_path: str) -> int:
    with contextlib.suppress(OSError, ProfilerError):
        return sum(name.startswith(tuple(note.run for note in notes)) for name in places.list_names(save_path))
    return 0
