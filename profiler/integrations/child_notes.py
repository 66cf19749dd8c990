"""What the processes below `profiler run` tell it, so that it can finish their exports and speak for them."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import psutil

from profiler.errors import ProfilerError
from profiler.store import places
from profiler.store.layout import MANIFEST_SUFFIX, META_FOLDER
from profiler.store.manifest import read_manifest
from profiler.worker_process import WorkerProcess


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


def finish_exports(notes: list[ChildNote]) -> None:
    """Ray, for one, kills its workers at the end, and with them the processes that were publishing for them."""
    unfinished = []
    for staging, run in {(note.staging, note.run) for note in notes}:
        for path in Path(staging).glob(f"**/{run}_*/{META_FOLDER}/*{MANIFEST_SUFFIX}"):
            with contextlib.suppress(OSError, ProfilerError):
                manifest = read_manifest(path)
                if not manifest.finished and not manifest.error and not _is_running(manifest.process):
                    unfinished.append(str(path))
    if unfinished:
        WorkerProcess(unfinished, [], gives_way=False).wait()


def count_captures(notes: list[ChildNote], save_path: str) -> int:
    with contextlib.suppress(OSError, ProfilerError):
        return sum(name.startswith(tuple(note.run for note in notes)) for name in places.list_names(save_path))
    return 0


def _is_running(process: int) -> bool:
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
