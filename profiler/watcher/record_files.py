"""
Write the monitor's files of one rank: its record, its scalars and the stacks of its hangs.

The monitor's figures, under the names that they have in TensorBoard.

Append scalars to one of TensorBoard's event files.

Its format is stable and small, so it is written here. TensorBoard's public writer starts a thread, takes 40 MB, and
imports TensorFlow where it finds it.
"""

import contextlib
import os
import struct
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from profiler.common.errors import ProfilerError, describe
from profiler.common.helper_process import WorkerProcess
from profiler.records.control import JOBS_FOLDER
from profiler.records.journal import HAS_RECORD
from profiler.records.journal_notes import Fault, JobDescription, Message
from profiler.records.monitor_record import Histogram, MonitorRecord, read_monitor_record
from profiler.storage.file_systems import write_atomic
from profiler.storage.layout import MONITOR_FOLDER, MONITOR_SUFFIX

# Field numbers of the protocol buffers `Event`, `Summary` and `Summary.Value`.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY = 1, 2, 3, 5
_VALUE = _TAG = 1
_SIMPLE_VALUE = 2
_VARINT, _DOUBLE, _BYTES, _FLOAT = 0, 1, 2, 5
_CASTAGNOLI, _CHECKSUM_MASK = 0x82F63B78, 0xA282EAD8


class ScalarFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}.step_profiler"

    def append(self, step: int, scalars: dict[str, float]) -> None:
        now = _field(_WALL_TIME, _DOUBLE, struct.pack("<d", time.time()))
        values = (
            _field(_TAG, _BYTES, tag.encode(errors="replace")) + _field(_SIMPLE_VALUE, _FLOAT, struct.pack("<f", value))
            for tag, value in scalars.items()
        )
        summary = b"".join(_field(_VALUE, _BYTES, value) for value in values)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            if file.tell() == 0:
                file.write(_record(now + _field(_FILE_VERSION, _BYTES, b"brain.Event:2")))
            file.write(_record(now + _field(_STEP, _VARINT, _varint(step)) + _field(_SUMMARY, _BYTES, summary)))


def _field(number: int, wire_type: int, data: bytes) -> bytes:
    return _varint(number << 3 | wire_type) + (_varint(len(data)) if wire_type == _BYTES else b"") + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _record(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ _CASTAGNOLI * (value & 1)
    return value


_CHECKSUMS = [_checksum_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecord files have it."""
    value = 0xFFFFFFFF
    for byte in data:
        value = value >> 8 ^ _CHECKSUMS[(value ^ byte) & 0xFF]
    value ^= 0xFFFFFFFF
    return struct.pack("<I", ((value >> 15 | value << 17) + _CHECKSUM_MASK) & 0xFFFFFFFF)


def scalars_of(
    timers: dict[str, Histogram], samples_per_step: float | None, memory: dict[str, int | None]
) -> dict[str, float]:
    values = {f"memory/{name}_mb": size / 1e6 for name, size in memory.items() if size is not None}
    for name, histogram in timers.items():
        values |= {f"{name}_ms/p{percent}": histogram.percentile(percent) / 1e3 for percent in (50, 90, 99)}
    if (steps := timers.get("step")) and steps.total:
        values["throughput/steps_per_second"] = speed = steps.count / steps.total * 1e6
        if samples_per_step:
            values["throughput/samples_per_second"] = speed * samples_per_step
    return values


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
