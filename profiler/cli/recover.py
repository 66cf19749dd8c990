"""`profiler recover`."""

from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.shared import tell
from profiler.errors import ProfilerError
from profiler.store import places
from profiler.store.layout import default_staging
from profiler.store.manifest import read_manifest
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
    if not exports:
        tell("Nothing is left unfinished on this machine.")
    raise typer.Exit(1 if errors else 0)
