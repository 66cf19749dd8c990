"""Read one process and device of an Nsight Systems SQLite export."""

import contextlib
import json
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from profiler.common.errors import ProfilerError
from profiler.storage.file_kinds import DEVICE_TABLES, THREAD_BITS, open_export, parts_of
from profiler.trace import classify
from profiler.trace.formats.chrome.source import Converted, KinetoEvent, label, timed

# What torch's emit_nvtx adds to an operator's name.
_SUFFIX = re.compile(r", (seq|op_id|sizes|input_op_ids) = .*", re.DOTALL)
_SIZES, _SEQUENCE = re.compile(r", sizes = (\[[][\d, ]*\])"), re.compile(r", seq = (\d{1,9})")
_is_operator = re.compile(r"\w+::|\w+Backward\d*$").match
_STEP = re.compile(
    r"(?:train(?:ing)?[ _-]?)?(?:step|iter(?:ation)?|batch(?=\W?_?\d))[ _#:=-]*(\d{1,15})?", re.IGNORECASE
)
_API_VERSION = re.compile(r"(_pt[sd][sz])?_v\d+$")
_COPY_KINDS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP"}
_MEMORY_KINDS = {0: "Pageable", 1: "Pinned", 2: "Device"}
_CALL_TABLES = ("CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_DRIVER")
_THREAD_MASK = (1 << THREAD_BITS) - 1


@contextlib.contextmanager
def open_nsight(path: str, part: int) -> Iterator[Converted]:
    try:
        with open_export(path) as (database, tables):
            parts = parts_of(database, tables)
            export = _Part(database, tables, *parts[part])
            metadata = export.metadata()
            if len(parts) > 1:
                metadata["distributedInfo"] = {"rank": part, "world_size": len(parts)}
            yield Converted(export.events(), metadata)
    except ProfilerError as error:
        raise ProfilerError(f"{path}: {error}") from None


class _Part:
    def __init__(self, database: sqlite3.Connection, tables: set[str], device: int | None, process: int) -> None:
        self._database, self._tables, self._device, self._process = database, tables, device, process
        self._strings = dict(self._rows("StringIds", "id, value"))
        self._in_process = f"globalTid >> {THREAD_BITS} = {int(process)} AND end NOT NULL"
        self._host = process & _THREAD_MASK

    def metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        with contextlib.suppress(sqlite3.OperationalError):  # Releases differ in these columns.
            for (began,) in self._rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"):
                metadata["baseTimeNanoseconds"] = began
            names = self._rows("TARGET_INFO_GPU", "name", f"id = {int(self._device or 0)}")
            metadata["deviceProperties"] = [{"name": name} for (name,) in names]
        return metadata

    def events(self) -> Iterator[KinetoEvent]:
        device_of = {
            correlation: device
            for table in DEVICE_TABLES.values()
            for correlation, device in self._rows(table, "correlationId, deviceId", self._of_process)
        }
        calls = [
            row
            for table in _CALL_TABLES
            for row in self._rows(table, "start, end, globalTid, correlationId, nameId", self._in_process)
        ]
        # A thread that only drives other devices of the process belongs to their parts.
        devices = defaultdict(set)
        for _, _, thread, correlation, _ in calls:
            if correlation in device_of:
                devices[thread].add(device_of[correlation])
        others = {thread for thread, own in devices.items() if self._device not in own}
        yield from (label(self._host, "CPU"), label(f"GPU {self._device}", f"GPU {self._device}"))
        for start, end, thread, correlation, name in calls:
            if thread not in others and device_of.get(correlation, self._device) == self._device:
                name, lane = _API_VERSION.sub("", self._text(name)), (self._host, thread & _THREAD_MASK)
                yield timed("cuda_runtime", name, lane, start, end - start, correlation=correlation or -1)
        yield from self._ranges(others)
        yield from self._device_events()

    @property
    def _of_process(self) -> str:
        return f"globalPid >> {THREAD_BITS} = {int(self._process)}"

    def _device_events(self) -> Iterator[KinetoEvent]:
        columns = {"kernel": ", demangledName", "copy": ", copyKind, srcKind, dstKind"}
        for kind, table in DEVICE_TABLES.items() if self._device is not None else ():
            wanted = f"{self._of_process} AND deviceId = {int(self._device or 0)}"
            for start, end, stream, correlation, *more in self._rows(
                table, f"start, end, streamId, correlationId{columns.get(kind, '')}", wanted
            ):
                if kind == "copy":
                    source, target = (_MEMORY_KINDS.get(memory, "Other") for memory in more[1:])
                    category, name = "gpu_memcpy", f"Memcpy {_COPY_KINDS.get(more[0], '')} ({source} -> {target})"
                elif kind == "set":
                    category, name = "gpu_memset", "Memset"
                else:
                    category, name = "kernel", self._text(more[0]) if more else "CUDA graph"
                lane = (f"GPU {self._device}", stream)
                yield timed(category, name, lane, start, end - start, correlation=correlation or -1)

    def _ranges(self, left_out: set[int]) -> Iterator[KinetoEvent]:
        ranges = [
            (start, end, (self._host, thread & _THREAD_MASK), self._text(number) if text is None else str(text))
            for start, end, thread, text, number in self._rows(
                "NVTX_EVENTS", "start, end, globalTid, text, textId", f"{self._in_process} ORDER BY start"
            )
            if thread not in left_out
        ]
        steps = _step_numbers([(end - start, _SUFFIX.sub("", text)) for start, end, _, text in ranges])
        for at, (start, end, lane, text) in enumerate(ranges):
            name, said = _SUFFIX.sub("", text), dict[str, Any]()
            if sizes := _SIZES.search(text):
                with contextlib.suppress(ValueError, RecursionError):
                    said["Input Dims"] = json.loads(sizes[1])
            if sequence := _SEQUENCE.search(text):
                said["Sequence number"] = int(sequence[1])
            category = "cpu_op" if name != text and _is_operator(name) else "user_annotation"
            name = f"{classify.STEP_PREFIX}{steps[at]}" if at in steps else name
            yield timed(category, name, lane, start, end - start, **said)

    def _rows(self, table: str, columns: str, condition: str = "1") -> Iterator[Any]:
        if table not in self._tables:
            return iter(())
        return self._database.execute(f"SELECT {columns} FROM {table} WHERE {condition}")

    def _text(self, number: int) -> str:
        return str(self._strings.get(number, "unknown"))


def _step_numbers(ranges: list[tuple[int, str]]) -> dict[int, int]:
    """Without torch's own marks, the steps are the ranges named like `step` or `iteration 7` that cover most time."""
    if any(classify.is_step_mark(name) for _, name in ranges):
        return {}
    alike = defaultdict(list)
    for at, (length, name) in enumerate(ranges):
        if found := _STEP.fullmatch(name):
            alike[name.rstrip("0123456789")].append((at, length, found[1]))
    marks = max(alike.values(), key=lambda own: sum(length for _, length, _ in own), default=[])
    is_numbered = len({number for _, _, number in marks} - {None}) == len(marks)
    return {at: int(number) if is_numbered else turn for turn, (at, _, number) in enumerate(marks)}
