"""The user's files as they were before `profiler compare --command` let a job write to them.

The folder has one entry for each path that a job has changed. An entry holds that path in a file named `path`, and what
was there in `content`: a copy of the file, the same symbolic link, an empty folder, or nothing if the path was free.
Several processes add entries at once, and may be stopped or killed at any point, so they take no lock.

Every Python process of a compared job imports this as it starts, so it must stay light.
"""

import contextlib
import errno
import filecmp
import hashlib
import os
import shutil
import stat
from typing import NamedTuple

_PATH_NAME = "path"
_CONTENT_NAME = "content"
# A folder of this name in an entry marks a new path to which the job has moved one of the user's files.
_MOVED_NAME = "moved"
# An entry is written under this prefix and some random bytes, and is renamed once it is whole.
_UNFINISHED_PREFIX = "unfinished-"
_RANDOM_NAME_BYTES = 8
# A dataset may be opened for writing too, and its copy must not fill the disk.
_MAX_SHARE_OF_FREE_DISK = 0.8


class Entry(NamedTuple):
    """One path that a job has changed."""

    path: str
    content: str
    """Where the copy of the original is. Nothing is there if the path was free."""

    @property
    def is_new(self) -> bool:
        """Whether the path was free before the job wrote to it."""
        return not os.path.lexists(self.content)


