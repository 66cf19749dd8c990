"""Take a stopped recording from the job's memory to the worker, and learn what became of it.

The `Exporter` writes the recording to the staging folder as a raw export, on a thread of its own where that is sound.
The `Publisher` then hands raw exports to a worker process (worker/pipeline.py), one worker at a time. It reads each
manifest back when the worker has ended, tries again where that can help, and gives each `Capture` its last state.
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
from typing import BinaryIO, NamedTuple

from profiler.capture.ledger import Capture, Ledger, say_where_traces_are
from profiler.capture.output import Output, discard, export_raw, holds_no_operator, holds_no_work
from profiler.capture.private.exit_and_fork import skip_native_destructors_at_exit
from profiler.capture.private.threads import Deadline, start_thread
from profiler.capture.recorders.base import RawResult
from profiler.common.errors import ProfilerError, describe
from profiler.common.helper_process import WorkerProcess
from profiler.common.host import return_freed_memory
from profiler.common.logs import log
from profiler.common.ranks import parse_ranks, with_rank_prefix
from profiler.records.manifest import Manifest, read_manifest, write_manifest
from profiler.storage.file_systems import atomic_file
from profiler.storage.layout import RankFiles, note_destination
from profiler.trace.classify import NO_OPERATOR_ADVICE

THREAD_ENDED = "the thread that was recording ended"
_THREAD_ENDED_AT_ONCE = (
    "the thread that called step() ended before it did more work, and torch records only the thread that begins a "
    "capture. To capture all threads, use `profiler trigger --seconds 5`"
)

# A recording that stopped this quickly is small. A thread would gain nothing, and there is no memory to give back.
_SMALL_STOP_SECONDS = 0.01
# An export fails once this many workers have not finished it.
_MAX_ATTEMPTS = 3
# One worker is given at most this many exports, and as many copies.
_MAX_BATCH = 100
# At most this many waiting exports are kept open, since each takes one of the job's file descriptors.
_MAX_OPEN_EXPORTS = 16
# While the job waits for the worker, it looks this often whether the worker is starved.
_HURRY_INTERVAL_SECONDS = 0.25
# How long the job's own SIGTERM handler is kept waiting for a worker to start.
_WORKER_START_SECONDS = 2
# How long close() waits for the publisher's thread.
_JOIN_SECONDS = 1


@dataclass(frozen=True)
class PublishingOptions:
    has_closing_message: bool = True
    """Whether to say at the end where the traces are."""
    warns_of_no_step: bool = True
    """Whether to warn of a job that never called step()."""
    finish_in_process: Callable[[list[RankFiles]], object] | None = None
    """What to call in place of the worker, for a caller that would only wait for it."""


@dataclass
class StoppedRecording:
    """What the window's driver hands to the `Exporter`."""

    result: RawResult
    capture: Capture
    files: RankFiles
    manifest: Manifest
    paused_at: float
    """When the job began to stand still for the end of the window, by `time.perf_counter`."""
    may_be_empty: bool
    """Whether the job ended right after step(), which leaves a step open with nothing in it."""
    made_way: bool = False
    """Whether it ended because another profiler started."""


