"""What held a device's memory at its peak, or when it ran out, from a snapshot of torch's allocator."""

import os
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from profiler.analysis.loading.frames import lines_in
from profiler.analysis.loading.stored import unreadable
from profiler.analysis.summary import Breakdown, CaptureSummary, Finding, Holder, Memory, RankSummary
from profiler.analysis.wording import size
from profiler.errors import ProfilerError, describe
from profiler.store.layout import rank_in_name
from profiler.store.places import printable
from profiler.store.plain_data import read_plain_data
from profiler.user_code import name_line, own_line

MOST_ENTRIES = 20_000_000
_HOLDERS, _TIMELINE_POINTS = 40, 400
_NO_STACK = "(no stack was recorded)"
_RESERVES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_UNUSED_SHARE = 0.25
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


@dataclass
class _Device:
    memory: Memory
    failure: _Action | None
    allocated: int
    """This and `reserved` are at the failure, or else at the peak."""
    reserved: int
    is_expandable: bool
    at_the_end: str


def summarise_snapshot(path: str, folder: str) -> CaptureSummary:
    name = printable(folder if os.path.basename(path) == folder else f"{folder}/{os.path.basename(path)}")
    try:
        snapshot = _read(path)
    except (ProfilerError, OSError, MemoryError) as error:
        bad = unreadable(path, f"{path}: {describe(error)}")
        return CaptureSummary(name, [], [], [], [bad], [bad.error], verdict="The snapshot could not be read.")
    histories = dict(enumerate(snapshot.device_traces))
    numbers = {segment.device for segment in snapshot.segments} | {at for at in histories if histories[at]}
    devices = [
        _device(number, [one for one in snapshot.segments if one.device == number], histories.get(number, []))
        for number in sorted(numbers)[:64]
    ]
    devices.sort(key=lambda device: (device.failure is None, -device.allocated))
    rank = RankSummary(rank=rank_in_name(path), trace=printable(path), breakdown=Breakdown())
    rank.memory = [device.memory for device in devices]
    if not devices:
        return CaptureSummary(name, [rank], [], verdict="The allocator held no memory, and has no history.")
    first, holders = devices[0], devices[0].memory.holders
    held = [
        f"{size(holder.bytes)} {f'was allocated at {holder.where}' if holder.where else 'has no stack'}."
        for holder in holders[:5]
    ]
    state = f"{size(first.allocated)} was allocated and {size(first.reserved)} reserved on {first.memory.device}"
    warnings = []
    if not any(holder.where for holder in holders):
        warnings = ["It has no stacks. Call torch.cuda.memory._record_memory_history() first, or use memory_profile."]
    if first.allocated > first.reserved:
        warnings.append("Its history has more allocated than was reserved, so the peak is in doubt.")
    if first.failure:
        lines = lines_in(first.failure.frames)
        where = name_line(*own_line(lines)) if lines else None
        verdict = (
            f"Memory ran out on a request for {size(first.failure.size)}{f' at {where}' * bool(where)}, when {state}."
        )
        finding = Finding("out_of_memory", [rank.number], 0.0, verdict, _remedy(first), held, where=where)
        return CaptureSummary(name, [rank], [finding], warnings=warnings, verdict=verdict, notes=[first.at_the_end])
    verdict = f"At the {'peak' if first.memory.timeline else 'snapshot'}, {state}."
    return CaptureSummary(
        name, [rank], [], warnings=warnings, verdict=verdict, notes=[*held, first.at_the_end, _remedy(first)]
    )


def _read(path: str) -> _Snapshot:
    data = read_plain_data(path)
    try:
        lists = [*data.get("device_traces", ()), *(segment.get("blocks", ()) for segment in data["segments"])]
        if sum(map(len, lists)) > MOST_ENTRIES:
            raise ProfilerError(f"It has more than the limit of {MOST_ENTRIES:,} entries. Record with max_entries.")
        return msgspec.convert(data, _Snapshot, strict=False)
    except (msgspec.ValidationError, AttributeError, LookupError, TypeError, UnicodeError) as error:
        raise ProfilerError(f"It is no allocator snapshot ({error}). Give one from _dump_snapshot().") from None


def _device(number: int, segments: list[_Segment], history: list[_Action]) -> _Device:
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
    lines = lines_in(history[moment - 1].frames) if moment else []
    memory = Memory(
        device=f"device {number}",
        peak_bytes=allocated[moment],
        peak_reserved_bytes=max(reserved),
        peak_at_us=times[moment],
        peak_operator=name_line(*own_line(lines)) if lines else _NO_STACK,
        holders=holders,
        bytes_after_step=[],
        timeline=[(times[at], allocated[at]) for at in points],
    )
    at_the_end = (
        f"When the snapshot was taken, {size(allocated_now)} was allocated ({allocated_now:,} bytes) and "
        f"{size(reserved_now)} reserved ({reserved_now:,} bytes). Its history has {len(history):,} entries."
    )
    failure, is_expandable = history[moment - 1] if failures else None, any(one.is_expandable for one in segments)
    return _Device(memory, failure, allocated[moment], reserved[moment], is_expandable, at_the_end)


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
    held = Counter[tuple[str, str | None]]()
    for one in alive.values():
        lines = lines_in(one.frames)
        held[(lines[-1][2], name_line(*own_line(lines))) if lines else (_NO_STACK, None)] += one.size
    held[_NO_STACK, None] += max(total - held.total(), 0)
    by_line, function = Counter[str | None](), {where: name for (name, where), _ in reversed(held.most_common())}
    for (_, where), count in held.items():
        by_line[where] += count
    return [Holder(function[where], count, None, where) for where, count in by_line.most_common(_HOLDERS) if count]


def _remedy(device: _Device) -> str:
    unused, failure = device.reserved - device.allocated, device.failure
    is_scattered = (
        unused + failure.device_free >= failure.size and unused > 0
        if failure
        else unused > _UNUSED_SHARE * device.reserved
    )
    if is_scattered and not device.is_expandable:
        return (
            f"{size(unused)} was reserved but not in use{', in pieces too small for the request' * bool(failure)}. Set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and keep tensors' sizes the same from step to step."
        )
    return (
        "To need less, shrink the largest holders: a smaller batch or activation checkpointing for activations, a "
        "16-bit type or sharding for weights and the optimizer's state, and detach() for what outlives its step."
    )
