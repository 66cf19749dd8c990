"""`profiler.record()`: one block of code, with no config and no steps. It needs both capture and analysis."""

import contextlib
import io
import os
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
from profiler.config.schema import Level
from profiler.records.manifest import read_manifest, write_manifest
from profiler.report import console, html, terminal
from profiler.storage.layout import RankFiles
from profiler.storage.outputs import RecordingFile
from profiler.trace.classify import STEP_PREFIX
from profiler.trace.formats import read_trace
from profiler.worker.pipeline import finish_all

_MAX_SECONDS = 3600
_is_recording = threading.Lock()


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
