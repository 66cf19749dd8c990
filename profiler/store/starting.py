"""Word from a process under `profiler run` that has yet to start its profiler, and so has no status."""

import contextlib
import os
import socket
import time
from pathlib import Path

import msgspec

from profiler.store.files import write_atomic
from profiler.store.places import read_bytes

_FOLDER, _EVERY_SECONDS, _STALE_SECONDS = "starting", 2.0, 15.0


class Starting(msgspec.Struct):
    host: str
    pid: int
    seconds: float
    where: str | None


class StartingFile:
    """A start-up that is over within a few seconds writes nothing."""

    def __init__(self, control: Path) -> None:
        self._host, self._pid = socket.gethostname(), os.getpid()
        self._path = control / _FOLDER / f"{self._host}-{self._pid}.json"
        self._began = self._written = time.monotonic()
        self._made: list[Path] = []

    def report(self, where: str | None) -> None:
        if (now := time.monotonic()) - self._written >= _EVERY_SECONDS:
            self._written = now
            with contextlib.suppress(OSError):
                self._made += [folder for folder in self._path.parents if not folder.exists()]
                write_atomic(self._path, msgspec.json.encode(Starting(self._host, self._pid, now - self._began, where)))

    def remove(self) -> None:
        """With the folders that were made for it, if they hold nothing else."""
        with contextlib.suppress(OSError):
            if self._written > self._began and self._pid == os.getpid():
                self._path.unlink()
                for folder in self._made:
                    folder.rmdir()


def find_starting(folder: Path) -> list[Starting]:
    """In a control folder, or in the one below a save_path."""
    found = []
    for path in sorted([*folder.glob(f"{_FOLDER}/*.json"), *folder.glob(f"control/{_FOLDER}/*.json")]):
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            if time.time() - path.stat().st_mtime < _STALE_SECONDS:
                found.append(msgspec.json.decode(read_bytes(str(path), 1 << 16), type=Starting))
    return found
