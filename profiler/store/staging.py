"""The local folder in which output waits until it has reached save_path."""

import contextlib
import hashlib
import itertools
import os
import re
import stat
import tempfile
from pathlib import Path

from profiler.logs import log
from profiler.store.files import write_atomic
from profiler.store.layout import RANK_NAME
from profiler.store.places import read_bytes

_DESTINATION_FILE = ".destination"
_MOST_PATH_BYTES = 1 << 16
_RANK_FOLDER = re.compile(r"staged-rank\d+")


def claim_default_staging(save_path: str) -> Path:
    """Its name can be guessed, so someone else may have made it first. Then the next name is taken."""
    usual = _usual_staging(save_path)
    folders = itertools.chain([usual], (Path(f"{usual}-{number}") for number in itertools.count(2)))
    folder = next(filter(make_private, folders))
    if folder != usual:
        log.warning("%s is not this user's alone, so traces are staged in %s instead.", usual, folder)
    return folder


def default_stagings(save_path: str) -> list[Path]:
    """Those that this user's jobs have left."""
    usual = _usual_staging(save_path)
    return sorted(filter(_is_private, usual.parent.glob(f"{usual.name}*")))


def make_private(folder: Path) -> bool:
    """Make the folder if it is not there. False if another user could read or change what is in it."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700, parents=True)
        return True
    return _is_private(folder)


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _usual_staging(save_path: str) -> Path:
    digest = hashlib.sha256(os.fsencode(save_path)).hexdigest()[:12]
    return Path(tempfile.gettempdir(), f"step-profiler-{os.geteuid()}-{digest}")


def rank_staging(staging: Path, rank: int) -> Path:
    """Each rank has its own, so that none removes a folder that another is about to write to."""
    return staging / f"staged-{RANK_NAME.format(rank=rank)}"


def note_destination(folder: Path, destination: str) -> None:
    """For a staged folder that has no manifest, so that `profiler recover` can deliver it."""
    write_atomic(folder / _DESTINATION_FILE, os.fsencode(destination))


def noted_destinations(staging: Path) -> dict[Path, str]:
    return {
        note.parent: os.fsdecode(read_bytes(str(note), _MOST_PATH_BYTES))
        for note in sorted(staging.rglob(_DESTINATION_FILE))
    }


def destination_of(local: Path, staging: Path, save_path: str) -> str:
    parts = local.relative_to(staging).parts
    return "/".join([save_path, *parts[bool(_RANK_FOLDER.fullmatch(parts[0])) :]])
