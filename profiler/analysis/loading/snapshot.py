"""Find what held a GPU's memory at its peak, or when it ran out, from a snapshot of torch's allocator.

A snapshot is what `torch.cuda.memory._dump_snapshot()` writes. Its segments are the state at the end, and its history
has the actions that led up to that. A moment in the history is given as the number of actions that have happened.
"""

import os
from collections import Counter
from itertools import accumulate
from typing import Annotated, Any, Literal

import msgspec

from profiler.analysis.loading.stored import unreadable
from profiler.analysis.memory_notes import MemoryAtPeak, describe_snapshot
from profiler.analysis.rank_summary import (
    PARTS,
    Breakdown,
    Holder,
    Memory,
    MemoryBudget,
    MemoryPart,
    Place,
    RankSummary,
)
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
"""A snapshot with more actions and blocks is refused."""
# These bound the size of the summary.
_MAX_DEVICES = 64
_MAX_HOLDERS = 40
_TIMELINE_POINTS = 400

_NO_STACK = "(no stack was recorded)"
_SIGN_OF_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
"""For each action that changes the reserved memory, whether it adds its size or takes it away."""

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_FreeAction = Literal["free_requested", "free_completed"]


# These structs declare what we read of a snapshot, under torch's names. Frames are only checked where they are used.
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
    """For an `oom`, the bytes that the driver still had."""
    frames: Any = None


class _Snapshot(msgspec.Struct):
    segments: list[_Segment]
    device_traces: list[list[_Action]] = []
    """The history of each device."""


def summarise_snapshot(path: str, folder: str) -> CaptureSummary:
    """Return a snapshot as a capture of one rank that has only memory. `folder` is the name of the folder it is in."""
    file_name = os.path.basename(path)
    name = printable(folder if file_name == folder else f"{folder}/{file_name}")
    try:
        snapshot = _read_snapshot(path)
    except (ProfilerError, OSError, MemoryError) as error:
        file = unreadable(path, f"{path}: {describe(error)}")
        return CaptureSummary(
            name=name, verdict="The snapshot could not be read.", warnings=[file.error], unreadable=[file], ranks=[]
        )

    devices = _summarise_devices(snapshot)
    rank = RankSummary(rank=rank_in_name(path), trace=printable(path), breakdown=Breakdown())
    if not devices:
        rank.memory_budget = MemoryBudget(device="device 0")
        return describe_snapshot(name, rank, None)
    rank.memory = [device.memory for device in devices]
    rank.memory_budget = devices[0].budget
    rank.other_memory_budgets = [device.budget for device in devices[1:]]
    return describe_snapshot(name, rank, devices[0])


def _read_snapshot(path: str) -> _Snapshot:
    data = read_plain_data(path)
    try:
        histories = list(data.get("device_traces", ()))
        block_lists = [segment.get("blocks", ()) for segment in data["segments"]]
        if sum(map(len, histories + block_lists)) > MAX_ENTRIES:
            raise ProfilerError(f"It has more than the limit of {MAX_ENTRIES:,} entries. Record with max_entries.")
        return msgspec.convert(data, _Snapshot, strict=False)
    except (msgspec.ValidationError, AttributeError, LookupError, TypeError, UnicodeError) as error:
        raise ProfilerError(f"It is no allocator snapshot ({error}). Give one from _dump_snapshot().") from None


def _summarise_devices(snapshot: _Snapshot) -> list[MemoryAtPeak]:
    """Return the devices that were used. Those that ran out of memory come first, and then the fullest."""
    histories = {number: history for number, history in enumerate(snapshot.device_traces) if history}
    numbers = {segment.device for segment in snapshot.segments} | set(histories)
    devices = []
    for number in sorted(numbers)[:_MAX_DEVICES]:
        segments = [segment for segment in snapshot.segments if segment.device == number]
        devices.append(_summarise_device(number, segments, histories.get(number, [])))
    return sorted(devices, key=lambda device: (device.failed_bytes is None, -device.allocated))


