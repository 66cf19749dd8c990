"""Read a SQLite export of Nsight Systems, and rewrite its events as Kineto's.

An export may hold several processes and GPUs. Each pair of a process and a GPU is one part of it, and is read as a
rank of its own. Operators and steps are only known if the job has marked them with NVTX ranges.
"""

import contextlib
import json
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from profiler.common.errors import ProfilerError
from profiler.storage.file_kinds import DEVICE_TABLES, THREAD_BITS, nsight_parts, open_nsight_export
from profiler.trace import classify
from profiler.trace.formats.chrome.events import ConvertedEvents, KinetoEvent, process_label, timed_event
from profiler.trace.formats.chrome.source import Damage
from profiler.trace.table import Lane

# Torch's emit_nvtx adds these to an operator's name.
_NVTX_SUFFIX = re.compile(r", (seq|op_id|sizes|input_op_ids) = .*", re.DOTALL)
_NVTX_SIZES = re.compile(r", sizes = (\[[][\d, ]*\])")
_NVTX_SEQUENCE_NUMBER = re.compile(r", seq = (\d{1,9})")
_is_operator = re.compile(r"\w+::|\w+Backward\d*$").match
# This matches the names that people give to a step, such as `step` or `iteration 7`. Group 1 is the number.
_STEP_NAME = re.compile(
    r"(?:train(?:ing)?[ _-]?)?(?:step|iter(?:ation)?|batch(?=\W?_?\d))[ _#:=-]*(\d{1,15})?", re.IGNORECASE
)
# The name of a CUDA call ends in its version, as in `cudaLaunchKernel_v7000`.
_API_VERSION = re.compile(r"(_pt[sd][sz])?_v\d+$")

_COPY_KINDS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP"}
_MEMORY_KINDS = {0: "Pageable", 1: "Pinned", 2: "Device"}
_CALL_TABLES = ("CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_DRIVER")
_DETAIL_COLUMNS = {"kernel": ["demangledName"], "copy": ["copyKind", "srcKind", "dstKind"]}
"""The further columns that give an event its name, by the keys of `DEVICE_TABLES`."""
_THREAD_MASK = (1 << THREAD_BITS) - 1


@contextlib.contextmanager
def open_nsight(path: str, part: int) -> Iterator[ConvertedEvents]:
    """Open the part of an export that has this index in `nsight_parts`."""
    try:
        with open_nsight_export(path) as (database, tables):
            parts = nsight_parts(database, tables)
            device, process = parts[part]
            reader = _PartReader(database, tables, device, process)
            metadata = reader.metadata()
            if len(parts) > 1:
                metadata["distributedInfo"] = {"rank": part, "world_size": len(parts)}
            yield ConvertedEvents(reader.events(), metadata, Damage())
    except ProfilerError as error:
        raise ProfilerError(f"{path}: {error}") from None


class _Range(NamedTuple):
    """An NVTX range."""

    start_ns: int
    duration_ns: int
    lane: Lane
    text: str
    name: str
    """The text without what emit_nvtx has added to it."""


