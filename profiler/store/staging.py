"""The local folder in which output waits until it has reached save_path."""

import hashlib
import os
import re
import tempfile
from pathlib import Path

from profiler.store.files import write_atomic
from profiler.store.layout import RANK_NAME

_DESTINATION_FILE = ".destination"
_RANK_FOLDER = re.compile(r"staged-rank\d+")


def default_staging(save_path: str) -> Path:
    digest = hashlib.sha256(os.fsencode(save_path)).hexdigest()[:12]
    return Path(tempfile.gettempdir(), f"step-profiler-{os.geteuid()}-{digest}")


def rank_staging(staging: Path, rank: int) -> Path:
    """Each rank has its own, so that none removes a folder that another is about to write to."""
    return staging / f"staged-{RANK_NAME.format(rank=rank)}"


def prepare_staging(staging: Path) -> None:
    staging.mkdir(mode=0o700, parents=True, exist_ok=True)


def note_destination(folder: Path, destination: str) -> None:
    """For a staged folder that has no manifest, so that `profiler recover` can deliver it."""
    write_atomic(folder / _DESTINATION_FILE, os.fsencode(destination))


def noted_destinations(staging: Path) -> dict[Path, str]:
    return {note.parent: os.fsdecode(note.read_bytes()) for note in sorted(staging.rglob(_DESTINATION_FILE))}


def destination_of(local: Path, staging: Path, save_path: str) -> str:
    parts = local.relative_to(staging).parts
    return "/".join([save_path, *parts[bool(_RANK_FOLDER.fullmatch(parts[0])) :]])
