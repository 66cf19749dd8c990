"""`profiler.record()`: record one block of code, with no config and no steps, and analyse it at once.

It needs both capture and analysis, and so it stands above the two. The block is step 0 of a Profiler that writes to a
temporary folder. Users' checkpoints can hold a `Recording` as a pickle, so it keeps its name, module and attributes.
"""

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
from profiler.capture.private.threads import NEEDS_GIL_MESSAGE, has_gil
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
from profiler.storage.layout import RANK_NAME, RankFiles
from profiler.storage.outputs import OutputKind, is_stream, open_output, require_replaceable
from profiler.trace.classify import STEP_PREFIX
from profiler.trace.formats import read_trace
from profiler.worker.pipeline import finish_all

# The end of the block waits this long for its trace to be published.
_STOP_TIMEOUT_SECONDS = 3600
_TRACE_SUFFIX = re.compile(r"(\.pt\.trace)?\.json(\.gz)?$")
_RECORDED_TRACE = OutputKind(
    "a trace that record() wrote", rb'\{"distributedInfo": .*?"stepProfiler": .*?"source": "record"'
)
# An earlier trace may be replaced under this many of the candidate names: the given one, and the one with the rank.
_REPLACEABLE_NAMES = 2

# It is held while a block is recorded.
_recording_lock = threading.Lock()


class Recording:
    """What `record()` found. Print it, or leave it as the last line of a notebook's cell."""

    def __init__(self) -> None:
        # The summary, or the message that says why there is none.
        self._result: Summary | str = "The block is still being recorded. Look at the recording after it."

    @property
    def summary(self) -> Summary:
        """The summary, as `analyse` returns it. This raises ProfilerError if nothing could be recorded."""
        if isinstance(self._result, str):
            raise ProfilerError(self._result)
        return self._result

    def __repr__(self) -> str:
        if isinstance(self._result, str):
            return self._result
        text = io.StringIO()
        terminal.render(self._result, console.new_console(text))
        lines = [f"warning: {console.strip_control_codes(warning)}" for warning in self._result.captures[0].warnings]
        lines.append(text.getvalue().rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str | None:
        """Return what a notebook shows. For None, it shows the repr."""
        if isinstance(self._result, str):
            return None
        return html.render_for_notebook(self._result.captures[0])


@contextlib.contextmanager
def record(path: str | os.PathLike[str] | None = None, *, level: Level = "level1") -> Iterator[Recording]:
    """Record a block of code, and analyse it when it ends.

        with profiler.record() as recording:
            model(batch)
        print(recording)

    No file is left unless `path` is given: a folder, or a file whose name ends in `.json` or `.json.gz`.
    """
    destination = None if path is None else _Destination(path, find_position().rank)
    if level not in get_args(Level):
        raise ConfigError(f"record(level=) cannot be {level!r}: use one of {', '.join(get_args(Level))}.")
    if not has_gil():
        raise ProfilerError(NEEDS_GIL_MESSAGE)
    recording = Recording()
    if not _recording_lock.acquire(blocking=False):
        refusal = "Nothing was recorded: another record() is open in this process, and it goes on."
        recording._result = refusal  # noqa: SLF001
        yield recording
        return
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_recording_lock.release)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="step-profiler-"))
        profiler = _BlockProfiler(folder, level, destination)
        profiler.start()
        try:
            with _step_mark(profiler):
                yield recording
        finally:
            profiler.step()
            profiler.stop()
            recording._result = _summarise(profiler.captures[0], profiler.saved_path)  # noqa: SLF001


def _step_mark(profiler: Profiler) -> contextlib.AbstractContextManager[object]:
    """Return a range that marks the block as step 0, unless ours is not the profiler that records."""
    if any(capture.state == "recording" for capture in profiler.captures):
        return torch.profiler.record_function(f"{STEP_PREFIX}0")
    return contextlib.nullcontext()


def _summarise(capture: Capture, saved_path: str) -> Summary | str:
    """Return the summary, or a message. A fault of ours must not replace the block's own result or exception."""
    if capture.state not in ("published", "partial"):
        return f"Nothing was recorded: {capture.error}."
    try:
        rank = summarise_rank(read_trace(capture.paths[0]), printable(saved_path))
    except (OSError, ProfilerError) as error:
        return f"The recording could not be analysed: {describe(error)}."
    return Summary(captures=[combine_ranks("Recording", [rank])])


