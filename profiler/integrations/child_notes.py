"""The notes that the processes below `profiler run` leave for it.

From them the launcher learns which runs were made, so that it can finish their exports and give one closing message.
Each note is a small JSON file, named after the id of the process that wrote it.
"""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from profiler.common.errors import ProfilerError
from profiler.common.helper_process import WorkerProcess, is_running
from profiler.records.manifest import read_manifest
from profiler.storage import file_systems
from profiler.storage.layout import JOURNAL_SUFFIX, MANIFEST_SUFFIX, META_FOLDER

_POLL_SECONDS = 0.1
# A watcher needs a moment for its last record, and a few seconds if it was still starting on a busy host.
_MAX_WATCHER_SECONDS = 10


class ChildNote(NamedTuple):
    """What one profiled process says about itself."""

    pid: int
    run: str
    staging: str
    """The local folder in which its captures wait to be exported."""
    is_first_rank: bool


def leave_note(folder: str, run: str, staging: Path, is_first_rank: bool) -> None:
    """Write this process's note into the launcher's folder."""
    note = ChildNote(os.getpid(), run, str(staging), is_first_rank)
    with contextlib.suppress(OSError):  # The launcher may have ended.
        Path(folder, str(note.pid)).write_text(json.dumps(note))


def read_notes(folder: str) -> list[ChildNote]:
    """Return the notes in the folder, without those that cannot be read."""
    notes = []
    for path in Path(folder).glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            notes.append(ChildNote(*json.loads(path.read_text())))
    return notes


def finish_exports(notes: list[ChildNote], timeout: float) -> None:
    """Wait for the children's exports, and run a worker for those whose process has gone.

    A process may outlive the script and still be publishing. Ray may also kill it, and its worker too.
    """
    deadline = time.monotonic() + timeout
    unfinished = _unfinished_exports(notes)
    while any(map(is_running, unfinished.values())) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        unfinished = _unfinished_exports(notes)
    abandoned = [manifest_path for manifest_path, pid in unfinished.items() if not is_running(pid)]
    if abandoned:
        WorkerProcess(abandoned, [], low_priority=False).wait()


def await_last_records(notes: list[ChildNote], timeout: float) -> None:
    """Wait until the watchers of the children that have ended have written how. Each then removes its journal."""
    deadline = time.monotonic() + min(timeout, _MAX_WATCHER_SECONDS)
    for note in notes:
        if is_running(note.pid):
            continue
        for journal in Path(note.staging).glob(f"{note.run}-*-{note.pid}{JOURNAL_SUFFIX}"):
            while journal.exists() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)


def count_captures(notes: list[ChildNote], save_path: str) -> tuple[int, int]:
    """Return how many of the children have published a capture, and how many captures those are."""
    try:
        names = file_systems.list_names(save_path)
    except (OSError, ProfilerError):
        return 0, 0
    runs = tuple(note.run for note in notes if any(name.startswith(note.run) for name in names))
    return len(runs), sum(name.startswith(runs) for name in names)


def _unfinished_exports(notes: list[ChildNote]) -> dict[str, int]:
    """Map the path of each unfinished export's manifest to the id of the process that made it."""
    unfinished = {}
    for staging, run in {(note.staging, note.run) for note in notes}:
        for path in Path(staging).glob(f"**/{run}_*/{META_FOLDER}/*{MANIFEST_SUFFIX}"):
            with contextlib.suppress(OSError, ProfilerError):
                manifest = read_manifest(path)
                if not manifest.finished and not manifest.error:
                    unfinished[str(path)] = manifest.process
    return unfinished