class _PartReader:
    """Reads the events of one process and one of its GPUs. `device` is None for a process that uses no GPU."""

    def __init__(self, database: sqlite3.Connection, tables: set[str], device: int | None, process: int) -> None:
        self._database = database
        self._tables = tables
        self._device = device
        self._strings = dict(self._select("StringIds", "id, value"))
        self._host_pid = process & _THREAD_MASK
        self._device_pid = f"GPU {device}"
        # These SQL conditions choose the process's rows in the host's tables and in the GPU's tables.
        self._host_condition = f"globalTid >> {THREAD_BITS} = {int(process)} AND end NOT NULL"
        self._device_condition = f"globalPid >> {THREAD_BITS} = {int(process)}"

    def metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        # Releases of Nsight Systems differ in these columns.
        with contextlib.suppress(sqlite3.OperationalError):
            for (start_ns,) in self._select("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"):
                metadata["baseTimeNanoseconds"] = start_ns
            names = self._select("TARGET_INFO_GPU", "name", f"id = {int(self._device or 0)}")
            metadata["deviceProperties"] = [{"name": name} for (name,) in names]
        return metadata

    def events(self) -> Iterator[KinetoEvent]:
        device_of_launch: dict[int, int] = {}
        for table in DEVICE_TABLES.values():
            device_of_launch.update(self._select(table, "correlationId, deviceId", self._device_condition))
        calls: list[Any] = []
        for table in _CALL_TABLES:
            calls += self._select(table, "start, end, globalTid, correlationId, nameId", self._host_condition)

        # A thread that only drives other GPUs of the process belongs to their parts.
        devices_of_thread = defaultdict(set)
        for _, _, thread, correlation, _ in calls:
            if correlation in device_of_launch:
                devices_of_thread[thread].add(device_of_launch[correlation])
        foreign_threads = {thread for thread, devices in devices_of_thread.items() if self._device not in devices}

        yield process_label(self._host_pid, "CPU")
        yield process_label(self._device_pid, self._device_pid)
        for start, end, thread, correlation, name_id in calls:
            if thread in foreign_threads or device_of_launch.get(correlation, self._device) != self._device:
                continue
            name = _API_VERSION.sub("", self._string(name_id))
            lane = self._host_lane(thread)
            yield timed_event("cuda_runtime", name, lane, start, end - start, correlation=correlation or -1)
        yield from self._range_events(foreign_threads)
        yield from self._device_events()

    def _range_events(self, foreign_threads: set[int]) -> Iterator[KinetoEvent]:
        ranges = self._read_ranges(foreign_threads)
        step_of_range = _find_steps(ranges)
        for index, (start_ns, duration_ns, lane, text, name) in enumerate(ranges):
            is_from_torch = name != text
            category = "cpu_op" if is_from_torch and _is_operator(name) else "user_annotation"
            if index in step_of_range:
                name = f"{classify.STEP_PREFIX}{step_of_range[index]}"
            yield timed_event(category, name, lane, start_ns, duration_ns, **_operator_arguments(text))

    def _read_ranges(self, foreign_threads: set[int]) -> list[_Range]:
        ranges = []
        condition = f"{self._host_condition} ORDER BY start"
        rows = self._select("NVTX_EVENTS", "start, end, globalTid, text, textId", condition)
        for start, end, thread, inline_text, text_id in rows:
            if thread not in foreign_threads:
                text = self._string(text_id) if inline_text is None else str(inline_text)
                ranges.append(_Range(start, end - start, self._host_lane(thread), text, _NVTX_SUFFIX.sub("", text)))
        return ranges

    def _device_events(self) -> Iterator[KinetoEvent]:
        if self._device is None:
            return
        condition = f"{self._device_condition} AND deviceId = {int(self._device or 0)}"
        for kind, table in DEVICE_TABLES.items():
            columns = ", ".join(["start", "end", "streamId", "correlationId", *_DETAIL_COLUMNS.get(kind, [])])
            for start, end, stream, correlation, *details in self._select(table, columns, condition):
                category, name = self._describe_device_event(kind, details)
                lane = (self._device_pid, stream)
                yield timed_event(category, name, lane, start, end - start, correlation=correlation or -1)

    def _describe_device_event(self, kind: str, details: list[int]) -> tuple[str, str]:
        """Return the category and the name that Kineto would give it. `details` are the `_DETAIL_COLUMNS`."""
        if kind == "kernel":
            return "kernel", self._string(details[0])
        if kind == "copy":
            copy_kind, source_kind, target_kind = details
            direction = _COPY_KINDS.get(copy_kind, "")
            source = _MEMORY_KINDS.get(source_kind, "Other")
            target = _MEMORY_KINDS.get(target_kind, "Other")
            return "gpu_memcpy", f"Memcpy {direction} ({source} -> {target})"
        if kind == "set":
            return "gpu_memset", "Memset"
        return "kernel", "CUDA graph"

    def _host_lane(self, global_thread: int) -> Lane:
        return self._host_pid, global_thread & _THREAD_MASK

    def _select(self, table: str, columns: str, condition: str = "1") -> Iterator[Any]:
        """Return the rows of a query. An export leaves out the tables for which it has no rows."""
        if table not in self._tables:
            return iter(())
        return self._database.execute(f"SELECT {columns} FROM {table} WHERE {condition}")

    def _string(self, string_id: int) -> str:
        return str(self._strings.get(string_id, "unknown"))


def _operator_arguments(text: str) -> dict[str, Any]:
    """Return what emit_nvtx has added to a range's text, as the arguments of a Kineto event."""
    arguments: dict[str, Any] = {}
    if sizes := _NVTX_SIZES.search(text):
        with contextlib.suppress(ValueError, RecursionError):
            arguments["Input Dims"] = json.loads(sizes[1])
    if sequence_number := _NVTX_SEQUENCE_NUMBER.search(text):
        arguments["Sequence number"] = int(sequence_number[1])
    return arguments


def _find_steps(ranges: list[_Range]) -> dict[int, int]:
    """Return the step's number for the index of each range that should become a step mark.

    Without torch's own marks, the steps are the ranges named like `step` or `iteration 7` that cover most time. They
    keep the numbers in their names if each has a different one, and are counted from 0 otherwise.
    """
    if any(classify.is_step_mark(nvtx_range.name) for nvtx_range in ranges):
        return {}
    indexes_by_stem: defaultdict[str, list[int]] = defaultdict(list)
    digits_in_name: dict[int, str] = {}
    for index, nvtx_range in enumerate(ranges):
        if step_name := _STEP_NAME.fullmatch(nvtx_range.name):
            indexes_by_stem[nvtx_range.name.rstrip("0123456789")].append(index)
            if step_name[1] is not None:
                digits_in_name[index] = step_name[1]

    def covered_ns(indexes: list[int]) -> int:
        return sum(ranges[index].duration_ns for index in indexes)

    step_indexes = max(indexes_by_stem.values(), key=covered_ns, default=[])
    distinct_numbers = {digits_in_name[index] for index in step_indexes if index in digits_in_name}
    if len(distinct_numbers) == len(step_indexes):
        return {index: int(digits_in_name[index]) for index in step_indexes}
    return {index: number for number, index in enumerate(step_indexes)}