class _BlockProfiler(Profiler):
    """A Profiler for one step, which publishes in this process.

    Saving the trace for the user is a part of publishing, so that SIGTERM waits for that too.
    """

    _marks_steps = False

    def __init__(self, folder: str, level: Level, destination: "_Destination | None") -> None:
        static_param = {"save_path": folder, "start_step": 0, "end_step": 1, "level": level, "analyse_flag": False}
        config = {
            "static_param": static_param,
            "staging_path": folder,
            "engine": "torch",
            "stop_timeout": _STOP_TIMEOUT_SECONDS,
            "ranks": [find_position().rank],
        }
        super().__init__(config)
        self.saved_path = ""
        """Where the user's copy of the trace is, once it has been saved."""
        self._destination = destination
        self._publishing = PublishingOptions(has_closing_message=False, finish_in_process=self._publish)

    def _publish(self, exports: list[RankFiles]) -> None:
        for files in exports:
            with contextlib.suppress(OSError, ProfilerError):  # Publishing meets the same fault, and reports it.
                write_manifest(files.manifest, replace(read_manifest(files.manifest), source="record"))
            errors = finish_all([files])
            if not errors and self._destination:
                self._save_trace(self._destination, files.trace)

    def _save_trace(self, destination: "_Destination", trace: Path) -> None:
        try:
            self.saved_path = destination.save(trace)
            log.info("The recording is in %s", self.saved_path)
        except (OSError, ProfilerError) as error:
            log.warning(
                "The recording could not be saved to %s: %s. Its summary is whole.", destination.path, describe(error)
            )


class _Destination:
    """The `path` of `record()`: a folder, a file or a stream.

    It is made before the block runs, so that a path that cannot be used is refused in time. Several ranks may be given
    the same file. The first to finish then gets that name, and the others put their rank into theirs.
    """

    def __init__(self, path: str | os.PathLike[str], rank: int) -> None:
        self.path = file_systems.absolute(path)
        self._rank = rank
        self._is_file = bool(_TRACE_SUFFIX.search(self.path)) or is_stream(self.path)
        # The first bytes of the files that were there before the block, by name.
        self._earlier_starts: dict[str, bytes] = {}
        if is_stream(self.path):
            return
        if not is_url(self.path):
            folder = Path(self.path).parent if self._is_file else Path(self.path)
            file_systems.require_could_be_written(folder, "record(path=)")
        if self._is_file:
            with contextlib.suppress(OSError):  # Saving meets the same fault, and reports it.
                require_replaceable(self.path, _RECORDED_TRACE)
                names = itertools.islice(self._candidate_names(), _REPLACEABLE_NAMES)
                self._earlier_starts = {name: first_bytes(name) for name in names if file_systems.exists(name)}

    def save(self, trace: Path) -> str:
        """Copy the published trace here, and return the path that it got."""
        data = trace.read_bytes()
        if not self._is_file:
            path = f"{self.path}/{trace.parent.name}/{trace.name}"
            file_systems.write_bytes(path, data)
            return path
        if not self.path.endswith(".gz"):
            data = gzip.decompress(data)
        if is_stream(self.path):
            _write_trace(self.path, data)
            return self.path
        names = self._candidate_names()
        while True:
            name = next(names)
            if file_systems.create_if_absent(name, data) or self._replace_earlier_trace(name, data):
                return name

    def _candidate_names(self) -> Iterator[str]:
        """Yield `trace.json`, `trace.rank00003.json`, `trace.rank00003-2.json` and so on, without end."""
        yield self.path
        rank_name = RANK_NAME.format(rank=self._rank)
        for number in itertools.count(1):
            label = rank_name if number == 1 else f"{rank_name}-{number}"
            yield _TRACE_SUFFIX.sub(rf".{label}\g<0>", self.path)

    def _replace_earlier_trace(self, name: str, data: bytes) -> bool:
        """Replace the file if it is this rank's own earlier trace, and return whether that was done.

        A trace that another process has written while the block ran is not replaced.
        """
        with _locked(name), contextlib.suppress(ProfilerError):
            start = first_bytes(name) if file_systems.exists(name) else b""
            is_of_this_rank = not start or start.startswith(b'{"distributedInfo": {"rank": %d,' % self._rank)
            is_unchanged = start == self._earlier_starts.get(name, b"")
            if is_of_this_rank and is_unchanged:
                _write_trace(name, data)
                return True
        return False


def _write_trace(path: str, data: bytes) -> None:
    with open_output(path, _RECORDED_TRACE) as file:
        file.write(data)


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """Hold an exclusive lock on a file during the block, where that is possible."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):  # Object stores and some file systems have no locks.
            file = cleanup.enter_context(open(path, "rb+"))
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
