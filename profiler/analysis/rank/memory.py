"""Account for the memory of each device in one trace: its parts, who holds it, and what would lower its peak.

A device's memory events are first paired into blocks, and each block is given a part: weights, gradients, optimizer,
activations or other. The blocks are then added up into levels, which are the bytes of each part after each event. The
peak, its holders, the largest batch and the remedies are all read from those. The host counts as the device `cpu`.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.rank.code_times import Modules
from profiler.analysis.rank.device import total_device_bytes
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.locator import NOWHERE, Locator
from profiler.analysis.rank.nesting import Floats, on_axis
from profiler.analysis.rank.phases import optimizer_time
from profiler.analysis.rank.rank_trace import RankTrace
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import PARTS, Holder, Memory, MemoryBudget, MemoryFix, Remedy
from profiler.common.stacks import Location
from profiler.records.memory import HeldMemory, Tensors
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import Allocations, Ints, Mask

OUTSIDE_OPERATORS = "(outside any operator)"
BEFORE_CAPTURE = "(allocated before the capture)"

# Indexes into `PARTS`.
_WEIGHTS = 0
_GRADIENTS = 1
_OPTIMIZER = 2
_ACTIVATIONS = 3
_OTHER = 4
_MODEL_STATE = [_WEIGHTS, _GRADIENTS, _OPTIMIZER]

# In place of the event that allocated a block, this says that it was allocated before the capture.
_BEFORE = -1
_NEVER = np.iinfo(np.int64).max
# A GPU's caching allocator rounds each size up to a multiple of this.
_DEVICE_ROUNDING_BYTES = 512
# Autocast is taken to be on if the weights are less than this many times as large as their 16-bit copies together.
_MAX_WEIGHTS_TO_CASTS = 10

# A summary keeps this many devices, this many holders of each, and about this many points of each timeline.
_MAX_DEVICES = 64
_MAX_HOLDERS = 40
_TIMELINE_POINTS = 400
# To see a block outlive its step and the next, leaving out the first step, takes this many steps.
_MIN_STEPS_FOR_GROWTH = 3
# The moment of the peak is looked for at each of these multiples of the present batch.
_BATCH_MULTIPLES = (*np.geomspace(1 / 64, 4096, 55), 1)

# The share of activations that autocast leaves. Norms, softmax and the loss keep theirs in fp32.
_LEFT_IN_16_BITS = 0.6
# The share of an optimizer's state that is left in 8 bits.
_LEFT_IN_8_BITS = 0.26
# Mixed precision is a remedy if more than this share of the weights is in fp32.
_MIN_FP32_SHARE = 0.5
# Sharding is estimated for the job's ranks, and for at least this many.
_MIN_SHARDS = 2
# With sharding, two layers are gathered at a time, and one has its whole gradient.
_UNSHARDED_LAYERS = 3
# A tensor counts as one of a module's large ones if the largest is at most this many times its size.
_LARGE_TENSOR_RATIO = 64
# This matches the list and the index in the name of a module such as `model.layers.3.mlp`.
_MODULE_IN_A_LIST = re.compile(r"((?:[^.]+\.)*?)(\d+)(?=[. ]|$)")


@dataclass
class _Blocks:
    """The blocks of memory on one device. Each array but `events` has one entry for each block."""

    events: Ints
    """The device's events, as indexes into the trace's allocations."""
    allocated: Ints
    """The index in `events` of the block's allocation, or `_BEFORE`."""
    freed: Ints
    """The index in `events` of its release. For a block that outlives all events, it is their number."""
    size: Ints
    part: Ints
    in_optimizer: Mask
    """Whether the optimizer allocated it."""
    has_autocast: bool = False

    def level(self, is_chosen: Mask) -> Ints:
        """Return the bytes of the chosen blocks after each event."""
        length = len(self.events) + 1
        size = self.size[is_chosen]
        added = np.bincount(np.maximum(self.allocated[is_chosen], 0), size, length)
        removed = np.bincount(self.freed[is_chosen], size, length)
        return np.cumsum(added - removed)[:-1].astype(np.int64)

    def alive_after(self, event: int) -> Mask:
        return (self.allocated <= event) & (self.freed > event)

    def add_from_before(self, freed: Ints, size: Ints, part: Ints) -> None:
        """Add blocks that were allocated before the capture."""
        self.allocated = np.append(self.allocated, np.full(len(size), _BEFORE))
        self.freed = np.append(self.freed, freed)
        self.size = np.append(self.size, size)
        self.part = np.append(self.part, part)
        self.in_optimizer = np.append(self.in_optimizer, np.zeros(len(size), bool))


