"""`profiler recover`."""

from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.shared import tell
from profiler.errors import ProfilerError
from profiler.store import places
from profiler.store.layout import MONITOR_FOLDER
from profiler.store.manifest import read_manifest
from profiler.store.staging import default_staging, staged_for
from profiler.urls import is_url


def command(
    path: Annotated[str, typer.Argument(help="The job's save_path, a capture folder or a staging folder.")],
) -> None:
    """Publish, analyse and upload the exports that a killed job left behind."""
    from profiler.worker.pipeline import finish_all, unfinished_below

    place = places.absolute(path)
    folders = [folder for folder in (Path(place), default_staging(place)) if folder.is_dir()]
    if not folders and not is_url(place):
        raise ProfilerError(f"{place} is not a folder. Give the job's save_path.")
    exports = [files for folder in folders for files in unfinished_below(folder)]
    errors = finish_all(exports)
    for files in exports:
        if files in errors:
            tell(f"error: {files.manifest}: {errors[files]}.")
        elif files.manifest.exists():
            print(f"{read_manifest(files.manifest).destination or files.folder}/{files.trace.name}")
    outcomes = [outcome for folder in folders for outcome in _deliver_leftovers(folder, place)]
    if not exports and not outcomes:
        tell("Nothing is left unfinished on this machine. If the job set staging_path, give that folder.")
    raise typer.Exit(1 if errors or not all(outcomes) else 0)


def _deliver_leftovers(folder: Path, given: str) -> list[bool]:
    """Whether each staged file without a manifest has been delivered. The first failure ends the attempt."""
    from profiler.worker.leftovers import deliver_leftover, staged_leftovers

    save_path = staged_for(folder) or (given if str(folder) != given else None)
    if save_path is None:
        if (folder / MONITOR_FOLDER).is_dir() and not (folder / "control").is_dir():
            tell(f"If this is a staging folder, copy {folder / MONITOR_FOLDER} to the job's save_path yourself.")
        return []
    outcomes = []
    for path in staged_leftovers(folder):
        try:
            if destination := deliver_leftover(path, folder, save_path):
                print(destination)
                outcomes.append(True)
        except ProfilerError as error:
            tell(f"error: {path}: {error}.")
            return [*outcomes, False]
    return outcomes
