"""
Takes a finished recording from memory to the publisher, on a thread of its own where that is sound.

Hands raw exports to the worker, one worker at a time, and reads back what became of them.
"""

import contextlib
import os
import shlex
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from profiler.capture.ledger import Capture, Ledger, say_where_traces_are
from profiler.capture.output import Output, discard, export_raw, holds_no_operator, holds_no_work
from profiler.capture.private.exit_and_fork import skip_native_destructors_at_exit
from profiler.capture.private.threads import Deadline, start_thread
from profiler.capture.recorders.base import RawResult
from profiler.common.errors import ProfilerError, describe
from profiler.common.helper_process import WorkerProcess
from profiler.common.host import return_freed_memory
from profiler.common.logs import log
from profiler.common.ranks import parse_ranks, said_by_rank
from profiler.records.manifest import Manifest, read_manifest, write_manifest
from profiler.storage.file_systems import atomic_file
from profiler.storage.layout import RankFiles, note_destination
from profiler.trace.classify import NO_OPERATOR

_ATTEMPTS = 3
_BATCH = 100
_HELD_OPEN = 16
_LOOK_SECONDS = 0.25


@dataclass(frozen=True)
class PublishingOptions:
    has_closing_message: bool = True
    warns_of_no_step: bool = True
    finish_in_process: Callable[[list[RankFiles]], object] | None = None
    """In place of the worker, for a caller that would only wait for it."""


@dataclass(eq=False)
class _Export:
    capture: Capture
    files: RankFiles
    manifest: Manifest
    size: int
    held: BinaryIO | None
    """An open file outlives its folder, so the export can be put back if that vanishes."""
    attempts: int = 0


@dataclass(eq=False)
class _Copies:
    folders: list[tuple[str, str, bool]]
    """Source, destination, and whether the source is removed afterwards."""
    capture: Capture | None = None


