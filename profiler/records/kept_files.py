"""The user's files as they were before `profiler compare --command` let a job write to them.

The folder has one entry for each path that a job has changed. An entry holds that path in a file named `path`, and what
was there in `content`: a copy of the file, the same symbolic link, an empty folder, or nothing if the path was free.
Several processes add entries at once, and may be stopped or killed at any point, so they take no lock.
"""

import contextlib
import errno
import filecmp
import hashlib
import os
import shutil
import stat
from typing import NamedTuple

_UNFINISHED = "unfinished-"
_MOVED = "moved"
_MAX_SHARE_OF_FREE_DISK = 0.8


class Entry(NamedTuple):
    path: str
    content: str
    """Where its copy is. There is none if the path was free."""

    @property
    def is_new(self) -> bool:
        return not os.path.lexists(self.content)


class KeptFiles:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.spare_folder = folder + "-spare"
        """Entries that were made before any job ran. Native code may change a file before Python touches it."""
        self._is_new: dict[str, bool] = {}

    def keep(self, path: str, with_contents: bool = False) -> None:
        """Call before the first change. `path` is absolute. `with_contents` is for a folder that is moved whole."""
        if path not in self._is_new and not self._is_below_a_new_folder(path):
            self._add(path)
        if with_contents and not self._is_new.get(path, True) and _is_folder(path):
            for name in os.listdir(path):
                self.keep(os.path.join(path, name), with_contents=True)

    def note_move(self, source: str, destination: str) -> None:
        """After both are kept. Once the source has been put back, a new destination would only be a second copy."""
        if self._is_new.get(destination) and self._is_new.get(source) is False:
            os.makedirs(os.path.join(self._entry_folder(destination), _MOVED), exist_ok=True)

    def entries(self) -> list[Entry]:
        """A folder comes before what is in it."""
        found = []
        for name in os.listdir(self.folder):
            if not name.startswith(_UNFINISHED):
                with open(os.path.join(self.folder, name, "path"), "rb") as file:
                    found.append(Entry(os.fsdecode(file.read()), os.path.join(self.folder, name, "content")))
        return sorted(found)

    def put_back(self) -> dict[Entry, OSError]:
        """Call while no job runs. Returns what could not be put back, and why. It can be called again."""
        failures = {}
        moved = []
        for entry in self.entries():
            try:
                if not entry.is_new:
                    _put_back(entry)
                elif os.path.isdir(os.path.join(os.path.dirname(entry.content), _MOVED)):
                    moved.append(entry.path)
            except OSError as error:
                failures[entry] = error
        for path in () if failures else moved:
            with contextlib.suppress(OSError):
                (shutil.rmtree if _is_folder(path) else os.unlink)(path)
        return failures

    def _entry_folder(self, path: str) -> str:
        return os.path.join(self.folder, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _is_below_a_new_folder(self, path: str) -> bool:
        parent = os.path.dirname(path)
        if parent == path:
            return False
        if parent not in self._is_new and os.path.isdir(entry := self._entry_folder(parent)):
            self._is_new[parent] = not os.path.lexists(os.path.join(entry, "content"))
        return self._is_new.get(parent, False) or self._is_below_a_new_folder(parent)

    def _require_room_for(self, path: str) -> None:
        """A dataset may be opened for writing too, and its copy must not fill the disk."""
        size = os.path.getsize(path) if os.path.isfile(path) else 0
        if size and size > shutil.disk_usage(self.folder).free * _MAX_SHARE_OF_FREE_DISK:
            raise OSError(errno.ENOSPC, f"it has {size / 1e6:,.0f} MB, and {self.folder} has too little room")

    def _add(self, path: str) -> None:
        """The first process to finish its copy wins. Until then none has written, so that copy is the original."""
        entry = self._entry_folder(path)
        with contextlib.suppress(OSError):  # Mostly there is none, or another process has taken it.
            os.rename(os.path.join(self.spare_folder, os.path.basename(entry)), entry)
        if not os.path.isdir(entry):
            # Not tempfile: the job may be inside it at this moment, and hold its lock.
            unfinished = os.path.join(self.folder, _UNFINISHED + os.urandom(8).hex())
            os.mkdir(unfinished)
            try:
                with open(os.path.join(unfinished, "path"), "wb") as file:
                    file.write(os.fsencode(path))
                self._require_room_for(path)
                if not _copy(path, os.path.join(unfinished, "content")):
                    return
                os.rename(unfinished, entry)
            except OSError:
                if not os.path.isdir(entry):
                    raise
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
        self._is_new[path] = not os.path.lexists(os.path.join(entry, "content"))


def _copy(path: str, copy: str) -> bool:
    """False for a pipe, a socket or a device, which hold nothing to keep."""
    try:
        mode = os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return True
    if stat.S_ISDIR(mode):
        os.mkdir(copy)
        shutil.copymode(path, copy)
    elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
        shutil.copy2(path, copy, follow_symlinks=False)
    else:
        return False
    return True


def _put_back(entry: Entry) -> None:
    original = os.lstat(entry.content)
    now = None
    with contextlib.suppress(FileNotFoundError):
        now = os.lstat(entry.path)
    if now and _is_unchanged(entry, original, now):
        return
    # A file is written over where that can be done, so that it keeps its owner and its other names.
    is_written_over = now and stat.S_ISREG(now.st_mode) and stat.S_ISREG(original.st_mode)
    if now and stat.S_ISDIR(now.st_mode):
        shutil.rmtree(entry.path)
    elif now and not (is_written_over and os.access(entry.path, os.W_OK)):
        os.unlink(entry.path)
    os.makedirs(os.path.dirname(entry.path), exist_ok=True)
    _copy(entry.content, entry.path)


def _is_unchanged(entry: Entry, original: os.stat_result, now: os.stat_result) -> bool:
    if stat.S_IFMT(original.st_mode) != stat.S_IFMT(now.st_mode):
        return False
    if stat.S_ISLNK(now.st_mode):
        return os.readlink(entry.content) == os.readlink(entry.path)
    if stat.S_ISDIR(now.st_mode):
        return True
    filecmp.clear_cache()
    # A job that writes through a memory map, or copies with the times, leaves the size and the time as they were.
    is_alike = (original.st_mode, original.st_size, original.st_mtime_ns) == (now.st_mode, now.st_size, now.st_mtime_ns)
    return is_alike and filecmp.cmp(entry.content, entry.path, shallow=False)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