class Exporter:
    """Writes one recording at a time to disk. Torch's recorder must not start again until that is over."""

    def __init__(self, output: Output, ledger: Ledger, publisher: "Publisher") -> None:
        self._output = output
        self._ledger = ledger
        self._publisher = publisher
        self._idle = threading.Event()
        self._idle.set()
        self._latest_capture: Capture | None = None

    @property
    def is_busy(self) -> bool:
        return not self._idle.is_set()

    def submit(self, stopped: StoppedRecording) -> None:
        """Export a recording and pass it to the publisher. A large one is left to a thread, if its result allows."""
        stopped.capture.state = "exported"
        self._latest_capture = stopped.capture
        stop_seconds = time.perf_counter() - stopped.paused_at
        is_large = stop_seconds > _SMALL_STOP_SECONDS
        if is_large and stopped.result.can_leave_thread:
            stopped.manifest.pause_ms = round(stop_seconds * 1e3, 3)
            self._idle.clear()
            try:
                start_thread("export", self._export_in_background, stopped)
                return
            except RuntimeError:  # Python starts no thread while it is exiting.
                stopped.manifest.pause_ms = None
                self._idle.set()
        self._export(stopped)
        if is_large:
            return_freed_memory()

    def wait(self, seconds: float) -> bool:
        """Wait for the export that is under way, and return whether it is over."""
        return self._idle.wait(seconds)

    def close(self, deadline: Deadline) -> None:
        """Wait for the export that is under way, and fail its capture if the time runs out."""
        if self.wait(deadline.left):
            return
        skip_native_destructors_at_exit()  # They would free what the export is still reading.
        if self._latest_capture and not self._latest_capture.paths:
            cause = f"its export did not finish within stop_timeout ({deadline.seconds:g} s)"
            self._ledger.fail(self._latest_capture, "failed", cause)

    def _export_in_background(self, stopped: StoppedRecording) -> None:
        try:
            self._export(stopped)
            return_freed_memory()
        finally:
            self._idle.set()
            self._ledger.on_change()

    def _export(self, stopped: StoppedRecording) -> None:
        try:
            try:
                is_whole = export_raw(stopped.result, self._output, stopped.files, stopped.manifest)
            finally:
                stopped.result.free()
            if stopped.may_be_empty and is_whole and holds_no_work(stopped.files.raw):
                self._drop_empty(stopped)
            else:
                self._hand_to_publisher(stopped)
        except Exception as error:
            self._ledger.fail(stopped.capture, "failed", describe(error))

    def _drop_empty(self, stopped: StoppedRecording) -> None:
        discard(stopped.files)
        capture = stopped.capture
        reason = stopped.manifest.partial
        if reason == THREAD_ENDED:
            self._ledger.fail(capture, "failed", _THREAD_ENDED_AT_ONCE)
        else:
            capture.error = f"{reason} before any work of step {capture.steps[0]}"
            capture.state = "missed"
            if stopped.made_way:
                self._ledger.displaced_capture = capture

    def _hand_to_publisher(self, stopped: StoppedRecording) -> None:
        files = stopped.files
        manifest = stopped.manifest
        if not manifest.pause_ms:  # The job has stood still for the export too.
            manifest.pause_ms = round((time.perf_counter() - stopped.paused_at) * 1e3, 3)
        with contextlib.suppress(OSError):  # The export may have filled the disk. The first manifest will do.
            write_manifest(files.manifest, manifest)
        first_step = stopped.capture.steps[0]
        if manifest.partial:
            message = f"the capture at step {first_step} is partial: {manifest.partial}."
            log.warning("%s", with_rank_prefix(manifest.rank, manifest.world_size, message))
        elif holds_no_operator(files.raw):
            self._ledger.warn(
                f"The capture at step {first_step} holds no operator. {NO_OPERATOR_ADVICE}", NO_OPERATOR_ADVICE
            )
        self._publisher.submit(stopped.capture, files, manifest)


@dataclass(eq=False)
class _Export:
    """A raw export that waits for a worker, or that one is working on."""

    capture: Capture
    files: RankFiles
    manifest: Manifest
    size_bytes: int
    open_file: BinaryIO | None
    """An open file outlives its folder, so the export can be put back if that vanishes."""
    attempts: int = 0


class _FolderCopy(NamedTuple):
    source: str
    destination: str
    removes_source: bool


@dataclass(eq=False)
class _CopyRequest:
    """Folders that a worker is to copy to save_path: the monitor's, or what a vendor's tool wrote for a capture."""

    folders: list[_FolderCopy]
    capture: Capture | None = None


