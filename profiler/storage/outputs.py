"""
Keep text from becoming a formula when a spreadsheet opens a CSV file.

The file that `record(path)` keeps. Several processes may be given the same name, and none may lose its trace.

Write a file that the user has named, without destroying anything.

Only a file of the kind that we are about to write is replaced, and never an input. A pipe or a device is written to.
"""

import contextlib
import fcntl
import gzip
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from profiler.common.errors import ProfilerError
from profiler.common.urls import is_url
from profiler.storage import file_systems
from profiler.storage.file_kinds import first_bytes, split_part
from profiler.storage.file_systems import atomic_file, require_could_be_written, split_member
from profiler.storage.layout import RANK_NAME

_STANDARD_STREAMS = (1, 2)


@dataclass(frozen=True)
class OutputKind:
    name: str
    """As in "it is not a report of ours"."""
    beginning: bytes
    """A pattern that the first bytes of every such file match, once it is decompressed."""


@contextlib.contextmanager
def open_output(path: str, kind: OutputKind, inputs: Iterable[str] = ()) -> Iterator[BinaryIO]:
    """A file appears whole or not at all. A link to it stays a link, and it keeps its permissions."""
    require_replaceable(path, kind, inputs)
    if is_url(path):
        with file_systems.create(path) as file:
            yield file
    elif is_stream(path):
        with open(path, "ab") as file:
            yield file
    else:
        target = Path(os.path.realpath(path))
        with atomic_file(target, keeps_permissions=True) as file:
            yield file


def is_stream(path: str) -> bool:
    """A pipe or a terminal, or the file that this process's own output is redirected to."""
    try:
        status = os.stat(path)
        is_special = stat.S_ISFIFO(status.st_mode) or stat.S_ISCHR(status.st_mode)
        return is_special or any(os.path.samestat(status, os.fstat(stream)) for stream in _STANDARD_STREAMS)
    except OSError:
        return False


def require_replaceable(path: str, kind: OutputKind, inputs: Iterable[str] = ()) -> None:
    if not file_systems.exists(path):
        return
    if any(_is_same_file(path, one) for one in inputs):
        raise ProfilerError(f"{path} is one of the inputs, so it is left as it is. Choose another name.")
    if is_stream(path):
        return
    if not is_url(path) and not os.path.isfile(path):
        raise ProfilerError(f"{path} is a folder or a disk. Give the name of a file.")
    if file_systems.file_size(path) and not re.match(kind.beginning, first_bytes(path), re.DOTALL):
        raise ProfilerError(
            f"{path} exists and is not {kind.name}, so it is left as it is. Choose another name, or delete it first."
        )
    if not is_url(path) and not os.access(path, os.W_OK):
        raise ProfilerError(f"{path} is write-protected, so it is left as it is. Choose another name.")


def _is_same_file(path: str, given: str) -> bool:
    file = split_part((split_member(given) or (given,))[0])[0]
    with contextlib.suppress(OSError):
        return file == path or os.path.samefile(file, path)
    return False


_SUFFIX = re.compile(r"(\.pt\.trace)?\.json(\.gz)?$")
_RECORDING = OutputKind(
    "a trace that record() wrote", rb'\{"distributedInfo": .*?"stepProfiler": .*?"source": "record"'
)


class RecordingFile:
    """Made before the block runs, so that a path that cannot be used is refused in time."""

    def __init__(self, path: str | os.PathLike[str], rank: int) -> None:
        self.path, self._rank = file_systems.absolute(path), rank
        self._is_file = bool(_SUFFIX.search(self.path)) or is_stream(self.path)
        if not is_url(self.path) and not is_stream(self.path):
            require_could_be_written(Path(self.path).parent if self._is_file else Path(self.path), "record(path=)")
        self._before: dict[str, bytes] = {}
        if self._is_file and not is_stream(self.path):
            with contextlib.suppress(OSError):  # Saving meets the same fault, and reports it.
                require_replaceable(self.path, _RECORDING)
                self._before = {
                    name: first_bytes(name) for name in itertools.islice(self._names(), 2) if file_systems.exists(name)
                }

    def keep(self, trace: Path) -> str:
        """Returns where it is."""
        data = trace.read_bytes()
        if not self._is_file:
            file_systems.write_bytes(kept := f"{self.path}/{trace.parent.name}/{trace.name}", data)
            return kept
        data = data if self.path.endswith(".gz") else gzip.decompress(data)
        if is_stream(self.path):
            self._write(self.path, data)
            return self.path
        return next(
            name for name in self._names() if file_systems.create_if_absent(name, data) or self._replace(name, data)
        )

    def _names(self) -> Iterator[str]:
        yield self.path
        for number in itertools.count(1):
            label = RANK_NAME.format(rank=self._rank) + f"-{number}" * (number > 1)
            yield _SUFFIX.sub(rf".{label}\g<0>", self.path)

    def _replace(self, name: str, data: bytes) -> bool:
        """Only this rank's own earlier trace, and not one that another process has written while the block ran."""
        with _locked(name), contextlib.suppress(ProfilerError):
            start = first_bytes(name) if file_systems.exists(name) else b""
            is_own = not start or start.startswith(b'{"distributedInfo": {"rank": %d,' % self._rank)
            if is_own and self._before.get(name, b"") == start:
                self._write(name, data)
                return True
        return False

    @staticmethod
    def _write(name: str, data: bytes) -> None:
        with open_output(name, _RECORDING) as file:
            file.write(data)


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Object stores and some file systems have no locks.
            fcntl.flock(stack.enter_context(open(path, "rb+")), fcntl.LOCK_EX)
        yield


def as_text(cell: object) -> object:
    if isinstance(cell, str):
        is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
        return "'" * is_formula + cell.replace("\0", "\ufffd")
    return cell