class MemoryAccount:
    """The memory of all devices in a trace."""

    def __init__(self, trace: RankTrace, windows: StepWindows, locator: Locator, modules: Modules) -> None:
        self._trace = trace
        self._windows = windows
        self._locator = locator
        self._modules = modules
        self._allocations = trace.table.allocations
        self.devices: list[Memory] = []
        """The devices that have memory events, the fullest first."""

        held_by_device = {held.device: held for held in trace.notes.held}
        budgets = {device: _budget_of_tensors(held, trace.has_backward) for device, held in held_by_device.items()}
        for index, device in enumerate(self._allocations.devices[:_MAX_DEVICES]):
            held = held_by_device.get(device) or HeldMemory(device=device, limit=self._limit_in_trace(device))
            memory, budget = self._account_for(held, np.flatnonzero(self._allocations.device == index))
            self.devices.append(memory)
            if budget:
                budgets[device] = budget
        self.devices.sort(key=lambda memory: -memory.peak_bytes)
        self.budgets = sorted(budgets.values(), key=_budget_order)
        """The fullest accelerator comes first, and the host last."""

    def _limit_in_trace(self, device: str) -> int | None:
        if device == "cpu":
            return None
        total = total_device_bytes(self._trace.table)
        return total if total and total > 0 else None

    def _account_for(self, held: HeldMemory, events: Ints) -> tuple[Memory, MemoryBudget | None]:
        """Return one device's memory and its budget. There is no budget if the events show only part of the memory."""
        trace = self._trace
        allocations = self._allocations
        # Without addresses, a release cannot be paired with its allocation.
        if not allocations.address[events].any():
            return self._describe(held.device, events, allocations.allocated[events], []), None

        is_host = held.device == "cpu"
        time = allocations.time[events]
        tensors = held.tensors or Tensors()
        blocks = _find_blocks(trace, self._windows, events, tensors, is_host)
        levels = _levels_by_part(blocks, allocations, is_host)
        total = levels.sum(0)
        memory = self._describe(held.device, events, total, self._holders_at(_latest_peak(total), blocks, levels))
        self._add_growth(memory, blocks, time, total)
        if is_host and not held.tensors:
            return memory, None

        budget = _budget_at_peak(held, levels, trace.notes.batch or None, trace.has_backward)
        budget = _with_limit(budget, held, total, memory.peak_reserved_bytes)
        for event in _timeline_events(time, total):
            budget.timeline.append((float(time[event] / 1e3), np.maximum(levels[:, event], 0).tolist()))
        activations = []
        if trace.has_backward:
            activations = self._activations_by_module(blocks, _latest_peak(levels[_ACTIVATIONS]))
        world_size = trace.table.meta("distributedInfo", "world_size", int) or 1
        budget.remedies = _find_remedies(levels, blocks, tensors, activations, world_size)
        return memory, budget

    def _describe(self, device: str, events: Ints, total: Ints, holders: list[Holder]) -> Memory:
        peak = _latest_peak(total)
        time = self._allocations.time[events]
        peak_operator = allocating_operators(self._trace, events[peak : peak + 1])[0]
        return Memory(
            device=device,
            peak_bytes=int(total[peak]),
            peak_reserved_bytes=int(self._allocations.reserved[events].max()),
            peak_at_us=float(time[peak] / 1e3),
            peak_operator=self._operator_name(peak_operator),
            holders=sorted(holders, key=lambda holder: -holder.bytes),
            bytes_after_step=[],
            timeline=[(float(time[event] / 1e3), int(total[event])) for event in _timeline_events(time, total)],
        )

    def _add_growth(self, memory: Memory, blocks: _Blocks, time: Ints, total: Ints) -> None:
        """Fill in the bytes after each step, and who allocated what outlived its step and the next."""
        last_events = np.searchsorted(time, self._windows.end[self._windows.complete], "right") - 1
        memory.bytes_after_step = total[last_events[last_events >= 0]].tolist()
        if len(last_events) >= _MIN_STEPS_FOR_GROWTH:
            is_from_a_middle_step = (blocks.allocated > last_events[0]) & (blocks.allocated <= last_events[-2])
            memory.kept = self._holders_of(blocks, is_from_a_middle_step & (blocks.freed == len(time)))

    def _holders_at(self, event: int, blocks: _Blocks, levels: Ints) -> list[Holder]:
        """Return the holders of all that is alive after an event, with what was there before the capture by part."""
        is_alive = blocks.alive_after(event)
        holders = self._holders_of(blocks, is_alive)
        captured_bytes = np.bincount(blocks.part, blocks.size * (is_alive & (blocks.allocated != _BEFORE)), len(PARTS))
        for part, size in zip(PARTS, levels[:, event] - captured_bytes, strict=True):
            if size > 0:
                holders.append(Holder(BEFORE_CAPTURE, int(size), part=part))
        return holders

    def _holders_of(self, blocks: _Blocks, is_chosen: Mask) -> list[Holder]:
        """Return the operator, module and line that allocated the chosen blocks during the capture, largest first."""
        host = self._trace.host
        chosen = np.flatnonzero(is_chosen & (blocks.allocated != _BEFORE))
        events = blocks.events[blocks.allocated[chosen]]
        positions = _positions(self._allocations, events)
        spots = self._locator.of_moments(self._allocations.time[events], self._allocations.lane[events])
        nodes = host.enclosing(positions)
        in_operator = np.append(host.kind == Kind.OPERATOR, False)[nodes]
        spots[in_operator] = self._locator.of_calls(nodes[in_operator])

        held_bytes = Counter[tuple[int, str | None, str | None, int]]()
        locations: dict[str | None, Location | None] = {}
        columns = (allocating_operators(self._trace, events), spots, blocks.size[chosen], blocks.part[chosen])
        for module, operator, spot, size, part in zip(
            self._modules.names_at(positions), *(column.tolist() for column in columns), strict=True
        ):
            where = None
            if spot != NOWHERE:
                where = self._locator.spots[spot].where
                locations.setdefault(where, self._locator.spots[spot].location)
            held_bytes[operator, module, where, part] += size
        return [
            Holder(self._operator_name(operator), size, module, where, PARTS[part], location=locations.get(where))
            for (operator, module, where, part), size in held_bytes.most_common(_MAX_HOLDERS)
        ]

    def _activations_by_module(self, blocks: _Blocks, event: int) -> list[tuple[str | None, int]]:
        """Return the module and the size of each activation that is alive after an event."""
        is_chosen = blocks.alive_after(event) & (blocks.part == _ACTIVATIONS) & (blocks.allocated != _BEFORE)
        modules = self._modules.names_at(_positions(self._allocations, blocks.events[blocks.allocated[is_chosen]]))
        return list(zip(modules, blocks.size[is_chosen].tolist(), strict=True))

    def _operator_name(self, name: int) -> str:
        return self._trace.table.names[name] if name >= 0 else OUTSIDE_OPERATORS