class Publisher:
    """Queues raw exports and copies, and runs workers for them from a thread of its own."""

    def __init__(self, output: Output, ledger: Ledger, options: PublishingOptions) -> None:
        self._output = output
        self._ledger = ledger
        self._options = options
        self._latest_ranks = output.selected_ranks
        self._changed = threading.Condition()
        """Guards changes to the two queues. An item stays in its queue until it is settled."""
        self._exports: list[_Export] = []
        self._copy_requests: list[_CopyRequest] = []
        self._worker: WorkerProcess | None = None
        self._has_worker = threading.Event()
        self._left_behind: dict[str, int] = {}
        """The path and the size of each export that has failed."""
        self._is_closed = False
        self._hold_seconds = 0.0
        # It is started here, since Python starts no thread while it is exiting.
        self._thread = start_thread("publisher", self._run)

    @property
    def is_busy(self) -> bool:
        return bool(self._exports or self._copy_requests)

    @property
    def has_unclaimed_exports(self) -> bool:
        """Whether an export would be left lying if the job died now. A worker outlives it, and takes later ones too."""
        return bool(self._exports) and not self._has_worker.is_set()

    @property
    def backlog_bytes(self) -> int:
        """The size of the unpublished exports. Failed ones count while they are there, or an outage fills the disk."""
        failed_bytes = sum(size for path, size in list(self._left_behind.items()) if os.path.exists(path))
        waiting_bytes = sum(export.size_bytes for export in list(self._exports))
        return failed_bytes + waiting_bytes

    # Giving it work.

    def submit(self, capture: Capture, files: RankFiles, manifest: Manifest) -> None:
        """Queue a raw export for the next worker."""
        raw = files.find_raw() or files.raw
        open_file = raw.open("rb") if len(self._exports) < _MAX_OPEN_EXPORTS else None
        capture.paths = [str(raw)]
        capture.state = "exported"
        self._latest_ranks = manifest.selected_ranks
        with self._changed:
            self._exports.append(_Export(capture, files, manifest, raw.stat().st_size, open_file))
            self._changed.notify_all()

    def submit_vendor_output(self, capture: Capture, written: list[Path]) -> None:
        """Have the folders that a vendor's tool wrote moved to save_path, unless they are there already."""
        capture.paths = [str(folder) for folder in written]
        capture.state = "exported"
        moves = []
        for folder in written:
            if destination := self._output.destination(folder):
                note_destination(folder, destination)
                moves.append(_FolderCopy(str(folder), destination, removes_source=True))
        if moves:
            self._queue_copies(_CopyRequest(moves, capture))
        else:
            self._settle_as_published(capture)

    def copy_out(self, folder: Path) -> None:
        """Have a folder copied to save_path, if it is in the staging folder."""
        if destination := self._output.destination(folder):
            self._queue_copies(_CopyRequest([_FolderCopy(str(folder), destination, removes_source=False)]))

    def hold(self, seconds: float) -> None:
        """Have the next export wait up to this long for `release`, since the job has yet to add to its manifest.

        If an earlier export is still being published, the next one does not wait. Should SIGTERM end the job, the
        earlier export's worker must find the later one on disk, to publish it too.
        """
        self._hold_seconds = 0.0 if self.is_busy else seconds

    def release(self) -> None:
        """End the wait that `hold` has asked for."""
        with self._changed:
            self._hold_seconds = 0.0
            self._changed.notify_all()

    def _queue_copies(self, request: _CopyRequest) -> None:
        with self._changed:
            self._copy_requests.append(request)
            self._changed.notify_all()

    # Waiting for it.

    def wait(self, timeout: float) -> bool:
        """Wait until all is settled, and return whether it is.

        The job has nothing else to do meanwhile, so a worker that is starved gets its priority back.
        """
        deadline = Deadline(timeout)
        with self._changed:
            while not self._changed.wait_for(lambda: not self.is_busy, min(deadline.left, _HURRY_INTERVAL_SECONDS)):
                if not deadline.left:
                    return False
                if self._worker:
                    self._worker.hurry()
        return True

    def wait_after_sigterm(self, is_fatal: bool, timeout: float) -> None:
        """Make the exports safe before SIGTERM is passed on. `is_fatal` says that the job has no handler for it."""
        self.release()
        if is_fatal:
            self.wait(timeout)
            self._say_closing_message()
        elif self.is_busy:
            # The job's own handler needs the time that is left, and may end the process without a word. Once a worker
            # runs, it finishes all that the job has exported.
            self._has_worker.wait(_WORKER_START_SECONDS)

    def close(self, deadline: Deadline) -> None:
        """Wait until the deadline, then end the worker and report what it has not finished."""
        is_done = False
        try:
            is_done = self.wait(deadline.left)
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
        if not is_done and self._worker:
            self._worker.kill()
        self._thread.join(_JOIN_SECONDS)
        cause = f"the worker did not finish within stop_timeout ({deadline.seconds:g} s)"
        for export in list(self._exports):
            self._settle_export(export, export.manifest, cause)
        for request in list(self._copy_requests):
            self._settle_copies(request, cause)
        self._say_closing_message()

    def _say_closing_message(self) -> None:
        # The first rank of the latest capture speaks for the job.
        first_rank = min(parse_ranks(self._latest_ranks or "0"))
        if self._options.has_closing_message and first_rank == self._output.position.rank:
            say_where_traces_are(self._ledger, self._output.save_path)

    # The publisher's thread.

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.is_busy or self._is_closed)
                self._changed.wait_for(lambda: not self._hold_seconds or self._is_closed, self._hold_seconds)
                if self._is_closed:
                    return
                exports = self._exports[:_MAX_BATCH]
                copy_requests = self._copy_requests[:_MAX_BATCH]
            self._publish_batch(exports, copy_requests)

    def _publish_batch(self, exports: list[_Export], copy_requests: list[_CopyRequest]) -> None:
        """Run one worker, and settle what it has finished. The rest stays queued for the next worker."""
        for export in exports:
            _write_late_pace(export)
        status, cause = self._run_worker(exports, copy_requests)
        has_failed = status != 0
        if has_failed and self._was_worker_ended_to_hurry() and not self._is_closed:
            return  # That was no attempt. The next worker runs at the job's own priority.
        for export in exports:
            try:
                self._review(export, cause)
            except Exception as error:  # It could be a stale NFS handle. Later exports still get their chance.
                self._ledger.fail(export.capture, "failed", f"{cause}, then {describe(error)}")
                self._remove(export)
        if has_failed and self._is_closed:
            return  # close() says that the time ran out.
        for request in copy_requests:
            self._settle_copies(request, cause if has_failed else None)

    def _run_worker(self, exports: list[_Export], copy_requests: list[_CopyRequest]) -> tuple[int, str]:
        """Run a worker to its end. Return its exit status, and the cause to give for what it has left unfinished."""
        if finish := self._options.finish_in_process:
            finish([export.files for export in exports])
            return 0, "publishing did not finish"
        has_low_priority = not self._was_worker_ended_to_hurry()
        self._worker = None
        manifests = [str(export.files.manifest) for export in exports]
        folders: list[tuple[str, str, bool]] = []
        for request in copy_requests:
            folders += request.folders
        try:
            self._worker = WorkerProcess(manifests, folders, has_low_priority)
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

    def _was_worker_ended_to_hurry(self) -> bool:
        return self._worker is not None and self._worker.was_ended_to_hurry

    def _review(self, export: _Export, cause: str) -> None:
        """Read how far a worker got with an export. Settle it, or leave it queued for another attempt."""
        export.attempts += 1
        try:
            export.manifest = read_manifest(export.files.manifest)
        except FileNotFoundError:
            if self._was_deleted_by_keep_last(export):
                export.manifest.state = "published"
                export.manifest.finished = True
            else:
                cause = f"{export.files.folder} vanished"
        except (OSError, ProfilerError) as error:
            cause = describe(error)
        manifest = export.manifest
        has_attempts_left = export.attempts < _MAX_ATTEMPTS
        if not manifest.finished and has_attempts_left and self._put_back_if_vanished(export):
            return
        if not manifest.finished and self._is_closed:
            return  # close() says that the time ran out.
        if manifest.finished or manifest.error:
            self._settle_export(export, manifest, manifest.error)
        elif not has_attempts_left:
            self._settle_export(export, manifest, cause)

    def _was_deleted_by_keep_last(self, export: _Export) -> bool:
        """Return whether keep_last explains a missing manifest. It may delete a capture in the batch that made it."""
        keep_last = export.manifest.keep_last
        if export.manifest.destination or keep_last is None:
            return False
        later_exports = 0
        if export in self._exports:
            later_exports = len(self._exports) - self._exports.index(export) - 1
        return later_exports >= keep_last

    def _put_back_if_vanished(self, export: _Export) -> bool:
        """Write a raw export that has vanished again, from its open file. Return whether that was done."""
        if export.open_file is None or export.files.find_raw() or export.files.trace.exists():
            return False
        try:
            self._output.ready_staging()
            export.open_file.seek(0)
            with atomic_file(export.files.raw) as file:
                shutil.copyfileobj(export.open_file, file)
            export.manifest.state = "exported"
            export.manifest.error = None
            write_manifest(export.files.manifest, export.manifest)
        except OSError:
            return False
        return True

    # Giving a capture its last state, on the publisher's thread or in close().

    def _settle_export(self, export: _Export, manifest: Manifest, cause: str | None) -> None:
        """Tell the ledger what became of an export, and take it off the queue. `cause` says what went wrong."""
        if export not in self._exports:
            return
        is_in_final_place = manifest.delivered or not manifest.destination
        if manifest.state == "published" and is_in_final_place:
            self._report_published(export, manifest, cause)
        else:
            self._report_failed(export, cause)
        self._remove(export)

    def _report_published(self, export: _Export, manifest: Manifest, cause: str | None) -> None:
        capture = export.capture
        files = export.files
        capture.paths = [f"{manifest.destination or files.folder}/{files.trace.name}"]
        capture.error = manifest.partial
        self._ledger.settle(capture, "partial" if manifest.partial else "published")
        if cause:  # The trace is there, but a later stage such as its analysis went wrong.
            if not manifest.finished:
                cause += self._how_to_recover()
            self._ledger.fail(capture, capture.state, cause)
        if manifest.destination and manifest.finished:
            discard(files)

    def _report_failed(self, export: _Export, cause: str | None) -> None:
        capture = export.capture
        files = export.files
        kept = files.trace if files.trace.exists() else files.find_raw()
        if kept:
            capture.paths = [str(kept)]
            self._left_behind[str(kept)] = kept.stat().st_size
            self._ledger.fail(capture, "failed", f"{cause}{self._how_to_recover()}")
        else:
            capture.paths = []
            self._ledger.fail(capture, "failed", str(cause))

    def _remove(self, export: _Export) -> None:
        if export.open_file:
            export.open_file.close()
        with self._changed:
            if export in self._exports:
                self._exports.remove(export)
            self._changed.notify_all()
        self._ledger.on_change()

    def _settle_copies(self, request: _CopyRequest, cause: str | None) -> None:
        """Tell the ledger what became of some copies, and take them off the queue. `cause` says what went wrong."""
        capture = request.capture
        if cause:
            first = request.folders[0]
            message = f"{first.source} could not be copied to {first.destination}: {cause}{self._how_to_recover()}"
            if capture:
                self._ledger.fail(capture, "failed", message)
            else:
                self._ledger.fault(f"{message}.")
        elif capture:
            capture.paths = [folder.destination for folder in request.folders]
            self._settle_as_published(capture)
        with self._changed:
            if request in self._copy_requests:
                self._copy_requests.remove(request)
            self._changed.notify_all()

    def _settle_as_published(self, capture: Capture) -> None:
        self._ledger.settle(capture, "partial" if capture.error else "published")

    def _how_to_recover(self) -> str:
        """Return the words that follow the cause of a failure which `profiler recover` can make good."""
        command = f"profiler recover {shlex.quote(str(self._output.staging))}"
        return f". What was exported is kept; finish it on this host with: {command}"


def _write_late_pace(export: _Export) -> None:
    """Write the manifest again, if the job has added the pace of the steps after the window since its export."""
    with contextlib.suppress(OSError, ProfilerError):
        written = read_manifest(export.files.manifest)
        # A worker for an earlier export may have taken this one too, so only a manifest that is untouched is replaced.
        if written.state == "exported" and written.unrecorded_step_ms != export.manifest.unrecorded_step_ms:
            write_manifest(export.files.manifest, export.manifest)
