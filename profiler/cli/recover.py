"""`profiler recover`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.shared import tell
from profiler.common.errors import ProfilerError, describe, require_linux
from profiler.common.urls import is_url
from profiler.records.manifest import read_manifest
from profiler.storage import file_systems
from profiler.storage.layout import JOURNAL_SUFFIX, MONITOR_FOLDER, default_stagings, noted_destinations


def command(
    path: Annotated[str, typer.Argument(help="The job's save_path, a capture folder or a staging folder.")],
) -> None:
    """Publish what a killed job left behind: its exports, and the last steps in its journal."""
    require_linux()
    from profiler.worker.pipeline import finish_all, unfinished_below

    place = file_systems.absolute(path)
    folders = [folder for folder in (Path(place), *default_stagings(place)) if folder.is_dir()]
    if not folders and not is_url(place):
        raise ProfilerError(f"{place} is not a folder. Give the job's save_path.")
    exports = [files for folder in folders for files in unfinished_below(folder)]
    errors = finish_all(exports)
    for files in exports:
        if files in errors:
            tell(f"error: {files.manifest}: {errors[files]}.")
        elif files.manifest.exists():
            print(f"{read_manifest(files.manifest).destination or files.folder}/{files.trace.name}")
    outcomes = [*_read_journals(folders), *_deliver_folders(_staged_folders(folders, place))]
    if not exports and not outcomes:
        tell("Nothing is left unfinished on this machine. If the job set staging_path, give that folder.")
    raise typer.Exit(1 if errors or not all(outcomes) else 0)


def _read_journals(roots: list[Path]) -> list[bool]:
    """For each whose job and watcher are both gone, whether its record could be written."""
    from profiler.records.journal import open_if_abandoned
    from profiler.watcher.main import recover_journal

    outcomes = []
    for path in sorted(path for root in roots for path in root.glob(f"*{JOURNAL_SUFFIX}")):
        try:
            if journal := open_if_abandoned(path):
                with contextlib.closing(journal):
                    print(recover_journal(journal))
                outcomes.append(True)
        except (OSError, ProfilerError) as error:
            tell(f"error: {path}: {describe(error)}")
            outcomes.append(False)
    return outcomes


def _staged_folders(roots: list[Path], place: str) -> dict[Path, str]:
    """The monitor's folders and vendors' output, with their destinations."""
    staged = {folder: destination for root in roots for folder, destination in noted_destinations(root).items()}
    # The first release left no notes. Its monitor's folders are bound for the save_path that was given.
    for root in roots:
        for folder in set(root.glob(f"{MONITOR_FOLDER}/*/rank*")) - set(staged) if str(root) != place else ():
            staged[folder] = f"{place}/{folder.relative_to(root)}"
    return staged


def _deliver_folders(staged: dict[Path, str]) -> list[bool]:
    """For each that had something new, whether it arrived. The local files stay, since a job may still add to them."""
    from profiler.worker.delivery import deliver_folder

    delivered = []
    for folder, destination in staged.items():
        try:
            if deliver_folder(folder, destination, only_changed=True):
                print(destination)
                delivered.append(True)
        except ProfilerError as error:
            tell(f"error: {folder}: {error}.")
            delivered.append(False)
    return delivered
