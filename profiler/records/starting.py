"""Word from a process under `profiler run` that has yet to start its profiler, and so has no status.

It lies in the control folder, as `starting/HOST-PID.json`. Word of a wait at the rendezvous lies beside that.
"""

import contextlib
import os
import socket
import time
from pathlib import Path

import msgspec

from profiler.common.ranks import Rank
from profiler.common.stacks import Location
from profiler.records.control import glob_in_control
from profiler.storage.file_systems import read_bytes, write_atomic

_STARTING_FOLDER = "starting"
_MAX_STARTING_BYTES = 64 * 1024
_STARTING_WRITE_SECONDS = 2.0
"""How often a process that is starting leaves word."""
_STARTING_STALE_SECONDS = 15.0
"""Word that is this old is taken to be from a process that is gone."""
_MIN_BUSY_SHARE = 0.05
"""A process that stays at one line works if it has this share of a core."""


class Starting(msgspec.Struct):
    """Word from a process under `profiler run` that has yet to start its profiler."""

    host: str
    pid: int
    seconds: float
    """For how long it has been starting, or has been at the rendezvous."""
    where: str | None
    rank: Rank = 0
    world_size: Rank = 1
    """This and `rank` are torch's at the rendezvous, and before that the launcher's, where it has set them."""
    quiet_seconds: float = 0.0
    """For how long it has neither computed, imported nor moved to another line."""
    is_at_rendezvous: bool = False
    hang_seconds: float = 0.0
    """After how long the wait at the rendezvous is a hang."""
    location: Location | None = None


class Rendezvous(msgspec.Struct):
    """What the word of a process says beside its line, while that waits for the other ranks."""

    hang_seconds: float
    location: Location | None


class StartingFile:
    """The file in which this process leaves such word. A start-up that is over within a few seconds writes nothing."""

    def __init__(self, control: Path, rank: int = 0, world_size: int = 1, rendezvous: Rendezvous | None = None) -> None:
        self._host = socket.gethostname()
        self._pid = os.getpid()
        self._rank = rank
        self._world_size = world_size
        self._rendezvous = rendezvous
        suffix = "-rendezvous.json" if rendezvous else ".json"
        self._path = control / _STARTING_FOLDER / f"{self._host}-{self._pid}{suffix}"
        self._began_at = time.monotonic()
        self._written_at = self._began_at
        self._worked_at = self._began_at
        self._cpu_seconds = time.process_time()
        self._where: str | None = None
        self._made_folders: list[Path] = []
        """Innermost first."""

    def report(self, where: str | None) -> None:
        """Write where the process is, unless it has done so a moment ago. An import has no `where`."""
        now = time.monotonic()
        if where is None or where != self._where:
            self._worked_at = now
        self._where = where
        if now - self._written_at < _STARTING_WRITE_SECONDS:
            return
        cpu_seconds = time.process_time()
        if cpu_seconds - self._cpu_seconds > _MIN_BUSY_SHARE * (now - self._written_at):
            self._worked_at = now
        self._cpu_seconds = cpu_seconds
        self._written_at = now

        seconds = now - self._began_at
        starting = Starting(self._host, self._pid, seconds, where, self._rank, self._world_size, now - self._worked_at)
        if self._rendezvous:
            starting.is_at_rendezvous = True
            starting.hang_seconds = self._rendezvous.hang_seconds
            starting.location = self._rendezvous.location
        with contextlib.suppress(OSError):
            self._made_folders += [folder for folder in self._path.parents if not folder.exists()]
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