def _summarise_device(number: int, segments: list[_Segment], history: list[_Action]) -> MemoryAtPeak:
    """Return one device's memory when it last ran out, or else at its peak."""
    free_action = _free_action_in(history)
    allocated_at_end = sum(segment.allocated_size for segment in segments)
    reserved_at_end = sum(segment.total_size for segment in segments)
    allocated = _bytes_at_each_moment(history, {"alloc": 1, free_action: -1}, allocated_at_end)
    reserved = _bytes_at_each_moment(history, _SIGN_OF_RESERVING, reserved_at_end)

    failure_moments = [moment for moment, action in enumerate(history, 1) if action.action == "oom"]
    if failure_moments:
        peak = failure_moments[-1]
        failure = history[peak - 1]
    else:
        peak = allocated.index(max(allocated))
        failure = None

    frames = history[peak - 1].frames if peak else None
    stack = python_frames_in(frames)
    location = innermost_user_frame(stack) if stack else None
    where = name_line(location) if location else backward_node_in(frames)

    holders = _holders_at(peak, segments, history, free_action, allocated[peak])
    times_us = _time_of_each_moment(history)
    memory = Memory(
        device=f"device {number}",
        peak_bytes=allocated[peak],
        peak_reserved_bytes=max(reserved),
        peak_at_us=times_us[peak],
        peak_operator=where or _NO_STACK,
        holders=holders[:_MAX_HOLDERS],
        bytes_after_step=[],
        timeline=[(times_us[moment], allocated[moment]) for moment in _timeline_moments(len(history), peak)],
    )
    budget = MemoryBudget(device=memory.device, peak_bytes=allocated[peak], reserved_bytes=reserved[peak])
    for part in PARTS:
        part_bytes = sum(holder.bytes for holder in holders if holder.part == part)
        setattr(budget, f"{part}_bytes", part_bytes or None)
    return MemoryAtPeak(
        memory=memory,
        budget=budget,
        allocated=allocated[peak],
        reserved=reserved[peak],
        failed_bytes=failure.size if failure else None,
        failed_at=Place.of_line(where, location) if failure else None,
        is_fragmented=_is_fragmented(segments, allocated[peak], reserved[peak], failure),
        allocated_at_end=allocated_at_end,
        reserved_at_end=reserved_at_end,
        entries=len(history),
    )


def _free_action_in(history: list[_Action]) -> _FreeAction:
    """Return the action that counts as freeing a block. A history can have both for each block."""
    if any(action.action == "free_requested" for action in history):
        return "free_requested"
    return "free_completed"


def _bytes_at_each_moment(history: list[_Action], sign_of_action: dict[str, int], bytes_at_end: int) -> list[int]:
    """Return the bytes before the first action and after each. The history may begin late, so its end is the anchor."""
    changes = [action.size * sign_of_action.get(action.action, 0) for action in history]
    return list(accumulate(changes, initial=max(bytes_at_end - sum(changes), 0)))


def _time_of_each_moment(history: list[_Action]) -> list[float]:
    """Return the microseconds since the first action. In a history without times, an action's index stands in."""
    began_us = history[0].time_us if history else 0
    if not began_us:
        return [0.0, *map(float, range(len(history)))]
    return [0.0, *(float(max(action.time_us - began_us, 0)) for action in history)]


def _timeline_moments(action_count: int, peak: int) -> list[int]:
    """Return evenly spaced moments, with the peak among them."""
    if not action_count:
        return []
    moment_count = action_count + 1
    stride = moment_count // _TIMELINE_POINTS + 1
    return sorted({*range(0, moment_count, stride), peak})


def _is_fragmented(segments: list[_Segment], allocated: int, reserved: int, failure: _Action | None) -> bool:
    """Return whether the unused reserve is large or, after a failure, whether the request would have fitted with it."""
    if any(segment.is_expandable for segment in segments):
        return False
    unused = reserved - allocated
    if failure:
        return unused > 0 and unused + failure.device_free >= failure.size
    return unused > UNUSED_RESERVE * reserved


