"""Write the monitor's files of one rank: its record, its scalars and the stacks of its hangs."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from profiler.errors import ProfilerError, describe
from profiler.store.control import JOBS_FOLDER
from profiler.store.files import write_atomic
from profiler.store.journal import HAS_RECORD
from profiler.store.journal_notes import Fault, JobDescription, Message
from profiler.store.layout import MONITOR_FOLDER, MONITOR_SUFFIX
from profiler.store.monitor_record import MonitorRecord, read_monitor_record
from profiler.store.scalar_file import ScalarFile
from profiler.worker_process import WorkerProcess


def shared_folder(job: JobDescription) -> Path:
    """Where `status` finds all ranks' records. Ranks cannot see each other's staging folders, so it may be a copy."""
    if job.monitor_destination:
        return Path(job.dynamic_param.config_path, JOBS_FOLDER, job.run, MONITOR_FOLDER)
    return Path(job.monitor_folder).parent


class RecordFiles:
    def __init__(
        self, job: JobDescription, words: memoryview, send: Callable[[Message], bool], in_background: bool
    ) -> None:
        self.folder = Path(job.monitor_folder)
        self._job, self._words, self._send = job, words, send
        self._scalars = ScalarFile(self.folder)
        self._writer, self._uploader = (ThreadPoolExecutor(1) if in_background else None for _ in range(2))
        self._writing: Future[None] | None = None
        self._error: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def earlier_record(self) -> MonitorRecord | None:
        """What a watcher before this one wrote."""
        with contextlib.suppress(OSError, ProfilerError):
            if self._words[HAS_RECORD]:
                return read_monitor_record(str(self.folder / (self.folder.name + MONITOR_SUFFIX)))
        return None

    def write_stacks(self, name: str, text: str) -> None:
        self._write(lambda: write_atomic(self.folder / name, text.encode(errors="replace")))

    def write_record(self, record: bytes, step: int, scalars: dict[str, float], uploads: bool) -> None:
        def write() -> None:
            for folder in {self.folder, shared_folder(self._job) / self.folder.name}:
                write_atomic(folder / (folder.name + MONITOR_SUFFIX), record)
            self._words[HAS_RECORD] = 1
            if scalars:
                self._scalars.append(step, scalars)
            if uploads and self._uploader:
                self._uploader.submit(self._reporting, self._upload)

        self._write(write)

    def finish(self, uploads: bool) -> None:
        """Raises if the last record could not be written. A job that is alive does the last upload itself."""
        for threads in filter(None, (self._writer, self._uploader)):
            threads.shutdown()
        if self._error:
            raise self._error
        if uploads and self._uploader:
            self._upload()

    def _write(self, action: Callable[[], None]) -> None:
        def write() -> None:
            self._error = self._reporting(action)

        if self._writer:
            self._writing = self._writer.submit(write)
        else:
            write()

    def _reporting(self, action: Callable[[], None]) -> Exception | None:
        try:
            action()
        except Exception as error:
            self._send(Fault(f"The monitor failed: {describe(error)}. The job goes on.", f"monitor {type(error)}"))
            return error
        return None

    def _upload(self) -> None:
        """In the worker, since a storage client takes more memory than all of the watcher."""
        place = self._job.monitor_destination
        if place and WorkerProcess([], [(str(self.folder), place, False)], gives_way=True).wait():
            raise ProfilerError(f"{self.folder} could not be copied to {place}")
