"""Staged files that have no manifest: the monitor's, and what a vendor's tool wrote."""

from pathlib import Path

from profiler.store import places
from profiler.store.layout import META_FOLDER, MONITOR_FOLDER, TRACE_SUFFIX
from profiler.store.staging import destination_of
from profiler.worker.delivery import deliver, is_delivered


def staged_leftovers(staging: Path) -> list[Path]:
    def is_leftover(parts: tuple[str, ...]) -> bool:
        is_in_capture = any("_step" in part for part in parts[:-1])
        return parts[0] == MONITOR_FOLDER or (
            is_in_capture and parts[-2] != META_FOLDER and not parts[-1].endswith(TRACE_SUFFIX)
        )

    return [path for path in map(Path, places.list_files(str(staging))) if is_leftover(path.relative_to(staging).parts)]


def deliver_leftover(path: Path, staging: Path, save_path: str) -> str | None:
    """Returns its destination, or None if it was there already. It stays, since a running job may still add to it."""
    destination = destination_of(path, staging, save_path)
    if is_delivered(path, destination):
        return None
    deliver(path, destination)
    return destination