def allocating_operators(trace: RankTrace, events: Ints) -> Ints:
    """Return for each memory event the name's index of the operator that the program called, or -1 outside any.

    The innermost operator would nearly always be `aten::empty`.
    """
    host = trace.host
    innermost = host.enclosing(_positions(trace.table.allocations, events))
    top = host.nearest(innermost, host.mask_of(trace.top_operators))
    nodes = np.where(top >= 0, top, host.nearest(innermost, host.kind != Kind.RUNTIME))
    return np.append(host.name, -1)[nodes]


def _positions(allocations: Allocations, events: Ints) -> Ints:
    return on_axis(allocations.lane[events], allocations.time[events])


def _budget_order(budget: MemoryBudget) -> tuple[bool, int]:
    return budget.device == "cpu", -(budget.peak_bytes or budget.weights_bytes or 0)


# Blocks and their parts.


def _find_blocks(trace: RankTrace, windows: StepWindows, events: Ints, tensors: Tensors, is_host: bool) -> _Blocks:
    """Pair one device's allocations with their releases, and say what each block of memory is for."""
    allocations = trace.table.allocations
    blocks = _pair_events(allocations, events)
    _assign_parts_by_phase(trace, blocks, tensors, is_host)
    earlier_bytes = _assign_parts_by_address(blocks, allocations.address[events][blocks.allocated], tensors)
    first_gradient = blocks.allocated[blocks.part == _GRADIENTS].min(initial=len(events))
    is_one_later_step = len(windows.start) == 1 and windows.numbers not in ([], [0])
    if not is_host:
        _add_unpaired_releases(blocks, allocations.size[events], first_gradient)
    elif tensors.weights and is_one_later_step:
        _add_leftovers_of_previous_step(trace, blocks, first_gradient)
    blocks.add_from_before(np.full(len(PARTS), len(events)), earlier_bytes, np.arange(len(PARTS)))
    return blocks