def _holders_at(
    moment: int, segments: list[_Segment], history: list[_Action], free_action: _FreeAction, total_bytes: int
) -> list[Holder]:
    """Return who allocated what was alive at a moment, largest first. What is left of `total_bytes` is `other`."""
    gradient_ids = _gradient_ids(history, free_action)
    bytes_by_holder = Counter[tuple[str | None, str | None, MemoryPart]]()
    bytes_by_function = Counter[tuple[str | None, str]]()
    locations: dict[str | None, Location | None] = {}
    for block in _alive_at(moment, segments, history, free_action):
        stack = python_frames_in(block.frames)
        node = backward_node_in(block.frames)
        location = innermost_user_frame(stack) if stack else None
        where = name_line(location) if location else None
        function = stack[-1].function if stack else _NO_STACK
        part: MemoryPart = "gradients" if id(block) in gradient_ids else _part_of(stack, node)
        locations.setdefault(where, location)
        bytes_by_holder[where, node, part] += block.size
        bytes_by_function[where, function] += block.size
    bytes_by_holder[None, None, "other"] += max(total_bytes - bytes_by_holder.total(), 0)

    # Outside autograd, a line's operator is the innermost function that allocated most for it.
    largest_function: dict[str | None, str] = {None: _NO_STACK}
    for (where, function), _ in bytes_by_function.most_common():
        largest_function.setdefault(where, function)

    holders = []
    for (where, node, part), size in bytes_by_holder.most_common():
        if size:
            operator = node or largest_function[where]
            holders.append(Holder(operator, size, where=where, part=part, location=locations.get(where)))
    return holders


def _alive_at(
    moment: int, segments: list[_Segment], history: list[_Action], free_action: _FreeAction
) -> list[_Action | _Block]:
    """Return the blocks that were allocated at a moment. One that the history allocated is given as that action."""
    alive: dict[int, _Action | _Block] = {}
    for segment in segments:
        next_address = segment.address
        for block in segment.blocks:
            address = next_address if block.address is None else block.address
            if block.state == "active_allocated":
                alive[address] = block
            next_address += block.size
    # Go back to the start of the history, and then forward, so that each block has the stack that allocated it.
    for action in reversed(history):
        if action.action == "alloc":
            alive.pop(action.addr, None)
        elif action.action == free_action:
            alive[action.addr] = _Block(action.size, state="")
    for action in history[:moment]:
        if action.action == "alloc":
            alive[action.addr] = action
        elif action.action == free_action:
            alive.pop(action.addr, None)
    return list(alive.values())


def _part_of(stack: Stack, node: str | None) -> MemoryPart:
    """Return what a block is for, going by the Python stack and the autograd node that allocated it."""
    if node:
        return "gradients" if node == "AccumulateGrad" else "activations"
    torch_calls = {(path_in_torch(frame.file), frame.function) for frame in stack}
    if any(file.startswith("optim/") and function == "_init_group" for file, function in torch_calls):
        return "optimizer"
    if any(file.startswith("nn/modules/") and function in ("__init__", "_apply") for file, function in torch_calls):
        return "weights"
    is_forward = any(
        file == "nn/functional.py" or function in ("forward", "_call_impl") for file, function in torch_calls
    )
    if is_forward and "/fsdp/" not in stack[-1].file:
        return "activations"
    return "other"


def _gradient_ids(history: list[_Action], free_action: _FreeAction) -> set[int]:
    """Return the `id()` of each allocation that a backward pass made and left behind."""
    gradient_ids: set[int] = set()
    open_pass: dict[int, int] = {}  # By address, what backward has allocated since the optimizer last did.
    for action in history:
        if action.action == free_action:
            open_pass.pop(action.addr, None)
        elif action.action == "alloc":
            if backward_node_in(action.frames):
                open_pass[action.addr] = id(action)
            elif _is_in_optimizer(python_frames_in(action.frames)):
                gradient_ids.update(open_pass.values())
                open_pass = {}
    # Memory that ran out may have done so in the middle of a pass.
    if not any(action.action == "oom" for action in history):
        gradient_ids.update(open_pass.values())
    return gradient_ids


def _is_in_optimizer(stack: Stack) -> bool:
    return any(path_in_torch(frame.file).startswith("optim/") for frame in stack)
