"""The local folder in which output waits until it has reached save_path."""

import hashlib
import os
import re
import tempfile
from pathlib import Path

from profiler.store.files import write_atomic
from profiler.store.layout import RANK_NAME

_SAVE_PATH_FILE = ".save_path"
_RANK_FOLDER = re.compile(r"staged-rank\d+")


def default_staging(save_path: str) -> Path:
    digest = hashlib.sha256(os.fsencode(save_path)).hexdigest()[:12]
    return Path(tempfile.gettempdir(), f"step-profiler-{os.geteuid()}-{digest}")


def rank_staging(staging: Path, rank: int) -> Path:
    """Each rank has its own, so that none removes a folder that another is about to write to."""
    return staging / f"staged-{RANK_NAME.format(rank=rank)}"


def prepare_staging(staging: Path, save_path: str) -> None:
    """Make the folder, and note in it where its files are bound for."""
    staging.mkdir(mode=0o700, parents=True, exist_ok=True)
    if staged_for(staging) != save_path:
        write_atomic(staging / _SAVE_PATH_FILE, os.fsencode(save_path))


def staged_for(staging: Path) -> str | None:
    """The save_path of the job that last used this staging folder."""
    note = staging / _SAVE_PATH_FILE
    return os.fsdecode(note.read_bytes()) if note.is_file() else None


def destination_of(local: Path, staging: Path, save_path: str) -> str:
    parts = local.relative_to(staging).parts
    return "/".join([save_path, *parts[bool(_RANK_FOLDER.fullmatch(parts[0])) :]])