def _pair_events(allocations: Allocations, events: Ints) -> _Blocks:
    """Return a block for each allocation, which the next event at its address frees. All start as activations."""
    size = allocations.size[events]
    address = allocations.address[events]
    order = np.argsort(address, kind="stable")
    is_same_address = address[order[1:]] == address[order[:-1]]
    next_event = np.full(len(events), len(events))
    next_event[order[:-1][is_same_address]] = order[1:][is_same_address]
    allocated = np.flatnonzero(size > 0)
    return _Blocks(
        events=events,
        allocated=allocated,
        freed=next_event[allocated],
        size=size[allocated],
        part=np.full(len(allocated), _ACTIVATIONS),
        in_optimizer=np.zeros(len(allocated), bool),
    )


def _assign_parts_by_phase(trace: RankTrace, blocks: _Blocks, tensors: Tensors, is_host: bool) -> None:
    """Tell gradients and `other` blocks from activations, by what ran when each was allocated and freed.

    Only activations grow with the batch. Copies of weights, and gradients on their way, are `other`.
    """
    allocations = trace.table.allocations
    time = allocations.time[blocks.events]
    nodes = trace.host.enclosing(_positions(allocations, blocks.events))

    def inside(test: classify.NameTest) -> Mask:
        """Return whether each event lies in a range of such a name, with a last entry for blocks that are not freed."""
        return np.append(trace.host.nearest(nodes, trace.host_named(test)) >= 0, False)

    optimizer = optimizer_time(trace)
    allocation_time = time[blocks.allocated]
    in_backward = inside(classify.is_backward)[blocks.allocated]
    in_sharding = inside(classify.is_sharding_range)[blocks.allocated]
    blocks.in_optimizer = optimizer.holds(allocation_time) & ~in_backward

    weight_sizes = np.array(tensors.whole_sizes, np.int64)
    cast_sizes = weight_sizes // 2
    if not is_host:
        weight_sizes = _rounded_up(weight_sizes)
        cast_sizes = _rounded_up(cast_sizes)
    is_cast = inside(classify.is_cast)[blocks.allocated] & np.isin(blocks.size, cast_sizes)
    blocks.has_autocast = bool(_MAX_WEIGHTS_TO_CASTS * blocks.size[is_cast].sum() > tensors.weights)
    is_other = blocks.in_optimizer | is_cast | in_sharding

    # A size only shows that a block belongs to a weight if no tensor of the forward pass has it too.
    forward_sizes = blocks.size[~in_backward & ~is_other]
    has_size_of_weight = np.isin(blocks.size, np.setdiff1d(np.append(weight_sizes, cast_sizes), forward_sizes))
    is_handed_on = (inside(classify.is_gradient_accumulation) | inside(classify.is_gradient_reduction))[blocks.freed]
    blocks.part[is_other | (in_backward & (has_size_of_weight | is_handed_on))] = _OTHER

    release_time = np.append(time, _NEVER)[blocks.freed]
    blocks.part[in_backward & (release_time >= _gradients_due(trace, optimizer, allocation_time))] = _GRADIENTS


