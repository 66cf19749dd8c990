"""Hands raw exports to the worker, one worker at a time, and reads back what became of them."""

import contextlib
import os
import shlex
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from profiler.capture.publishing.closing_notes import say_where_traces_are
from profiler.capture.publishing.export import discard
from profiler.capture.publishing.ledger import Capture, Ledger
from profiler.capture.publishing.output import Output
from profiler.capture.publishing.worker_process import WorkerProcess
from profiler.errors import ProfilerError, describe
from profiler.store.files import atomic_file
from profiler.store.layout import RankFiles
from profiler.store.manifest import Manifest, read_manifest, write_manifest

_ATTEMPTS = 3
_BATCH = 100
_HELD_OPEN = 16
# Launchers follow SIGTERM with SIGKILL, torchrun after 30 s. The worker outlives both.
_SIGTERM_WAIT_SECONDS = 15.0


@dataclass(eq=False)
class _Export:
    capture: Capture
    files: RankFiles
    manifest: Manifest
    size: int
    held: BinaryIO | None
    """An open file outlives its folder, so the export can be put back if that vanishes."""
    attempts: int = 0


class Publisher:
    def __init__(self, output: Output, ledger: Ledger) -> None:
        self._output = output
        self._ledger = ledger
        self._changed = threading.Condition()
        self._exports: list[_Export] = []
        self._copies: list[tuple[str, str]] = []
        self._worker: WorkerProcess | None = None
        self._has_worker = threading.Event()
        self._left_behind: dict[str, int] = {}
        self._is_closed = False
        # Started now, since Python starts no thread while it is exiting.
        self._thread = threading.Thread(target=self._run, name="profiler-publisher", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return bool(self._exports or self._copies)

    @property
    def backlog_bytes(self) -> int:
        """Exports that failed count for as long as they are there, or an outage would fill the disk."""
        left = sum(size for path, size in list(self._left_behind.items()) if os.path.exists(path))
        return left + sum(export.size for export in list(self._exports))

    def submit(self, capture: Capture, files: RankFiles, manifest: Manifest) -> None:
        raw = files.find_raw() or files.raw
        held = raw.open("rb") if len(self._exports) < _HELD_OPEN else None
        capture.state, capture.paths = "exported", [str(raw)]
        with self._changed:
            self._exports.append(_Export(capture, files, manifest, raw.stat().st_size, held))
            self._changed.notify_all()

    def submit_vendor_output(self, capture: Capture, written: list[Path]) -> None:
        capture.paths = [self.copy_out(folder) for folder in written]
        capture.state = "partial" if capture.error else "published"

    def copy_out(self, folder: Path) -> str:
        """Have a staged folder copied to save_path. Returns its final place."""
        destination = self._output.destination(folder)
        with self._changed:
            if destination:
                self._copies.append((str(folder), destination))
                self._changed.notify_all()
        return destination or str(folder)

    def wait(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.is_busy, timeout)

    def wait_after_sigterm(self, is_fatal: bool, timeout: float) -> None:
        if is_fatal:
            self.wait(min(timeout, _SIGTERM_WAIT_SECONDS))
            say_where_traces_are(self._ledger, self._output.save_path)
        elif self.is_busy:
            # The job's own handler needs the time that is left, and may end the process without a word. Once a worker
            # runs, it finishes all that the job has exported.
            self._has_worker.wait(2)

    def close(self, timeout: float) -> None:
        is_done = False
        try:
            is_done = self.wait(timeout)
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
        if not is_done and self._worker:
            self._worker.kill()
        self._thread.join(2)
        for export in list(self._exports):
            self._settle(export, export.manifest, f"the worker did not finish within stop_timeout ({timeout:g} s)")
        say_where_traces_are(self._ledger, self._output.save_path)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.is_busy or self._is_closed)
                if self._is_closed:
                    return
                exports, copies = self._exports[:_BATCH], self._copies[:_BATCH]
            try:
                self._worker = WorkerProcess([str(export.files.manifest) for export in exports], copies)
                self._has_worker.set()
                status = self._worker.wait()
                trouble = (
                    f"the worker was killed by signal {-status}"
                    if status < 0
                    else f"the worker ended with status {status}"
                )
            except OSError as error:
                status, trouble = 1, f"the worker could not be started ({describe(error)})"
            self._has_worker.clear()
            for export in exports:
                try:
                    self._review(export, trouble)
                except Exception as error:  # Such as a stale NFS handle. Later exports still get their chance.
                    self._ledger.fail(export.capture, "failed", f"{trouble}, then {describe(error)}")
                    self._drop(export)
            if copies and status:
                self._ledger.fault(
                    f"{copies[0][0]} could not be copied to {copies[0][1]}: {trouble}. The local copy stays."
                )
            with self._changed:
                del self._copies[: len(copies)]
                self._changed.notify_all()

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
        if manifest.finished or manifest.error:
            self._settle(export, manifest, manifest.error)
        elif export.attempts >= _ATTEMPTS:
            self._settle(export, manifest, trouble)

    def _was_retired(self, export: _Export) -> bool:
        """keep_last may delete a capture in the same batch that published it."""
        keep = export.manifest.keep_last
        later = self._exports[self._exports.index(export) + 1 :] if export in self._exports else []
        return keep is not None and len(later) >= keep

    def _put_back(self, export: _Export) -> bool:
        if export.held is None or export.files.find_raw() or export.files.trace.exists():
            return False
        relative = export.files.folder.relative_to(self._output.root) if export.manifest.destination is None else None
        for folder in [export.files.folder, *([self._output.staging / relative] if relative else [])]:
            files = RankFiles(folder, export.files.rank)
            with contextlib.suppress(OSError):
                export.held.seek(0)
                with atomic_file(files.raw) as file:
                    shutil.copyfileobj(export.held, file)
                export.manifest.state, export.manifest.error = "exported", None
                export.manifest.destination = self._output.destination(folder)
                write_manifest(files.manifest, export.manifest)
                export.files = files
                return True
        return False

    def _settle(self, export: _Export, manifest: Manifest, trouble: str | None) -> None:
        if export not in self._exports:
            return
        capture, files = export.capture, export.files
        is_delivered = manifest.state == "published" and (manifest.finished or not manifest.destination)
        if is_delivered:
            capture.paths = [f"{manifest.destination or files.folder}/{files.trace.name}"]
            capture.error = manifest.partial
            capture.state = "partial" if manifest.partial else "published"
            if trouble:
                self._ledger.fail(capture, capture.state, trouble)
            if manifest.destination:
                discard(files)
        else:
            kept = files.trace if files.trace.exists() else files.find_raw()
            root = self._output.staging if manifest.destination else self._output.root
            capture.paths = [str(kept)] if kept else []
            if kept:
                self._left_behind[str(kept)] = kept.stat().st_size
            remedy = (
                f". What was exported is kept; finish it with: profiler recover {shlex.quote(str(root))}"
                if kept
                else ""
            )
            self._ledger.fail(capture, "failed", f"{trouble}{remedy}")
        self._drop(export)

    def _drop(self, export: _Export) -> None:
        if export.held:
            export.held.close()
        with self._changed:
            if export in self._exports:
                self._exports.remove(export)
            self._changed.notify_all()
