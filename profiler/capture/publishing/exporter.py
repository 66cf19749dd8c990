"""Takes a finished recording from memory to the publisher, on a thread of its own where that is sound."""

import contextlib
import threading
import time
from dataclasses import dataclass

from profiler.capture.process.native_exit import skip_native_destructors_at_exit
from profiler.capture.process.threads import Deadline, start_thread
from profiler.capture.publishing.export import discard, export_raw, holds_no_operator, holds_no_work
from profiler.capture.publishing.ledger import Capture, Ledger
from profiler.capture.publishing.output import Output
from profiler.capture.publishing.publisher import Publisher
from profiler.capture.recorders.base import RawResult
from profiler.errors import describe
from profiler.host_memory import return_freed_memory
from profiler.logs import log
from profiler.ranks import said_by_rank
from profiler.store.layout import RankFiles
from profiler.store.manifest import Manifest, write_manifest
from profiler.trace.classify import NO_OPERATOR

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
