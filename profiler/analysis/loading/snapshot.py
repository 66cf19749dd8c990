"""What held a device's memory at its peak, or when it ran out, from a snapshot of torch's allocator."""

import os
from collections import Counter
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from profiler.analysis.loading.stored import unreadable
from profiler.analysis.memory_notes import MemoryAtPeak, describe_snapshot
from profiler.analysis.rank_summary import PARTS, Breakdown, Holder, Memory, MemoryBudget, Place, RankSummary
from profiler.analysis.summary import CaptureSummary
from profiler.analysis.thresholds import UNUSED_RESERVE
from profiler.common.errors import ProfilerError, describe
from profiler.common.stacks import (
    Location,
    Stack,
    backward_node_in,
    innermost_user_frame,
    name_line,
    path_in_torch,
    python_frames_in,
)
from profiler.common.units import printable
from profiler.storage.file_kinds import read_plain_data
from profiler.storage.layout import rank_in_name

MAX_ENTRIES = 20_000_000
_HOLDERS, _TIMELINE_POINTS = 40, 400
_NO_STACK = "(no stack was recorded)"
_RESERVES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class _Block(msgspec.Struct, gc=False):
    size: _Count
    state: str
    address: int | None = None
    frames: Any = None


class _Segment(msgspec.Struct):
    total_size: _Count
    allocated_size: _Count
    address: int = 0
    device: int = 0
    is_expandable: bool = False
    blocks: list[_Block] = []


class _Action(msgspec.Struct, gc=False):
    action: str
    size: _Count = 0
    addr: int = 0
    time_us: _Count = 0
    device_free: _Count = 0
    frames: Any = None


class _Snapshot(msgspec.Struct):
    segments: list[_Segment]
    device_traces: list[list[_Action]] = []


def summarise_snapshot(path: str, folder: str) -> CaptureSummary:
    name = printable(folder if os.path.basename(path) == folder else f"{folder}/{os.path.basename(path)}")
    try:
        snapshot = _read(path)
    except (ProfilerError, OSError, MemoryError) as error:
        bad = unreadable(path, f"{path}: {describe(error)}")
        return CaptureSummary(
            name=name, verdict="The snapshot could not be read.", warnings=[bad.error], unreadable=[bad], ranks=[]
        )
    histories = dict(enumerate(snapshot.device_traces))
    numbers = {segment.device for segment in snapshot.segments} | {at for at in histories if histories[at]}
    devices = [
        _device(number, [one for one in snapshot.segments if one.device == number], histories.get(number, []))
        for number in sorted(numbers)[:64]
    ]
    devices.sort(key=lambda device: (device.failed_bytes is None, -device.allocated))
    rank = RankSummary(rank=rank_in_name(path), trace=printable(path), breakdown=Breakdown())
    rank.memory = [device.memory for device in devices]
    rank.memory_budget, *rank.other_memory_budgets = [device.budget for device in devices] or [
        MemoryBudget(device="device 0")
    ]
    return describe_snapshot(name, rank, devices[0] if devices else None)


def _read(path: str) -> _Snapshot:
    data = read_plain_data(path)
    try:
        lists = [*data.get("device_traces", ()), *(segment.get("blocks", ()) for segment in data["segments"])]
        if sum(map(len, lists)) > MAX_ENTRIES:
            raise ProfilerError(f"It has more than the limit of {MAX_ENTRIES:,} entries. Record with max_entries.")
        return msgspec.convert(data, _Snapshot, strict=False)
    except (msgspec.ValidationError, AttributeError, LookupError, TypeError, UnicodeError) as error:
        raise ProfilerError(f"It is no allocator snapshot ({error}). Give one from _dump_snapshot().") from None


