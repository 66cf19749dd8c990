"""`profiler recover`: finish the work of the worker and the watcher, after they were killed with their job."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.shared import print_stderr
from profiler.common.errors import ProfilerError, describe, require_linux
from profiler.common.urls import is_url
from profiler.records.manifest import read_manifest
from profiler.records.migrations import unnoted_destinations
from profiler.storage import file_systems
from profiler.storage.layout import JOURNAL_SUFFIX, default_stagings, noted_destinations


def command(
    path: Annotated[str, typer.Argument(help="The job's save_path, a capture folder or a staging folder.")],
) -> None:
    """Publish what a killed job left behind: its exports, and the last steps in its journal."""
    require_linux()
    save_path = file_systems.absolute(path)
    roots = [folder for folder in (Path(save_path), *default_stagings(save_path)) if folder.is_dir()]
    if not roots and not is_url(save_path):
        raise ProfilerError(f"{save_path} is not a folder. Give the job's save_path.")
    successes = _publish_exports(roots)
    successes += _recover_journals(roots)
    successes += _deliver_folders(_staged_folders(roots, save_path))
    if not successes:
        print_stderr("Nothing is left unfinished on this machine. If the job set staging_path, give that folder.")
    raise typer.Exit(0 if all(successes) else 1)


def _publish_exports(roots: list[Path]) -> list[bool]:
    """Publish each unfinished export, and return for each whether that worked."""
    from profiler.worker.pipeline import finish_all, unfinished_below

    exports = [files for root in roots for files in unfinished_below(root)]
    errors = finish_all(exports)
    for files in exports:
        if files in errors:
            print_stderr(f"error: {files.manifest}: {errors[files]}.")
        elif files.manifest.exists():
            folder = read_manifest(files.manifest).destination or files.folder
            print(f"{folder}/{files.trace.name}")
    return [files not in errors for files in exports]


def _recover_journals(roots: list[Path]) -> list[bool]:
    """Write the record of each journal whose job and watcher are both gone, and return for each whether that worked."""
    from profiler.records.journal import open_if_abandoned
    from profiler.watcher.main import recover_journal

    paths = sorted(path for root in roots for path in root.glob(f"*{JOURNAL_SUFFIX}"))
    successes = []
    for path in paths:
        try:
            journal = open_if_abandoned(path)
            if journal:
                with contextlib.closing(journal):
                    print(recover_journal(journal))
                successes.append(True)
        except (OSError, ProfilerError) as error:
            print_stderr(f"error: {path}: {describe(error)}")
            successes.append(False)
    return successes


def _staged_folders(roots: list[Path], save_path: str) -> dict[Path, str]:
    """Return the destination of each staged folder of the monitor, or of a vendor's output."""
    destinations: dict[Path, str] = {}
    for root in roots:
        destinations.update(noted_destinations(root))
    for folder, destination in unnoted_destinations(roots, save_path).items():
        destinations.setdefault(folder, destination)
    return destinations


def _deliver_folders(destinations: dict[Path, str]) -> list[bool]:
    """Copy each folder that has something new, and return for each whether it arrived.

    The local files stay, since a job may still add to them.
    """
    from profiler.worker.delivery import deliver_folder

    successes = []
    for folder, destination in destinations.items():
        try:
            if deliver_folder(folder, destination, only_changed=True):
                print(destination)
                successes.append(True)
        except ProfilerError as error:
            print_stderr(f"error: {folder}: {error}.")
            successes.append(False)
    return successes
