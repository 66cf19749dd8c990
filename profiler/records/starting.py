"""Word from a process under `profiler run` that has yet to start its profiler, and so has no status.

It lies in the control folder, as `starting/HOST-PID.json`.
"""

import contextlib
import os
import socket
import time
from pathlib import Path

import msgspec

from profiler.records.control import glob_in_control
from profiler.storage.file_systems import read_bytes, write_atomic

_STARTING_FOLDER = "starting"
_MAX_STARTING_BYTES = 64 * 1024
_STARTING_WRITE_SECONDS = 2.0
"""How often a process that is starting leaves word."""
_STARTING_STALE_SECONDS = 15.0
"""Word that is this old is taken to be from a process that is gone."""


class Starting(msgspec.Struct):
    """Word from a process under `profiler run` that has yet to start its profiler."""

    host: str
    pid: int
    seconds: float
    """For how long it has been starting."""
    where: str | None


class StartingFile:
    """The file in which this process leaves such word. A start-up that is over within a few seconds writes nothing."""

    def __init__(self, control: Path) -> None:
        self._host = socket.gethostname()
        self._pid = os.getpid()
        self._path = control / _STARTING_FOLDER / f"{self._host}-{self._pid}.json"
        self._began_at = time.monotonic()
        self._written_at = self._began_at
        self._made_folders: list[Path] = []
        """Innermost first."""

    def report(self, where: str | None) -> None:
        """Write where the process is, unless it has done so a moment ago."""
        now = time.monotonic()
        if now - self._written_at < _STARTING_WRITE_SECONDS:
            return
        self._written_at = now
        with contextlib.suppress(OSError):
            self._made_folders += [folder for folder in self._path.parents if not folder.exists()]
            starting = Starting(self._host, self._pid, now - self._began_at, where)
            write_atomic(self._path, msgspec.json.encode(starting))

    def remove(self) -> None:
        """Remove the file, and the folders that were made for it if they hold nothing else. A fork leaves them."""
        has_written = self._written_at > self._began_at
        if not has_written or self._pid != os.getpid():
            return
        with contextlib.suppress(OSError):
            self._path.unlink()
            for folder in self._made_folders:
                folder.rmdir()


def find_starting(folder: Path) -> list[Starting]:
    """Return the processes that are starting, in a control folder or in the one below a save_path."""
    processes = []
    for path in sorted(glob_in_control(folder, f"{_STARTING_FOLDER}/*.json")):
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            if time.time() - path.stat().st_mtime < _STARTING_STALE_SECONDS:
                stored = read_bytes(str(path), _MAX_STARTING_BYTES)
                processes.append(msgspec.json.decode(stored, type=Starting))
    return processes
