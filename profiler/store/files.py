"""Local files that appear whole or not at all."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from profiler.errors import ConfigError, ProfilerError

TEMPORARY_SUFFIX = ".part"


@contextlib.contextmanager
def temporary_beside(path: Path, folder: Path | None = None) -> Iterator[Path]:
    """A name to build `path` under. Whatever still has that name afterwards is removed."""
    temporary = (folder or path.parent) / f".{path.name}.{os.urandom(4).hex()}{TEMPORARY_SUFFIX}"
    try:
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def atomic_file(path: Path, keeps_permissions: bool = False) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with temporary_beside(path) as temporary:
        with temporary.open("wb") as file:
            if keeps_permissions and path.exists():
                _copy_permissions(path.stat(), temporary)
            yield file
        temporary.replace(path)


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    # Only root can give a file away, Windows has no owners of this kind, and some file systems have no modes.
    for owner in (-1, status.st_uid):
        with contextlib.suppress(OSError, AttributeError):
            os.chown(path, owner, status.st_gid)
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IMODE(status.st_mode))


def write_atomic(path: Path, data: bytes) -> None:
    with atomic_file(path) as file:
        file.write(data)


def create_once(path: Path, data: bytes) -> bool:
    """Create `path` unless it exists. Of several hosts that try at once, exactly one gets True."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with temporary_beside(path) as temporary:
        temporary.write_bytes(data)
        try:
            os.link(temporary, path)
        except FileExistsError:
            # NFS may repeat a link whose answer was lost, and then refuse it although it was made.
            return temporary.stat().st_nlink == 2
        except OSError:
            return _create_without_links(path, data)
    return True


def _create_without_links(path: Path, data: bytes) -> bool:
    try:
        with path.open("xb") as file:
            file.write(data)
    except FileExistsError:
        return False
    return True


def file_system_time(folder: Path) -> float:
    """Now, on the clock that stamps files in `folder`. Hosts' clocks may disagree with it."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        return os.fstat(probe.fileno()).st_mtime


def make_shared_folder(folder: Path) -> None:
    """For a folder that every job in a save_path writes to. Whoever may write to its parent may write to it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        parent = folder.parent.stat().st_mode
        shared = stat.S_IRWXG * bool(parent & stat.S_IWGRP) | stat.S_IRWXO * bool(parent & stat.S_IWOTH)
        if shared:
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                folder.chmod(stat.S_IMODE(folder.stat().st_mode) | parent & (shared | stat.S_ISVTX))


def require_writable(folder: Path, key: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"x")
    except OSError as error:
        raise _unwritable(folder, key, error) from None


def require_could_be_written(folder: Path, key: str) -> None:
    """Like `require_writable`, but it makes no folder."""
    nearest = next(one for one in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(one))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"x")
    except OSError as error:
        raise _unwritable(folder, key, error) from None


def _unwritable(folder: Path, key: str, error: OSError) -> ConfigError:
    return ConfigError(
        f"{key} {str(folder)!r} cannot be written ({error.strerror}). Choose a folder that this job can write to."
    )


def require_known_version(version: int, newest: int, what: str) -> None:
    if version > newest:
        raise ProfilerError(
            f"{what} has format version {version}; this release reads up to {newest}. Upgrade step-profiler."
        )