def _device(number: int, segments: list[_Segment], history: list[_Action]) -> MemoryAtPeak:
    """The segments are the state at the end, and the history leads up to it."""
    frees = "free_requested" if any(one.action == "free_requested" for one in history) else "free_completed"
    allocated_now, reserved_now = (
        sum(getattr(one, key) for one in segments) for key in ("allocated_size", "total_size")
    )
    allocated = _levels([one.size * {"alloc": 1, frees: -1}.get(one.action, 0) for one in history], allocated_now)
    reserved = _levels([one.size * _RESERVES.get(one.action, 0) for one in history], reserved_now)
    failures = [at for at, one in enumerate(history, 1) if one.action == "oom"]
    moment = failures[-1] if failures else allocated.index(max(allocated))
    holders, began = _holders(segments, history, moment, frees, allocated[moment]), history[0].time_us if history else 0
    times = [0.0, *(float(max(one.time_us - began, 0) if began else at) for at, one in enumerate(history))]
    points = sorted({*range(0, len(times), len(times) // _TIMELINE_POINTS + 1), moment}) if history else []
    frames = history[moment - 1].frames if moment else None
    lines, node = python_frames_in(frames), backward_node_in(frames)
    memory = Memory(
        device=f"device {number}",
        peak_bytes=allocated[moment],
        peak_reserved_bytes=max(reserved),
        peak_at_us=times[moment],
        peak_operator=name_line(innermost_user_frame(lines)) if lines else node or _NO_STACK,
        holders=holders[:_HOLDERS],
        bytes_after_step=[],
        timeline=[(times[at], allocated[at]) for at in points],
    )
    failure, unused = history[moment - 1] if failures else None, reserved[moment] - allocated[moment]
    would_fit = failure and unused > 0 and unused + failure.device_free >= failure.size
    is_fragmented = bool(would_fit) if failure else unused > UNUSED_RESERVE * reserved[moment]
    budget = MemoryBudget(device=memory.device, peak_bytes=allocated[moment], reserved_bytes=reserved[moment])
    for part in PARTS:
        setattr(budget, f"{part}_bytes", sum(one.bytes for one in holders if one.part == part) or None)
    return MemoryAtPeak(
        memory=memory,
        budget=budget,
        allocated=allocated[moment],
        reserved=reserved[moment],
        failed_bytes=failure.size if failure else None,
        failed_at=Place.of_line(memory.peak_operator, innermost_user_frame(lines) if lines else None)
        if failure and (lines or node)
        else None,
        is_fragmented=is_fragmented and not any(one.is_expandable for one in segments),
        allocated_at_end=allocated_now,
        reserved_at_end=reserved_now,
        entries=len(history),
    )


def _levels(changes: list[int], final: int) -> list[int]:
    """Before the first change, and after each."""
    return list(accumulate(changes, initial=max(final - sum(changes), 0)))


def _holders(segments: list[_Segment], history: list[_Action], moment: int, frees: str, total: int) -> list[Holder]:
    alive: dict[int, _Action | _Block] = {}
    for segment in segments:
        offsets = accumulate((block.size for block in segment.blocks), initial=segment.address)
        for block, address in zip(segment.blocks, offsets, strict=False):
            if block.state == "active_allocated":
                alive[address if block.address is None else block.address] = block
    # Back to the start of the history, and then forward, so that each block has the stack that allocated it.
    for action in reversed(history):
        if action.action == "alloc":
            alive.pop(action.addr, None)
        elif action.action == frees:
            alive[action.addr] = _Block(action.size, "")
    for action in history[:moment]:
        if action.action == "alloc":
            alive[action.addr] = action
        elif action.action == frees:
            alive.pop(action.addr, None)
    gradients = _gradients(history, frees)
    held, functions = Counter[tuple[str | None, str | None, str]](), Counter[tuple[str | None, str]]()
    locations: dict[str | None, Location | None] = {}
    for one in alive.values():
        lines, node = python_frames_in(one.frames), backward_node_in(one.frames)
        where = name_line(innermost_user_frame(lines)) if lines else None
        locations.setdefault(where, innermost_user_frame(lines) if lines else None)
        held[where, node, "gradients" if id(one) in gradients else _part(lines, node)] += one.size
        functions[where, lines[-1].function if lines else _NO_STACK] += one.size
    held[None, None, "other"] += max(total - held.total(), 0)
    function = {None: _NO_STACK} | {where: name for (where, name), _ in reversed(functions.most_common())}
    return [
        Holder(node or function[where], count, None, where, part, locations.get(where))
        for (where, node, part), count in held.most_common()
        if count
    ]


def _part(lines: Stack, node: str | None) -> str:
    of_torch = {(path_in_torch(line.file), line.function) for line in lines}
    files = {file for file, _ in of_torch}
    if node:
        return "gradients" if node == "AccumulateGrad" else "activations"
    if any(file.startswith("optim/") and function == "_init_group" for file, function in of_torch):
        return "optimizer"
    if any(file.startswith("nn/modules/") and function in ("__init__", "_apply") for file, function in of_torch):
        return "weights"
    is_forward = "nn/functional.py" in files or any(line.function in ("forward", "_call_impl") for line in lines)
    return "activations" if is_forward and "/fsdp/" not in lines[-1].file else "other"


def _is_optimizers(file: str) -> bool:
    return path_in_torch(file).startswith("optim/")


def _gradients(history: list[_Action], frees: str) -> set[int]:
    """The ids of the allocations that a backward pass made and left behind."""
    found, of_pass = set[int](), dict[int, int]()
    for action in history:
        if action.action == frees:
            of_pass.pop(action.addr, None)
        elif action.action == "alloc" and backward_node_in(action.frames):
            of_pass[action.addr] = id(action)
        elif action.action == "alloc" and any(_is_optimizers(line.file) for line in python_frames_in(action.frames)):
            found.update(of_pass.values())
            of_pass = {}
    # Memory that ran out may have done so in the middle of a pass.
    return found if any(action.action == "oom" for action in history) else found | set(of_pass.values())