class Publisher:
    def __init__(self, output: Output, ledger: Ledger, options: PublishingOptions) -> None:
        self._output, self._options = output, options
        self._latest_ranks = output.selected_ranks
        self._ledger = ledger
        self._changed = threading.Condition()
        self._exports: list[_Export] = []
        self._copies: list[_Copies] = []
        self._worker: WorkerProcess | None = None
        self._has_worker = threading.Event()
        self._left_behind: dict[str, int] = {}
        self._is_closed = False
        self._hold_seconds = 0.0
        # Started now, since Python starts no thread while it is exiting.
        self._thread = start_thread("publisher", self._run)

    @property
    def is_busy(self) -> bool:
        return bool(self._exports or self._copies)

    @property
    def has_unclaimed_exports(self) -> bool:
        """Whether one would be left lying if the job died now. A worker outlives it, and takes later ones too."""
        return bool(self._exports) and not self._has_worker.is_set()

    @property
    def backlog_bytes(self) -> int:
        """Exports that failed count for as long as they are there, or an outage would fill the disk."""
        left = sum(size for path, size in list(self._left_behind.items()) if os.path.exists(path))
        return left + sum(export.size for export in list(self._exports))

    def submit(self, capture: Capture, files: RankFiles, manifest: Manifest) -> None:
        raw = files.find_raw() or files.raw
        held = raw.open("rb") if len(self._exports) < _HELD_OPEN else None
        capture.state, capture.paths, self._latest_ranks = "exported", [str(raw)], manifest.selected_ranks
        with self._changed:
            self._exports.append(_Export(capture, files, manifest, raw.stat().st_size, held))
            self._changed.notify_all()

    def hold(self, seconds: float) -> None:
        """The next export waits this long for `release`, since the job has yet to add to its manifest.

        Not behind another: SIGTERM is then no longer held back, since that one's worker is to take this one too.
        """
        self._hold_seconds = 0.0 if self.is_busy else seconds

    def release(self) -> None:
        with self._changed:
            self._hold_seconds = 0.0
            self._changed.notify_all()

    def submit_vendor_output(self, capture: Capture, written: list[Path]) -> None:
        capture.state, capture.paths = "exported", list(map(str, written))
        moves = [(str(folder), place, True) for folder in written if (place := self._output.destination(folder))]
        for folder, place, _ in moves:
            note_destination(Path(folder), place)
        if moves:
            self._add_copies(_Copies(moves, capture))
        else:
            self._ledger.settle(capture, "partial" if capture.error else "published")

    def copy_out(self, folder: Path) -> None:
        """Have a folder copied to save_path, if it is in the staging folder."""
        if destination := self._output.destination(folder):
            self._add_copies(_Copies([(str(folder), destination, False)]))

    def wait(self, timeout: float) -> bool:
        """The job has nothing else to do now, so a worker that is starved gets its priority back."""
        deadline = Deadline(timeout)
        with self._changed:
            while not self._changed.wait_for(lambda: not self.is_busy, min(deadline.left, _LOOK_SECONDS)):
                if not deadline.left:
                    return False
                if self._worker:
                    self._worker.hurry()
        return True

    def wait_after_sigterm(self, is_fatal: bool, timeout: float) -> None:
        self.release()
        if is_fatal:
            self.wait(timeout)
            self._say_closing_message()
        elif self.is_busy:
            # The job's own handler needs the time that is left, and may end the process without a word. Once a worker
            # runs, it finishes all that the job has exported.
            self._has_worker.wait(2)

    def close(self, deadline: Deadline) -> None:
        is_done = False
        try:
            is_done = self.wait(deadline.left)
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
        if not is_done and self._worker:
            self._worker.kill()
        self._thread.join(1)
        trouble = f"the worker did not finish within stop_timeout ({deadline.seconds:g} s)"
        for export in list(self._exports):
            self._settle(export, export.manifest, trouble)
        for copies in list(self._copies):
            self._settle_copies(copies, trouble)
        self._say_closing_message()

    def _say_closing_message(self) -> None:
        """The first rank of the latest capture speaks for the job."""
        first = min(parse_ranks(self._latest_ranks or "0"))
        if self._options.has_closing_message and first == self._output.position.rank:
            say_where_traces_are(self._ledger, self._output.save_path)

    def _add_copies(self, copies: _Copies) -> None:
        with self._changed:
            self._copies.append(copies)
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.is_busy or self._is_closed)
                self._changed.wait_for(lambda: not self._hold_seconds or self._is_closed, self._hold_seconds)
                if self._is_closed:
                    return
                exports, copies = self._exports[:_BATCH], self._copies[:_BATCH]
            for export in exports:
                _add_late_pace(export)
            status, trouble = self._run_worker(exports, copies)
            if status and self._worker and self._worker.was_ended_to_hurry and not self._is_closed:
                continue
            for export in exports:
                try:
                    self._review(export, trouble)
                except Exception as error:  # Such as a stale NFS handle. Later exports still get their chance.
                    self._ledger.fail(export.capture, "failed", f"{trouble}, then {describe(error)}")
                    self._drop(export)
            for batch in [] if status and self._is_closed else copies:
                self._settle_copies(batch, trouble if status else None)

    def _run_worker(self, exports: list[_Export], copies: list[_Copies]) -> tuple[int, str]:
        """Its exit status, and that in words."""
        if finish := self._options.finish_in_process:
            finish([export.files for export in exports])
            return 0, "publishing did not finish"
        gives_way, self._worker = not (self._worker and self._worker.was_ended_to_hurry), None
        manifests = [str(export.files.manifest) for export in exports]
        try:
            self._worker = WorkerProcess(manifests, [one for batch in copies for one in batch.folders], gives_way)
            self._has_worker.set()
            self._ledger.on_change()
            status = self._worker.wait()
        except OSError as error:
            return 1, f"the worker could not be started ({describe(error)})"
        finally:
            self._has_worker.clear()
        if status < 0:
            return status, f"the worker was killed by signal {-status}"
        return status, f"the worker ended with status {status}"

    def _settle_copies(self, copies: _Copies, trouble: str | None) -> None:
        source, destination, _ = copies.folders[0]
        cause = f"{source} could not be copied to {destination}: {trouble}{self._remedy()}"
        if trouble and copies.capture:
            self._ledger.fail(copies.capture, "failed", cause)
        elif trouble:
            self._ledger.fault(f"{cause}.")
        elif capture := copies.capture:
            capture.paths = [place for _, place, _ in copies.folders]
            self._ledger.settle(capture, "partial" if capture.error else "published")
        with self._changed:
            if copies in self._copies:
                self._copies.remove(copies)
            self._changed.notify_all()

    def _remedy(self) -> str:
        command = f"profiler recover {shlex.quote(str(self._output.staging))}"
        return f". What was exported is kept; finish it on this host with: {command}"

    def _review(self, export: _Export, trouble: str) -> None:
        export.attempts += 1
        try:
            export.manifest = read_manifest(export.files.manifest)
        except FileNotFoundError:
            if self._was_retired(export):
                export.manifest.state, export.manifest.finished = "published", True
            else:
                trouble = f"{export.files.folder} vanished"
        except (OSError, ProfilerError) as error:
            trouble = describe(error)
        manifest = export.manifest
        if not manifest.finished and export.attempts < _ATTEMPTS and self._put_back(export):
            return
        if self._is_closed and not manifest.finished:
            return  # close() says that the time ran out.
        if manifest.finished or manifest.error:
            self._settle(export, manifest, manifest.error)
        elif export.attempts >= _ATTEMPTS:
            self._settle(export, manifest, trouble)

    def _was_retired(self, export: _Export) -> bool:
        """keep_last may delete a capture in the same batch that published it."""
        keep = export.manifest.keep_last
        later = self._exports[self._exports.index(export) + 1 :] if export in self._exports else []
        return not export.manifest.destination and keep is not None and len(later) >= keep

    def _put_back(self, export: _Export) -> bool:
        if export.held is None or export.files.find_raw() or export.files.trace.exists():
            return False
        try:
            self._output.ready_staging()
            export.held.seek(0)
            with atomic_file(export.files.raw) as file:
                shutil.copyfileobj(export.held, file)
            export.manifest.state, export.manifest.error = "exported", None
            write_manifest(export.files.manifest, export.manifest)
        except OSError:
            return False
        return True

    def _settle(self, export: _Export, manifest: Manifest, trouble: str | None) -> None:
        if export not in self._exports:
            return
        capture, files = export.capture, export.files
        if manifest.state == "published" and (manifest.delivered or not manifest.destination):
            capture.paths = [f"{manifest.destination or files.folder}/{files.trace.name}"]
            capture.error = manifest.partial
            self._ledger.settle(capture, "partial" if manifest.partial else "published")
            if trouble:
                self._ledger.fail(capture, capture.state, trouble + ("" if manifest.finished else self._remedy()))
            if manifest.destination and manifest.finished:
                discard(files)
        else:
            kept = files.trace if files.trace.exists() else files.find_raw()
            capture.paths = [str(kept)] if kept else []
            if kept:
                self._left_behind[str(kept)] = kept.stat().st_size
            self._ledger.fail(capture, "failed", f"{trouble}{self._remedy() if kept else ''}")
        self._drop(export)

    def _drop(self, export: _Export) -> None:
        if export.held:
            export.held.close()
        with self._changed:
            if export in self._exports:
                self._exports.remove(export)
            self._changed.notify_all()
        self._ledger.on_change()


