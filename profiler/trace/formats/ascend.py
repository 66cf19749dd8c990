"""Read the trace_view.json that torch_npu writes for Ascend NPUs, and rewrite its events as Kineto's.

It is a Chrome trace in which a process's name says what its events are, and arrows join operators to their kernels.
The names and the arrows come after the events that they belong to, so the file is read twice.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import msgspec

from profiler.common.errors import ProfilerError
from profiler.storage import file_systems
from profiler.storage.layout import rank_in_name
from profiler.trace import classify
from profiler.trace.formats import OnBytesRead
from profiler.trace.formats.chrome.events import ConvertedEvents, KinetoEvent, process_label, timed_event
from profiler.trace.formats.chrome.stream import open_trace
from profiler.trace.table import Lane, LaneId

# The names of the trace's processes.
_PYTHON_PROCESS = "Python"
_DEVICE_PROCESS = "Ascend Hardware"
_RUNTIME_PROCESS = "CANN"
_COMMUNICATION_PROCESSES = ("HCCL", "Communication")
# These processes hold what the others' events already say, or counters.
_is_derived_process = re.compile(
    r"Overlap Analysis|AI Core Freq|HBM|LLC|NPU MEM|QoS|Acc PMU|Stars|HCCS|PCIe|RoCE|NIC|SIO"
).match

# Ascend's own figures count only these tasks as computing. Copies and waits on a stream are free time there.
_is_computing_task = re.compile(r"AI_?(CORE|CPU|VEC)|MIX|DSA|FFTS", re.IGNORECASE).search
_is_part_of_a_collective = re.compile(r"hcom_|hccl|\w+AicpuKernel", re.IGNORECASE).match
# `hcom_allReduce__868_2_1` is a call of `allReduce` in the group whose hash ends in 868.
_COLLECTIVE_NAME = re.compile(r"(?:hcom_?)?([a-z]+?)(?:AicpuKernel)?(?:_+(\d+)(?:_\d+)*)?_*", re.IGNORECASE)
_TORCH_DTYPES = {
    "FP32": "Float",
    "FP16": "Half",
    "BFP16": "BFloat16",
    "FP64": "Double",
    "INT8": "Char",
    "UINT8": "Byte",
}
_RANK_FILE = re.compile(r"profiler_info_(\d{1,7})\.json(\.\w+)?")

_MIN_BLOCKING_NS = 100_000
"""A read of a scalar that takes this long is taken to have waited for the NPU."""
_MAX_TIMESTAMP_US = 10**16
"""An event with a later time is damaged."""
_MAX_DURATION_US = 1e12
"""An event that lasts longer is damaged."""
_BASE_MARGIN_SECONDS = 3600
"""Times are counted from this long before the file's first event, since later events in it may have begun earlier."""

_Moment = tuple[LaneId, LaneId, int]
"""A process, a thread and a time in nanoseconds. An arrow begins and ends at one."""


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Decimal | None = None
    dur: float = 0.0
    id: int | str | None = None
    args: dict[str, Any] | None = None

    @property
    def start_ns(self) -> int | None:
        """The Unix time at which it began, or None if it has no plausible time."""
        if self.ts is None or not self.ts.is_finite():
            return None
        if 0 < self.ts < _MAX_TIMESTAMP_US and 0 <= self.dur < _MAX_DURATION_US:
            return int(self.ts * 1000)
        return None


_decode_events = msgspec.json.Decoder(list[_Event], strict=False).decode


@contextlib.contextmanager
def open_ascend(path: str, progress: OnBytesRead | None = None) -> Iterator[ConvertedEvents]:
    """Open a trace_view.json. Raises ProfilerError if it lacks the names of its processes."""
    with open_trace(path) as stream:
        layout = _Layout(itertools.chain.from_iterable(stream.batches(_decode_events)))
    if not layout.process_names:
        raise ProfilerError(
            f"{path}: It does not say which events are the device's, as torch_npu does near its end. Copy it again."
        )
    rank = _find_rank(path)
    metadata = {
        "baseTimeNanoseconds": layout.base_ns,
        "hostQueuesLaunches": True,
        "distributedInfo": {} if rank is None else {"rank": rank},
        "deviceProperties": [{"name": "Ascend NPU"}],
    }
    with open_trace(path, progress) as stream:
        events = itertools.chain.from_iterable(stream.batches(_decode_events))
        yield ConvertedEvents(_convert_all(events, layout), metadata, stream.damage)


