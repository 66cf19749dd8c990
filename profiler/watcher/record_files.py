"""Write the monitor's files of one rank: its record, its scalars for TensorBoard, and the stacks of its hangs.

The format of TensorBoard's event files is stable and small, so it is written here. TensorBoard's public writer starts a
thread, takes 40 MB, and imports TensorFlow where it finds it.
"""

import contextlib
import functools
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
from profiler.watcher.steps import PERCENTILES, throughput_figures

# These are field numbers of the protocol buffers `Event`, `Summary` and `Summary.Value`.
_EVENT_WALL_TIME = 1
_EVENT_STEP = 2
_EVENT_FILE_VERSION = 3
_EVENT_SUMMARY = 5
_SUMMARY_VALUE = 1
_VALUE_TAG = 1
_VALUE_SIMPLE_VALUE = 2
# These are the wire types of protocol buffers.
_VARINT = 0
_DOUBLE = 1
_BYTES = 2
_FLOAT = 5
# TFRecord files use the Castagnoli polynomial, and add this number to each rotated checksum.
_CRC32C_POLYNOMIAL = 0x82F63B78
_CHECKSUM_MASK = 0xA282EAD8


class RecordFiles:
    """Writes and uploads one rank's files. A failure is sent to the job, and only `finish` raises it."""

    def __init__(
        self, job: JobDescription, slots: memoryview, send: Callable[[Message], bool], in_background: bool
    ) -> None:
        """With `in_background`, one thread writes and another uploads. Without it, nothing is uploaded."""
        self.folder = Path(job.monitor_folder)
        self._job = job
        self._slots = slots
        self._send = send
        self._event_file = _EventFile(self.folder)
        self._writer = ThreadPoolExecutor(1) if in_background else None
        self._uploader = ThreadPoolExecutor(1) if in_background else None
        self._latest_write: Future[None] | None = None
        self._latest_write_error: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self._latest_write is not None and not self._latest_write.done()

    def earlier_record(self) -> MonitorRecord | None:
        """Return the record that a watcher before this one wrote, if it can be read."""
        with contextlib.suppress(OSError, ProfilerError):
            if self._slots[HAS_RECORD]:
                return read_monitor_record(str(_record_path(self.folder)))
        return None

    def write_stacks(self, name: str, text: str) -> None:
        self._write(lambda: write_atomic(self.folder / name, text.encode(errors="replace")))

    def write_record(self, record: bytes, step: int, scalars: dict[str, float], uploads: bool) -> None:
        def write() -> None:
            for folder in {self.folder, shared_folder(self._job) / self.folder.name}:
                write_atomic(_record_path(folder), record)
            self._slots[HAS_RECORD] = 1
            if scalars:
                self._event_file.append(step, scalars)
            if uploads and self._uploader:
                self._uploader.submit(self._run_reporting_errors, self._upload)

        self._write(write)

    def finish(self, uploads: bool) -> None:
        """Wait for all writes, and raise if the last one failed. A job that is alive does the last upload itself."""
        if self._writer:
            self._writer.shutdown()
        if self._uploader:
            self._uploader.shutdown()
        if self._latest_write_error:
            raise self._latest_write_error
        if uploads and self._uploader:
            self._upload()

    def _write(self, action: Callable[[], None]) -> None:
        def write() -> None:
            self._latest_write_error = self._run_reporting_errors(action)

        if self._writer:
            self._latest_write = self._writer.submit(write)
        else:
            write()

    def _run_reporting_errors(self, action: Callable[[], None]) -> Exception | None:
        try:
            action()
        except Exception as error:
            self._send(monitor_fault(error))
            return error
        return None

    def _upload(self) -> None:
        """Upload the folder in a worker process, since a storage client takes more memory than all of the watcher."""
        destination = self._job.monitor_destination
        if not destination:
            return
        worker = WorkerProcess([], [(str(self.folder), destination, False)], low_priority=True)
        if worker.wait():
            raise ProfilerError(f"{self.folder} could not be copied to {destination}")


def shared_folder(job: JobDescription) -> Path:
    """Return where `status` finds all ranks' records.

    Ranks cannot see each other's staging folders, so with a URL as save_path it holds copies, in the control folder.
    """
    if job.monitor_destination:
        return Path(job.dynamic_param.config_path, JOBS_FOLDER, job.run, MONITOR_FOLDER)
    return Path(job.monitor_folder).parent


def monitor_fault(error: Exception) -> Fault:
    """Return the message that tells the job of an error in the monitor."""
    return Fault(f"The monitor failed: {describe(error)}. The job goes on.", f"monitor {type(error)}")


def tensorboard_scalars(
    timers: dict[str, Histogram], samples_per_step: float | None, host_bytes: int | None, device_bytes: int | None
) -> dict[str, float]:
    """Return the monitor's figures under the names that they have in TensorBoard."""
    scalars = {}
    if host_bytes is not None:
        scalars["memory/host_mb"] = host_bytes / 1e6
    if device_bytes is not None:
        scalars["memory/device_mb"] = device_bytes / 1e6
    for name, histogram in timers.items():
        for percent in PERCENTILES:
            scalars[f"{name}_ms/p{percent}"] = histogram.percentile(percent) / 1e3
    steps = timers.get("step")
    if steps and steps.total:
        scalars |= throughput_figures(steps.count / steps.total * 1e6, samples_per_step)
    return scalars


def _record_path(folder: Path) -> Path:
    return folder / (folder.name + MONITOR_SUFFIX)


class _EventFile:
    """One of TensorBoard's event files, to which scalars are appended."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}.step_profiler"

    def append(self, step: int, scalars: dict[str, float]) -> None:
        time_field = _field(_EVENT_WALL_TIME, _DOUBLE, struct.pack("<d", time.time()))
        step_field = _field(_EVENT_STEP, _VARINT, _varint(step))
        summary = b"".join(_summary_value(tag, value) for tag, value in scalars.items())
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            if file.tell() == 0:
                file.write(_tfrecord(time_field + _field(_EVENT_FILE_VERSION, _BYTES, b"brain.Event:2")))
            file.write(_tfrecord(time_field + step_field + _field(_EVENT_SUMMARY, _BYTES, summary)))


def _summary_value(tag: str, value: float) -> bytes:
    tag_field = _field(_VALUE_TAG, _BYTES, tag.encode(errors="replace"))
    value_field = _field(_VALUE_SIMPLE_VALUE, _FLOAT, struct.pack("<f", value))
    return _field(_SUMMARY_VALUE, _BYTES, tag_field + value_field)


def _field(number: int, wire_type: int, data: bytes) -> bytes:
    """Encode one field of a protocol buffer."""
    key = _varint(number << 3 | wire_type)
    if wire_type == _BYTES:
        return key + _varint(len(data)) + data
    return key + data


def _varint(number: int) -> bytes:
    """Encode a number in groups of seven bits, lowest first. The eighth bit says that more follow."""
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _tfrecord(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    """Return the CRC-32C of the data, masked as TFRecord files have it."""
    table = _crc_table()
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ table[(crc ^ byte) & 0xFF]
    crc ^= 0xFFFFFFFF
    rotated = crc >> 15 | crc << 17
    return struct.pack("<I", (rotated + _CHECKSUM_MASK) & 0xFFFFFFFF)


@functools.cache
def _crc_table() -> list[int]:
    table = []
    for byte in range(256):
        crc = byte
        for _ in range(8):
            crc = crc >> 1 ^ _CRC32C_POLYNOMIAL if crc & 1 else crc >> 1
        table.append(crc)
    return table
