"""`profiler.record()`: one block of code, with no config and no steps. It needs both capture and analysis."""

import contextlib
import fcntl
import gzip
import io
import itertools
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import torch
from msgspec.structs import replace

from profiler.analysis.combine import combine_ranks
from profiler.analysis.rank.summarise import summarise_rank
from profiler.analysis.summary import Summary
from profiler.capture.ledger import Capture
from profiler.capture.position import find_position
from profiler.capture.private.threads import NEEDS_GIL, has_gil
from profiler.capture.profiler import Profiler
from profiler.capture.publishing import PublishingOptions
from profiler.common.errors import ConfigError, ProfilerError, describe
from profiler.common.logs import log
from profiler.common.units import printable
from profiler.common.urls import is_url
from profiler.config.schema import Level
from profiler.records.manifest import read_manifest, write_manifest
from profiler.report import console, html, terminal
from profiler.storage import file_systems
from profiler.storage.file_kinds import first_bytes
from profiler.storage.file_systems import require_could_be_written
from profiler.storage.layout import RANK_NAME, RankFiles
from profiler.storage.outputs import OutputKind, is_stream, open_output, require_replaceable
from profiler.trace.classify import STEP_PREFIX
from profiler.trace.formats import read_trace
from profiler.worker.pipeline import finish_all

_MAX_SECONDS = 3600
_is_recording = threading.Lock()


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


class Recording:
    """What `record()` found. Print it, or leave it as the last line of a notebook's cell."""

    def __init__(self) -> None:
        self._result: Summary | str = "The block is still being recorded. Look at the recording after it."

    @property
    def summary(self) -> Summary:
        """As `analyse` returns it. Raises ProfilerError if nothing could be recorded."""
        if isinstance(self._result, str):
            raise ProfilerError(self._result)
        return self._result

    def __repr__(self) -> str:
        if isinstance(self._result, str):
            return self._result
        text = io.StringIO()
        terminal.render(self._result, console.new_console(text))
        warnings = [f"warning: {console.strip_control_codes(one)}" for one in self._result.captures[0].warnings]
        return "\n".join([*warnings, text.getvalue().rstrip()])

    def _repr_html_(self) -> str | None:
        return None if isinstance(self._result, str) else html.render_for_notebook(self._result.captures[0])


@contextlib.contextmanager
def record(path: str | os.PathLike[str] | None = None, *, level: Level = "level1") -> Iterator[Recording]:
    """Record a block of code, and analyse it when it ends.

        with profiler.record() as recording:
            model(batch)
        print(recording)

    No file is left unless `path` is given: a folder, or a file whose name ends in `.json` or `.json.gz`.
    """
    target = None if path is None else RecordingFile(path, find_position().rank)
    if level not in get_args(Level):
        raise ConfigError(f"record(level=) cannot be {level!r}: use one of {', '.join(get_args(Level))}.")
    if not has_gil():
        raise ProfilerError(NEEDS_GIL)
    recording = Recording()
    if not _is_recording.acquire(blocking=False):
        recording._result = "Nothing was recorded: another record() is open in this process, and it goes on."  # noqa: SLF001
        yield recording
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_is_recording.release)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="step-profiler-"))
        profiler = _BlockProfiler(folder, level, target)
        profiler.start()
        try:
            is_ours = any(capture.state == "recording" for capture in profiler.captures)
            with torch.profiler.record_function(f"{STEP_PREFIX}0") if is_ours else contextlib.nullcontext():
                yield recording
        finally:
            profiler.step()
            profiler.stop()
            recording._result = _summarise(profiler.captures[0], profiler.kept)  # noqa: SLF001


class _BlockProfiler(Profiler):
    """It publishes in this process, and keeps the trace as a part of that, so that SIGTERM waits for it too."""

    _marks_steps = False

    def __init__(self, folder: str, level: Level, target: RecordingFile | None) -> None:
        window = {"save_path": folder, "start_step": 0, "end_step": 1, "level": level, "analyse_flag": False}
        config = {"static_param": window, "staging_path": folder, "engine": "torch", "stop_timeout": _MAX_SECONDS}
        super().__init__({**config, "ranks": [find_position().rank]})
        self.kept, self._target = "", target
        self._publishing = PublishingOptions(has_closing_message=False, finish_in_process=self._publish)

    def _publish(self, exports: list[RankFiles]) -> None:
        for files in exports:
            with contextlib.suppress(OSError, ProfilerError):  # Publishing meets the same fault, and reports it.
                write_manifest(files.manifest, replace(read_manifest(files.manifest), source="record"))
            if not finish_all([files]) and self._target:
                self._keep(self._target, files.trace)

    def _keep(self, target: RecordingFile, trace: Path) -> None:
        try:
            self.kept = target.keep(trace)
            log.info("The recording is in %s", self.kept)
        except (OSError, ProfilerError) as error:
            log.warning(
                "The recording could not be saved to %s: %s. Its summary is whole.", target.path, describe(error)
            )


def _summarise(capture: Capture, kept: str) -> Summary | str:
    """A fault of ours must not replace the block's own result or exception, so it is returned as text."""
    if capture.state not in ("published", "partial"):
        return f"Nothing was recorded: {capture.error}."
    try:
        rank = summarise_rank(read_trace(capture.paths[0]), printable(kept))
    except (OSError, ProfilerError) as error:
        return f"The recording could not be analysed: {describe(error)}."
    return Summary(captures=[combine_ranks("Recording", [rank])])