def _add_late_pace(export: _Export) -> None:
    """A worker for an earlier export may have taken this one too, so only a manifest that is untouched is replaced."""
    with contextlib.suppress(OSError, ProfilerError):
        written = read_manifest(export.files.manifest)
        if written.state == "exported" and written.unrecorded_step_ms != export.manifest.unrecorded_step_ms:
            write_manifest(export.files.manifest, export.manifest)


# A recording that stopped this quickly is small. A thread would gain nothing, and there is no memory to give back.
SMALL_STOP_SECONDS = 0.01
THREAD_ENDED = "the thread that was recording ended"
_THREAD_FOR_EACH_REQUEST = (
    "the thread that called step() ended before it did more work. Torch records only the thread that begins a capture, "
    "so a thread for each request leaves nothing to record. Run the model and step() on threads that last, such as a "
    "ThreadPoolExecutor's"
)


@dataclass
class StoppedRecording:
    result: RawResult
    capture: Capture
    files: RankFiles
    manifest: Manifest
    paused_at: float
    may_be_empty: bool
    """The job ended right after step(), which leaves a step open with nothing in it."""


class Exporter:
    """One export at a time. Torch's recorder must not start again until it is over."""

    def __init__(self, output: Output, ledger: Ledger, publisher: Publisher) -> None:
        self._output, self._ledger, self._publisher = output, ledger, publisher
        self._idle = threading.Event()
        self._idle.set()
        self._capture: Capture | None = None

    @property
    def is_busy(self) -> bool:
        return not self._idle.is_set()

    def submit(self, stopped: StoppedRecording) -> None:
        stopped.capture.state, self._capture = "exported", stopped.capture
        stop_seconds = time.perf_counter() - stopped.paused_at
        is_large = stop_seconds > SMALL_STOP_SECONDS
        if is_large and stopped.result.can_leave_thread:
            stopped.manifest.pause_ms = round(stop_seconds * 1e3, 3)
            self._idle.clear()
            try:
                start_thread("export", self._run, stopped)
                return
            except RuntimeError:  # Python starts no thread while it is exiting.
                stopped.manifest.pause_ms = None
                self._idle.set()
        self._export(stopped)
        if is_large:
            return_freed_memory()

    def wait(self, seconds: float) -> bool:
        return self._idle.wait(seconds)

    def close(self, deadline: Deadline) -> None:
        if not self.wait(deadline.left):
            skip_native_destructors_at_exit()  # They would free what the export is still reading.
            if self._capture and not self._capture.paths:
                cause = f"its export did not finish within stop_timeout ({deadline.seconds:g} s)"
                self._ledger.fail(self._capture, "failed", cause)

    def _run(self, stopped: StoppedRecording) -> None:
        try:
            self._export(stopped)
            return_freed_memory()
        finally:
            self._idle.set()
            self._ledger.on_change()

    def _export(self, stopped: StoppedRecording) -> None:
        try:
            reason = stopped.manifest.partial
            try:
                export_raw(stopped.result, self._output, stopped.files, stopped.manifest)
            finally:
                stopped.result.free()
            self._hand_over(stopped, reason)
        except Exception as error:
            self._ledger.fail(stopped.capture, "failed", describe(error))

    def _hand_over(self, stopped: StoppedRecording, reason: str | None) -> None:
        capture, files, manifest = stopped.capture, stopped.files, stopped.manifest
        if stopped.may_be_empty and manifest.partial == reason and holds_no_work(files.raw):
            discard(files)
            if reason == THREAD_ENDED:
                self._ledger.fail(capture, "failed", _THREAD_FOR_EACH_REQUEST)
                return
            capture.state, capture.error = "missed", f"{reason} before any work of step {capture.steps[0]}"
            return
        manifest.pause_ms = manifest.pause_ms or round((time.perf_counter() - stopped.paused_at) * 1e3, 3)
        with contextlib.suppress(OSError):  # The export may have filled the disk. The first manifest will do.
            write_manifest(files.manifest, manifest)
        if manifest.partial:
            text = f"the capture at step {capture.steps[0]} is partial: {manifest.partial}."
            log.warning("%s", said_by_rank(manifest.rank, manifest.world_size, text))
        elif holds_no_operator(files.raw):
            self._ledger.warn(f"The capture at step {capture.steps[0]} holds no operator. {NO_OPERATOR}", NO_OPERATOR)
        self._publisher.submit(capture, files, manifest)