class _Layout:
    """What the first reading finds: the names of processes and threads, and which launch each kernel came from."""

    def __init__(self, events: Iterable[_Event]) -> None:
        self.process_names: dict[LaneId, str] = {}
        self.thread_names: dict[Lane, str] = {}
        self.host_process: LaneId = None
        self.base_ns = 0
        arrow_begins: dict[int | str | None, _Moment] = {}
        arrow_ends: dict[int | str | None, _Moment] = {}
        for event in events:
            start_ns = event.start_ns
            if event.name == "process_name":
                self.process_names[event.pid] = _name_argument(event)
            elif event.name == "thread_name":
                self.thread_names[event.pid, event.tid] = _name_argument(event)
            elif start_ns and event.cat == "async_npu":
                arrow_points = arrow_begins if event.ph == "s" else arrow_ends
                arrow_points[event.id] = (event.pid, event.tid, start_ns)
            elif start_ns and event.ph == "X":
                if not self.base_ns:
                    self.base_ns = (start_ns // 10**9 - _BASE_MARGIN_SECONDS) * 10**9
                if event.cat == "cpu_op":
                    self.host_process = event.pid

        # Arrows that begin at the same moment are one launch.
        launches = dict.fromkeys(arrow_begins.values())
        self.correlation_of_launch = {launch: number for number, launch in enumerate(launches, 1)}
        self.correlation_of_kernel: dict[_Moment, int] = {}
        for arrow, kernel in arrow_ends.items():
            if arrow in arrow_begins:
                self.correlation_of_kernel[kernel] = self.correlation_of_launch[arrow_begins[arrow]]


def _name_argument(event: _Event) -> str:
    return str((event.args or {}).get("name"))


def _find_rank(path: str) -> int | None:
    """Return the rank from the name of a file beside the output folder, or else from that of the folder above."""
    folder_above = os.path.dirname(os.path.dirname(path))
    for name in file_systems.list_names(folder_above):
        if rank_file := _RANK_FILE.fullmatch(name):
            return int(rank_file[1])
    return rank_in_name(folder_above)


def _convert_all(events: Iterable[_Event], layout: _Layout) -> Iterator[KinetoEvent]:
    # The trace has no launches, so one that lasts a nanosecond is made up where each arrow begins.
    for (process, thread, launch_ns), correlation in layout.correlation_of_launch.items():
        yield timed_event(
            "runtime", "launch", (process, thread), launch_ns - layout.base_ns, 1, correlation=correlation
        )
    for process, name in layout.process_names.items():
        if name in (_PYTHON_PROCESS, _DEVICE_PROCESS, *_COMMUNICATION_PROCESSES):
            yield process_label(process, name)
    for event in events:
        if event.ph != "X":
            continue
        if unix_start_ns := event.start_ns:
            yield from _convert(event, unix_start_ns, layout)


def _convert(event: _Event, unix_start_ns: int, layout: _Layout) -> Iterator[KinetoEvent]:
    """Yield the events that stand for this one in a trace of Kineto's. There may be none."""
    process_name = layout.process_names.get(event.pid, "")
    lane = (event.pid, event.tid)
    args = event.args or {}
    start_ns = unix_start_ns - layout.base_ns
    duration_ns = round(event.dur * 1e3)
    correlation = layout.correlation_of_kernel.get((event.pid, event.tid, unix_start_ns), -1)

    if event.cat in ("cpu_op", "python_function", "user_annotation"):
        yield timed_event(event.cat, event.name, lane, start_ns, duration_ns, **_operator_arguments(args))
        # The profiler's level 0 has no calls of the runtime, and this is where the host waits for the NPU.
        if event.name == "aten::_local_scalar_dense" and duration_ns >= _MIN_BLOCKING_NS:
            # It is a nanosecond shorter at each end, so that it nests inside the operator.
            yield timed_event("runtime", "synchronize", lane, start_ns + 1, duration_ns - 2)
    elif process_name == _DEVICE_PROCESS:
        if _is_computing_task(str(args.get("Task Type"))) and not _is_part_of_a_collective(event.name):
            yield timed_event("kernel", event.name, lane, start_ns, duration_ns, correlation=correlation)
    elif process_name in _COMMUNICATION_PROCESSES:
        # The process's other threads hold the parts of each collective.
        if "Communication" in layout.thread_names.get(lane, "") or event.name.startswith("hcom_"):
            arguments = _collective_arguments(event.name, args)
            name = f"hcom_{arguments['Collective name']}"
            yield timed_event("kernel", name, lane, start_ns, duration_ns, correlation=correlation, **arguments)
    elif process_name == _RUNTIME_PROCESS:
        if "Synchronize" in event.name and "@" in event.name:
            host_lane = (layout.host_process, event.tid)
            yield timed_event("runtime", f"synchronize ({event.name})", host_lane, start_ns, duration_ns)
    elif event.cat == "GC":
        yield timed_event(classify.GC_CATEGORY, "Garbage collection", lane, start_ns, duration_ns)
    elif event.cat not in ("enqueue", "dequeue") and not _is_derived_process(process_name):
        # The table's reader does not know this category, and so warns that the event was left out.
        yield timed_event(f"{process_name or event.cat} of Ascend", event.name, lane, start_ns, duration_ns)


def _operator_arguments(args: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if args.get("Input Dims"):
        arguments["Input Dims"] = _parse_shapes(str(args["Input Dims"]))
    sequence_number = args.get("Sequence number")
    if type(sequence_number) is int:
        arguments["Sequence number"] = sequence_number
    return arguments


def _parse_shapes(text: str) -> list[list[int]]:
    """Return `[[2, 3], [3]]` for `2,3;3`."""
    shapes = []
    for shape in text.split(";"):
        shapes.append([int(size) for size in re.findall(r"\d{1,15}", shape)])
    return shapes


def _collective_arguments(name: str, args: dict[str, Any]) -> dict[str, Any]:
    collective = name
    group = ""
    if name_parts := _COLLECTIVE_NAME.fullmatch(name):
        collective = name_parts[1]
        group = name_parts[2] or ""
    dtype = str(args.get("data_type"))
    return {
        "Collective name": collective,
        "Process Group Name": group,
        "In msg nelems": args.get("count"),
        "dtype": _TORCH_DTYPES.get(dtype, dtype),
    }
