"""Read torch_npu's trace_view.json.

It is a Chrome trace in which a process's name says what its events are, and arrows join operators to their kernels.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec

from profiler.common.errors import ProfilerError
from profiler.storage import file_systems
from profiler.storage.layout import rank_in_name
from profiler.trace import classify
from profiler.trace.formats import OnBytesRead
from profiler.trace.formats.chrome.source import Converted, KinetoEvent, label, timed
from profiler.trace.formats.chrome.stream import open_trace

# Ascend's own figures count only these tasks as computing. Copies and waits on a stream are free time there.
_is_computing = re.compile(r"AI_?(CORE|CPU|VEC)|MIX|DSA|FFTS", re.IGNORECASE).search
_is_part_of_a_collective = re.compile(r"hcom_|hccl|\w+AicpuKernel", re.IGNORECASE).match
_COLLECTIVE = re.compile(r"(?:hcom_?)?([a-z]+?)(?:AicpuKernel)?(?:_+(\d+)(?:_\d+)*)?_*", re.IGNORECASE)
_TYPES = {"FP32": "Float", "FP16": "Half", "BFP16": "BFloat16", "FP64": "Double", "INT8": "Char", "UINT8": "Byte"}
_COMMUNICATION = ("HCCL", "Communication")
# These processes hold what the others' events already say, or counters.
_DERIVED = re.compile(r"Overlap Analysis|AI Core Freq|HBM|LLC|NPU MEM|QoS|Acc PMU|Stars|HCCS|PCIe|RoCE|NIC|SIO").match
_MIN_BLOCKING_NS = 100_000
_LATEST_US = 10**16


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
        is_timed = self.ts is not None and self.ts.is_finite() and 0 < self.ts < _LATEST_US and 0 <= self.dur < 1e12
        return int(self.ts * 1000) if is_timed and self.ts else None


_decode = msgspec.json.Decoder(list[_Event], strict=False).decode


class _Layout:
    """What a first reading finds. Names and arrows come after the events that they belong to."""

    def __init__(self, batches: Iterator[list[_Event]]) -> None:
        self.processes: dict[Any, str] = {}
        self.threads: dict[tuple[Any, Any], str] = {}
        self.host_process: Any = None
        self.base_ns = 0
        begins, ends = dict[Any, tuple[Any, Any, int]](), dict[Any, tuple[Any, Any, int]]()
        for event in (event for batch in batches for event in batch):
            start, name = event.start_ns, str((event.args or {}).get("name"))
            if event.name == "process_name":
                self.processes[event.pid] = name
            elif event.name == "thread_name":
                self.threads[event.pid, event.tid] = name
            elif start and event.cat == "async_npu":
                (begins if event.ph == "s" else ends)[event.id] = (event.pid, event.tid, start)
            elif start and event.ph == "X":
                self.base_ns = self.base_ns or (start // 10**9 - 3600) * 10**9
                self.host_process = event.pid if event.cat == "cpu_op" else self.host_process
        self.launches = {begin: number for number, begin in enumerate(dict.fromkeys(begins.values()), 1)}
        self.launch_of = {end: self.launches[begins[arrow]] for arrow, end in ends.items() if arrow in begins}


@contextlib.contextmanager
def open_ascend(path: str, progress: OnBytesRead | None = None) -> Iterator[Converted]:
    with open_trace(path) as stream:
        layout = _Layout(stream.batches(_decode))
    if not layout.processes:
        raise ProfilerError(
            f"{path}: It does not say which events are the device's, as torch_npu does near its end. Copy it again."
        )
    metadata = {"baseTimeNanoseconds": layout.base_ns, "hostQueuesLaunches": True, "distributedInfo": _rank(path)}
    metadata["deviceProperties"] = [{"name": "Ascend NPU"}]
    with open_trace(path, progress) as stream:
        yield Converted(_events(stream.batches(_decode), layout), metadata, stream.damage)


def _rank(path: str) -> dict[str, int]:
    """The name of a file beside the output folder has it, or else that of the folder above."""
    above = os.path.dirname(os.path.dirname(path))
    found = (re.fullmatch(r"profiler_info_(\d{1,7})\.json(\.\w+)?", name) for name in file_systems.list_names(above))
    rank = next((int(name[1]) for name in found if name), rank_in_name(above))
    return {} if rank is None else {"rank": rank}


def _events(batches: Iterator[list[_Event]], layout: _Layout) -> Iterator[KinetoEvent]:
    for (process, thread, start), number in layout.launches.items():
        yield timed("runtime", "launch", (process, thread), start - layout.base_ns, 1, correlation=number)
    for process, name in layout.processes.items():
        if name in ("Python", "Ascend Hardware", *_COMMUNICATION):
            yield label(process, name)
    for event in (event for batch in batches for event in batch):
        if event.ph == "X" and (began := event.start_ns):
            yield from _converted(event, began, layout)


def _converted(event: _Event, start: int, layout: _Layout) -> Iterator[KinetoEvent]:
    process, lane, args = layout.processes.get(event.pid, ""), (event.pid, event.tid), event.args or {}
    times = (start - layout.base_ns, round(event.dur * 1e3))
    link = {"correlation": layout.launch_of.get((*lane, start), -1)}
    if event.cat in ("cpu_op", "python_function", "user_annotation"):
        said: dict[str, Any] = {"Input Dims": _shapes(args["Input Dims"])} if args.get("Input Dims") else {}
        if type(sequence := args.get("Sequence number")) is int:
            said["Sequence number"] = sequence
        yield timed(event.cat, event.name, lane, *times, **said)
        # Level 0 has no calls of the runtime, and this is where the host waits for the device.
        if event.name == "aten::_local_scalar_dense" and times[1] >= _MIN_BLOCKING_NS:
            yield timed("runtime", "synchronize", lane, times[0] + 1, times[1] - 2)
    elif process == "Ascend Hardware":
        if _is_computing(str(args.get("Task Type"))) and not _is_part_of_a_collective(event.name):
            yield timed("kernel", event.name, lane, *times, **link)
    elif process in _COMMUNICATION:
        # Its other threads hold each collective's parts.
        if "Communication" in layout.threads.get(lane, "") or event.name.startswith("hcom_"):
            said = _said(event.name, args)
            yield timed("kernel", f"hcom_{said['Collective name']}", lane, *times, **link, **said)
    elif process == "CANN":
        if "Synchronize" in event.name and "@" in event.name:
            yield timed("runtime", f"synchronize ({event.name})", (layout.host_process, event.tid), *times)
    elif event.cat == "GC":
        yield timed(classify.GC_CATEGORY, "Garbage collection", lane, *times)
    elif event.cat not in ("enqueue", "dequeue") and not _DERIVED(process):
        yield timed(f"{process or event.cat} of Ascend", event.name, lane, *times)


def _shapes(text: Any) -> list[list[int]]:
    return [[int(size) for size in re.findall(r"\d{1,15}", one)] for one in str(text).split(";")]


def _said(name: str, args: dict[str, Any]) -> dict[str, Any]:
    """`hcom_allReduce__868_2_1` is a call in the group whose hash ends in 868."""
    found, dtype = _COLLECTIVE.fullmatch(name), str(args.get("data_type"))
    return {
        "Collective name": found[1] if found else name,
        "Process Group Name": (found and found[2]) or "",
        "In msg nelems": args.get("count"),
        "dtype": _TYPES.get(dtype, dtype),
    }
