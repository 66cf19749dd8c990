"""The file that `record(path)` keeps. Several processes may be given the same name, and none may lose its trace."""

import contextlib
import fcntl
import gzip
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from profiler.errors import ProfilerError
from profiler.store import places
from profiler.store.file_kinds import first_bytes
from profiler.store.files import require_could_be_written
from profiler.store.layout import RANK_NAME
from profiler.store.outputs import OutputKind, is_stream, open_output, require_replaceable
from profiler.urls import is_url

_SUFFIX = re.compile(r"(\.pt\.trace)?\.json(\.gz)?$")
_RECORDING = OutputKind(
    "a trace that record() wrote", rb'\{"distributedInfo": .*?"stepProfiler": .*?"source": "record"'
)


class RecordingFile:
    """Made before the block runs, so that a path that cannot be used is refused in time."""

    def __init__(self, path: str | os.PathLike[str], rank: int) -> None:
        self.path, self._rank = places.absolute(path), rank
        self._is_file = bool(_SUFFIX.search(self.path)) or is_stream(self.path)
        if not is_url(self.path) and not is_stream(self.path):
            require_could_be_written(Path(self.path).parent if self._is_file else Path(self.path), "record(path=)")
        self._before: dict[str, bytes] = {}
        if self._is_file and not is_stream(self.path):
            with contextlib.suppress(OSError):  # Saving meets the same fault, and reports it.
                require_replaceable(self.path, _RECORDING)
                self._before = {
                    name: first_bytes(name) for name in itertools.islice(self._names(), 2) if places.exists(name)
                }

    def keep(self, trace: Path) -> str:
        """Returns where it is."""
        data = trace.read_bytes()
        if not self._is_file:
            places.write_bytes(kept := f"{self.path}/{trace.parent.name}/{trace.name}", data)
            return kept
        data = data if self.path.endswith(".gz") else gzip.decompress(data)
        if is_stream(self.path):
            self._write(self.path, data)
            return self.path
        return next(name for name in self._names() if places.create_if_absent(name, data) or self._replace(name, data))

    def _names(self) -> Iterator[str]:
        yield self.path
        for number in itertools.count(1):
            label = RANK_NAME.format(rank=self._rank) + f"-{number}" * (number > 1)
            yield _SUFFIX.sub(rf".{label}\g<0>", self.path)

    def _replace(self, name: str, data: bytes) -> bool:
        """Only this rank's own earlier trace, and not one that another process has written while the block ran."""
        with _locked(name), contextlib.suppress(ProfilerError):
            start = first_bytes(name) if places.exists(name) else b""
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