class KeptFiles:
    """One process's access to the folder of entries. A job adds to it, and the comparison puts the files back."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.spare_folder = folder + "-spare"
        """It has entries that were made before any job ran, since native code may change a file before Python does."""
        self._is_new_by_path: dict[str, bool] = {}
        """For each path that this process knows to have an entry, whether the path was free."""

    def keep(self, path: str, with_contents: bool = False) -> None:
        """Add an entry for an absolute path that is about to be changed, unless it has one or needs none.

        With `with_contents`, all that is in a folder is kept too. That is for a folder that is moved whole.
        """
        if path not in self._is_new_by_path and not self._is_below_a_new_folder(path):
            self._add_entry(path)
        if with_contents and self._has_original(path) and _is_folder(path):
            for name in os.listdir(path):
                self.keep(os.path.join(path, name), with_contents=True)

    def note_move(self, source: str, destination: str) -> None:
        """Mark a new destination for removal, since it is only a second copy once the source has been put back.

        Call it after both paths are kept.
        """
        if self._is_new_by_path.get(destination) and self._has_original(source):
            os.makedirs(os.path.join(self._entry_folder(destination), _MOVED_NAME), exist_ok=True)

    def entries(self) -> list[Entry]:
        """Return the finished entries, with each folder before what is in it."""
        entries = []
        for name in os.listdir(self.folder):
            if name.startswith(_UNFINISHED_PREFIX):
                continue
            entry_folder = os.path.join(self.folder, name)
            with open(os.path.join(entry_folder, _PATH_NAME), "rb") as file:
                path = os.fsdecode(file.read())
            entries.append(Entry(path, os.path.join(entry_folder, _CONTENT_NAME)))
        return sorted(entries)

    def put_back(self) -> dict[Entry, OSError]:
        """Put each original back, and return the entries for which that failed, each with its error.

        Call it while no job runs. It can be called again.
        """
        failures = {}
        move_destinations = []
        for entry in self.entries():
            try:
                if not entry.is_new:
                    _put_back(entry)
                elif os.path.isdir(os.path.join(os.path.dirname(entry.content), _MOVED_NAME)):
                    move_destinations.append(entry.path)
            except OSError as error:
                failures[entry] = error
        if not failures:
            for path in move_destinations:
                with contextlib.suppress(OSError):
                    _remove(path)
        return failures

    def _entry_folder(self, path: str) -> str:
        return os.path.join(self.folder, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _has_original(self, path: str) -> bool:
        """Return whether the path is known to have an entry, and held something before the job changed it."""
        return self._is_new_by_path.get(path) is False

    def _is_below_a_new_folder(self, path: str) -> bool:
        parent = os.path.dirname(path)
        if parent == path:
            return False
        if parent not in self._is_new_by_path:
            # Another process may have made its entry.
            entry_folder = self._entry_folder(parent)
            if os.path.isdir(entry_folder):
                self._is_new_by_path[parent] = not _has_content(entry_folder)
        return self._is_new_by_path.get(parent, False) or self._is_below_a_new_folder(parent)

    def _add_entry(self, path: str) -> None:
        entry_folder = self._entry_folder(path)
        spare_entry_folder = os.path.join(self.spare_folder, os.path.basename(entry_folder))
        with contextlib.suppress(OSError):  # Mostly there is no spare entry, or another process has taken it.
            os.rename(spare_entry_folder, entry_folder)
        if os.path.isdir(entry_folder) or self._write_entry(path, entry_folder):
            self._is_new_by_path[path] = not _has_content(entry_folder)

    def _write_entry(self, path: str, entry_folder: str) -> bool:
        """Copy the path into a new entry. Return False if it holds nothing to keep, and so gets no entry.

        The first process to finish its copy wins. Until then none has written to the path, so that copy is the
        original.
        """
        # We cannot use tempfile: the job may be inside it at this moment, and hold its lock.
        unfinished = os.path.join(self.folder, _UNFINISHED_PREFIX + os.urandom(_RANDOM_NAME_BYTES).hex())
        os.mkdir(unfinished)
        try:
            with open(os.path.join(unfinished, _PATH_NAME), "wb") as file:
                file.write(os.fsencode(path))
            self._require_room_for(path)
            if not _copy(path, os.path.join(unfinished, _CONTENT_NAME)):
                return False
            os.rename(unfinished, entry_folder)
        except OSError:
            if not os.path.isdir(entry_folder):
                raise
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        return True

    def _require_room_for(self, path: str) -> None:
        size = os.path.getsize(path) if os.path.isfile(path) else 0
        if size and size > shutil.disk_usage(self.folder).free * _MAX_SHARE_OF_FREE_DISK:
            raise OSError(errno.ENOSPC, f"it has {size / 1e6:,.0f} MB, and {self.folder} has too little room")


def _has_content(entry_folder: str) -> bool:
    return os.path.lexists(os.path.join(entry_folder, _CONTENT_NAME))


def _copy(source: str, destination: str) -> bool:
    """Copy a file, a symbolic link, or a folder without its contents. A missing source leaves the destination missing.

    Return False for a pipe, a socket or a device, which hold nothing to keep.
    """
    try:
        mode = os.lstat(source).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return True
    if stat.S_ISDIR(mode):
        os.mkdir(destination)
        shutil.copymode(source, destination)
    elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
        shutil.copy2(source, destination, follow_symlinks=False)
    else:
        return False
    return True


def _put_back(entry: Entry) -> None:
    original = os.lstat(entry.content)
    current = None
    with contextlib.suppress(FileNotFoundError):
        current = os.lstat(entry.path)
    if current:
        if _is_unchanged(entry, original, current):
            return
        # A file is written over where that can be done, so that it keeps its owner and its other names.
        are_both_files = stat.S_ISREG(current.st_mode) and stat.S_ISREG(original.st_mode)
        if stat.S_ISDIR(current.st_mode):
            shutil.rmtree(entry.path)
        elif not (are_both_files and os.access(entry.path, os.W_OK)):
            os.unlink(entry.path)
    os.makedirs(os.path.dirname(entry.path), exist_ok=True)
    _copy(entry.content, entry.path)


def _is_unchanged(entry: Entry, original: os.stat_result, current: os.stat_result) -> bool:
    if stat.S_IFMT(original.st_mode) != stat.S_IFMT(current.st_mode):
        return False
    if stat.S_ISLNK(current.st_mode):
        return os.readlink(entry.content) == os.readlink(entry.path)
    if stat.S_ISDIR(current.st_mode):
        return True
    filecmp.clear_cache()
    looks_unchanged = (
        original.st_mode == current.st_mode
        and original.st_size == current.st_size
        and original.st_mtime_ns == current.st_mtime_ns
    )
    # A job that writes through a memory map, or copies with the times, leaves the size and the time as they were.
    return looks_unchanged and filecmp.cmp(entry.content, entry.path, shallow=False)


def _remove(path: str) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    else:
        os.unlink(path)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