def _gradients_due(trace: RankTrace, optimizer: Intervals, times: Ints) -> Ints:
    """Return until when a block that a backward pass allocates at each time must live to be a gradient.

    What a backward pass leaves for the optimizer is a gradient. With no optimizer, it is what outlives the pass.
    """
    due = np.append(optimizer.start, trace.time_named(classify.is_backward).end.max(initial=0))
    due = np.sort(due[due > 0])
    return np.append(due, _NEVER)[np.searchsorted(due, times)]


def _rounded_up(sizes: Ints) -> Ints:
    return -(-sizes // _DEVICE_ROUNDING_BYTES) * _DEVICE_ROUNDING_BYTES


def _assign_parts_by_address(blocks: _Blocks, addresses: Ints, tensors: Tensors) -> Ints:
    """Give the blocks that outlive the capture the part of the model's or the optimizer's tensor at their address.

    Returns for each part the bytes of the tensors that have no such block, and so were there before the capture.
    """
    is_never_freed = blocks.freed == len(blocks.events)
    earlier_bytes = np.zeros(len(PARTS), np.int64)
    for part in _MODEL_STATE:
        tensor_addresses, tensor_sizes = np.array(tensors.storages.get(PARTS[part], []), np.int64).reshape(-1, 2).T
        blocks.part[is_never_freed & np.isin(addresses, tensor_addresses)] = part
        earlier_bytes[part] = tensor_sizes[~np.isin(tensor_addresses, addresses[is_never_freed])].sum()
    return earlier_bytes


def _add_unpaired_releases(blocks: _Blocks, event_sizes: Ints, first_gradient: int) -> None:
    """Add the blocks that a GPU held before the capture, since its allocator reports their release too."""
    unpaired = np.setdiff1d(np.flatnonzero(event_sizes < 0), blocks.freed)
    sizes = -event_sizes[unpaired]
    was_gradient = (unpaired < first_gradient) & np.isin(sizes, blocks.size[blocks.part == _GRADIENTS])
    blocks.add_from_before(unpaired, sizes, np.where(was_gradient, _GRADIENTS, _OTHER))


def _add_leftovers_of_previous_step(trace: RankTrace, blocks: _Blocks, first_gradient: int) -> None:
    """Add what the step before a capture of one step left on the host, whose allocator does not report its release.

    What this step leaves behind, the step before has left too, until it was replaced or the gradients were cleared.
    """
    event_count = len(blocks.events)
    left = np.flatnonzero((blocks.freed == event_count) & np.isin(blocks.part, (_GRADIENTS, _ACTIVATIONS)))
    clearing_times = trace.time_named(classify.is_clearing_gradients).start
    cleared = event_count
    if len(clearing_times):
        cleared = int(np.searchsorted(trace.table.allocations.time[blocks.events], clearing_times[0]))
    if cleared > first_gradient:
        # A loop that clears them after its backward pass had done so before this step began.
        cleared = 0
    freed = np.where(blocks.part[left] == _GRADIENTS, cleared, blocks.allocated[left] + 1)
    blocks.add_from_before(freed, blocks.size[left], blocks.part[left])


# Levels and budgets.


def _levels_by_part(blocks: _Blocks, allocations: Allocations, is_host: bool) -> Ints:
    """Return the bytes in use, with one row for each part and one column for each event."""
    levels = np.stack([blocks.level(blocks.part == part) for part in range(len(PARTS))])
    if not is_host:
        # A GPU's allocator knows its own total.
        levels[_OTHER] += allocations.allocated[blocks.events] - levels.sum(0)
    return levels


def _latest_peak(level: Ints) -> int:
    """Return the last event at the peak. A later step has fewer of the little-known blocks from before the capture."""
    return len(level) - 1 - int(level[::-1].argmax())


def _timeline_events(time: Ints, total: Ints) -> list[int]:
    """Return the highest and the last event of each slice of time, so that no peak is lost."""
    inner_edges = np.searchsorted(time, np.linspace(time[0], time[-1], _TIMELINE_POINTS // 2)[1:-1])
    edges = np.unique(np.append(inner_edges, [0, len(time)])).tolist()
    events = set()
    for first, end in pairwise(edges):
        events.add(first + int(total[first:end].argmax()))
        events.add(end - 1)
    return sorted(events)


def _budget_of_tensors(held: HeldMemory, has_backward: bool) -> MemoryBudget:
    """Return all that is known without memory events."""
    budget = MemoryBudget(device=held.device, limit_bytes=held.limit, process_peak_bytes=held.peak)
    if tensors := held.tensors:
        budget.weights_bytes = tensors.weights
        budget.optimizer_bytes = tensors.optimizer
        budget.gradients_bytes = tensors.gradients
        if has_backward and not tensors.gradients:
            budget.gradients_bytes = tensors.trainable
    return budget


def _budget_at_peak(held: HeldMemory, levels: Ints, batch: int | None, has_backward: bool) -> MemoryBudget:
    """Split the peak into its five parts. Weights, gradients and the optimizer's state always count in full."""
    budget = _budget_of_tensors(held, has_backward)
    budget.batch = batch
    if held.tensors and held.tensors.gradients:
        gradients = held.tensors.gradients
    else:
        # Unused weights get no gradient, and sparse ones a small one.
        seen_gradients = int(levels[_GRADIENTS].max())
        gradients = min(seen_gradients, budget.gradients_bytes or seen_gradients)
    budget.gradients_bytes = gradients if gradients or held.tensors else None

    total = levels.sum(0)
    peak = _latest_peak(total)
    state = (budget.weights_bytes or 0) + gradients + (budget.optimizer_bytes or 0)
    budget.peak_bytes = max(int(total[peak]), state)
    # State that is not there yet at the peak, as gradients may not be, later takes the room of activations.
    missing_state = max(state - int(levels[_MODEL_STATE, peak].sum()), 0)
    activations = int(levels[_ACTIVATIONS, peak])
    budget.activations_bytes = min(max(activations - missing_state, 0), budget.peak_bytes - state)
    budget.other_bytes = budget.peak_bytes - state - budget.activations_bytes
    budget.reused_bytes = activations - budget.activations_bytes

    growing = levels[_ACTIVATIONS]
    fullest = {int((total + (multiple - 1) * growing).argmax()) for multiple in _BATCH_MULTIPLES}
    budget.fullest_moments = sorted({(int(total[event] - growing[event]), int(growing[event])) for event in fullest})
    return budget


def _with_limit(budget: MemoryBudget, held: HeldMemory, total: Ints, reserved_bytes: int) -> MemoryBudget:
    """Return the budget with the device's limit and the batch that fits it, and on a GPU with what is reserved."""
    if held.device == "cpu":
        return budget.with_limit(held.limit, max(held.in_use - int(total[-1]), 0))
    peak_bytes = budget.peak_bytes or 0
    reserved_bytes = max(reserved_bytes, peak_bytes)
    budget.reserved_bytes = reserved_bytes
    is_nearly_full = held.limit and reserved_bytes + held.in_use > thresholds.NEARLY_FULL * held.limit
    has_unused_reserve = reserved_bytes - peak_bytes > thresholds.UNUSED_RESERVE * reserved_bytes
    budget.is_fragmented = bool(held.retries or is_nearly_full) and has_unused_reserve
    return budget.with_limit(held.limit, held.in_use)


# Remedies.


def _find_remedies(
    levels: Ints, blocks: _Blocks, tensors: Tensors, module_activations: list[tuple[str | None, int]], world_size: int
) -> list[Remedy]:
    """Return the remedies that take enough off the peak, largest first.

    Each is replayed over the capture, since the peak can move elsewhere. `module_activations` has the module and the
    size of each activation, at the moment when activations take most.
    """
    total = levels.sum(0)
    peak = int(total.max())
    activations = levels[_ACTIVATIONS]
    most_activations = max(int(activations.max()), 1)
    optimizer_temporaries = blocks.level(blocks.in_optimizer & (blocks.part == _OTHER))
    remedies = []

    def consider(
        fix: MemoryFix, new_total: Ints | Floats, modules: str | None = None, ranks: int | None = None
    ) -> None:
        saved = peak - np.max(new_total)
        if saved >= thresholds.MIN_GAIN * peak:
            remedies.append(Remedy(fix, int(saved), modules, ranks))

    consider("smaller_optimizer_state", total - (1 - _LEFT_IN_8_BITS) * levels[_OPTIMIZER])
    if tensors.optimizer is not None:
        consider("fused_optimizer", total - optimizer_temporaries)
    if tensors.in_fp32 > _MIN_FP32_SHARE * tensors.weights and not blocks.has_autocast:
        # Autocast keeps a 16-bit copy of each weight for as long as the activations.
        weight_copies = tensors.in_fp32 / 2 * activations / most_activations
        consider("mixed_precision", total - (1 - _LEFT_IN_16_BITS) * activations + weight_copies)
    modules, dropped_bytes = _best_modules_to_checkpoint(module_activations)
    consider("checkpoint_modules", total - dropped_bytes * activations / most_activations, modules=modules)
    if levels[_GRADIENTS].any() and tensors.weights and not tensors.is_sharded:
        ranks = max(world_size, _MIN_SHARDS)
        unsharded = _UNSHARDED_LAYERS * max(tensors.whole_sizes, default=0)
        sharded = levels[_MODEL_STATE].sum(0) + optimizer_temporaries
        consider("shard", total - sharded * (1 - 1 / ranks) + unsharded, ranks=ranks)
    return sorted(remedies, key=lambda remedy: -remedy.saved_bytes)


def _best_modules_to_checkpoint(module_activations: list[tuple[str | None, int]]) -> tuple[str | None, float]:
    """Return the list of like modules that keeps most activations, and the bytes that checkpointing each would drop.

    Each then keeps only its input, and one at a time has its activations again, with their gradients.
    """
    lists = defaultdict[str, defaultdict[int, list[int]]](lambda: defaultdict(list))
    for module, size in module_activations:
        if match := _MODULE_IN_A_LIST.match(module or ""):
            lists[match[1]][int(match[2])].append(size)
    best_modules = None
    most_dropped: float = 0
    for prefix, sizes_by_index in lists.items():
        outputs = [_output_size(sizes) for sizes in sizes_by_index.values()]
        totals = [sum(sizes) for sizes in sizes_by_index.values()]
        dropped = sum(totals) - max(totals) - len(sizes_by_index) * median_low(outputs)
        if dropped > most_dropped:
            best_modules = f"{prefix}{min(sizes_by_index)} to {prefix}{max(sizes_by_index)}"
            most_dropped = dropped
    return best_modules, most_dropped


def _output_size(sizes: list[int]) -> int:
    """Return the size of a module's output, which is the next one's input. It is the last of its large tensors."""
    largest = max(sizes)
    return next(size for size in reversed(sizes) if size * _LARGE_TENSOR_RATIO >= largest)
