"""
The memory of each device in one trace: its holders, its parts and its limit.

What each remedy would take off the peak. Each is replayed over the capture, since the peak can move elsewhere.

Add one device's blocks up by part, at the peak and over time.

Who allocated the blocks that are alive at one moment: the operator, the module and the line.

Pair one device's allocations with their releases, and say what each block of memory is for.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.code_times import Modules
from profiler.analysis.rank.device import device_properties
from profiler.analysis.rank.locator import NOWHERE, Locator
from profiler.analysis.rank.nesting import on_axis
from profiler.analysis.rank.phases import optimizer_time
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import PARTS, Holder, Memory, MemoryBudget, Remedy
from profiler.records.memory import HeldMemory, Tensors
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import Allocations, Ints, Mask

WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, OTHER = range(len(PARTS))
BEFORE = -1
_ROUNDING = 512


@dataclass
class Blocks:
    """`born` and `freed` count the device's events. A block that outlives them is freed at their number."""

    events: Ints
    """Indexes into the trace's allocations."""
    born: Ints
    freed: Ints
    size: Ints
    part: Ints
    in_optimizer: Mask
    has_autocast: bool = False

    def level(self, is_chosen: Mask) -> Ints:
        """Their bytes after each event."""
        count, size = len(self.events) + 1, self.size[is_chosen]
        change = np.bincount(np.maximum(self.born[is_chosen], 0), size, count)
        return np.cumsum(change - np.bincount(self.freed[is_chosen], size, count))[:-1].astype(np.int64)

    def add_from_before(self, freed: Ints, size: Ints, part: Ints) -> None:
        self.born = np.append(self.born, np.full(len(size), BEFORE))
        self.freed, self.size = np.append(self.freed, freed), np.append(self.size, size)
        self.part, self.in_optimizer = (
            np.append(self.part, part),
            np.append(self.in_optimizer, np.zeros(len(size), bool)),
        )


def find_blocks(activity: Activity, windows: StepWindows, events: Ints, tensors: Tensors, is_host: bool) -> Blocks:
    allocations, count = activity.table.allocations, len(events)
    size, address, time = allocations.size[events], allocations.address[events], allocations.time[events]
    order, following = np.argsort(address, kind="stable"), np.full(count, count)
    is_same = address[order[1:]] == address[order[:-1]]
    following[order[:-1][is_same]] = order[1:][is_same]
    born = np.flatnonzero(size > 0)
    blocks = Blocks(
        events, born, following[born], size[born], np.full(len(born), ACTIVATIONS), np.zeros(len(born), bool)
    )
    _sort_by_phase(activity, blocks, tensors, is_host)

    is_alive = blocks.freed == count
    earlier = np.zeros(len(PARTS), np.int64)
    for part in (WEIGHTS, GRADIENTS, OPTIMIZER):
        addresses, sizes = np.array(tensors.storages.get(PARTS[part], []), np.int64).reshape(-1, 2).T
        blocks.part[is_alive & np.isin(address[born], addresses)] = part
        earlier[part] = sizes[~np.isin(addresses, address[born[is_alive]])].sum()

    is_gradient = blocks.part == GRADIENTS
    first_gradient = born[is_gradient].min(initial=count)
    if not is_host:
        # A device's allocator also reports the release of what it held before the capture.
        unpaired = np.setdiff1d(np.flatnonzero(size < 0), blocks.freed)
        was_gradient = (unpaired < first_gradient) & np.isin(-size[unpaired], blocks.size[is_gradient])
        blocks.add_from_before(unpaired, -size[unpaired], np.where(was_gradient, GRADIENTS, OTHER))
    elif tensors.weights and len(windows.start) == 1 and windows.numbers not in ([], [0]):
        # The host's does not. What this step leaves behind, the step before has left too, until it was replaced.
        left = np.flatnonzero(is_alive & np.isin(blocks.part, (GRADIENTS, ACTIVATIONS)))
        clearing = activity.host_time(activity.host_named(classify.is_clearing_gradients)).start
        cleared = np.searchsorted(time, clearing[0]) if len(clearing) else count
        cleared = cleared if cleared <= first_gradient else 0
        blocks.add_from_before(
            np.where(is_gradient[left], cleared, born[left] + 1), blocks.size[left], blocks.part[left]
        )
    blocks.add_from_before(np.full(len(PARTS), count), earlier, np.arange(len(PARTS)))
    return blocks


def _sort_by_phase(activity: Activity, blocks: Blocks, tensors: Tensors, is_host: bool) -> None:
    """Only activations grow with the batch. Copies of weights, and gradients on their way, are `other`."""
    allocations, host, events = activity.table.allocations, activity.host, blocks.events
    time = allocations.time[events]
    nodes = host.enclosing(on_axis(allocations.lane[events], time))

    def inside(test: classify.NameTest) -> Mask:
        """For each event, and for the end."""
        return np.append(host.nearest(nodes, activity.host_named(test)) >= 0, False)

    born, freed, optimizer = blocks.born, blocks.freed, optimizer_time(activity)
    in_backward, is_sharding = inside(classify.is_backward), inside(classify.is_sharding_range)
    blocks.in_optimizer = optimizer.holds(time[born]) & ~in_backward[born]
    whole = np.array(tensors.whole_sizes, np.int64)
    halves = whole // 2
    if not is_host:
        whole, halves = (-(-sizes // _ROUNDING) * _ROUNDING for sizes in (whole, halves))
    is_cast = inside(classify.is_cast)[born] & np.isin(blocks.size, halves)
    blocks.has_autocast = bool(10 * blocks.size[is_cast].sum() > tensors.weights)
    of_forward = blocks.size[~in_backward[born] & ~blocks.in_optimizer & ~is_cast & ~is_sharding[born]]
    is_of_weight = np.isin(blocks.size, np.setdiff1d(np.append(whole, halves), of_forward))
    is_handed_on = inside(classify.is_gradient_accumulation)[freed] | inside(classify.is_gradient_reduction)[freed]
    blocks.part[
        blocks.in_optimizer | is_cast | is_sharding[born] | (in_backward[born] & (is_of_weight | is_handed_on))
    ] = OTHER

    # What a backward pass leaves for the optimizer is a gradient. With no optimizer, it is what outlives the pass.
    passes = activity.host_time(activity.host_named(classify.is_backward))
    ends = np.append(optimizer.start, passes.end.max(initial=0))
    ends = np.sort(ends[ends > 0])
    due = np.append(ends, np.iinfo(np.int64).max)[np.searchsorted(ends, time[born])]
    is_left = np.append(time, np.iinfo(np.int64).max)[freed] >= due
    blocks.part[in_backward[born] & is_left] = GRADIENTS


OUTSIDE_OPERATORS = "(outside any operator)"
BEFORE_CAPTURE = "(allocated before the capture)"
_HOLDERS = 40


def allocating_operators(activity: Activity, events: Ints) -> Ints:
    """Names of the operators that the program called: the innermost one would nearly always be `aten::empty`."""
    allocations, host = activity.table.allocations, activity.host
    inner = host.enclosing(on_axis(allocations.lane[events], allocations.time[events]))
    is_top = np.zeros(len(host), bool)
    is_top[activity.top_operators] = True
    top = host.nearest(inner, is_top)
    node = np.where(top >= 0, top, host.nearest(inner, host.kind != Kind.RUNTIME))
    return np.append(host.name, -1)[node]


def holders_of(activity: Activity, locator: Locator, modules: Modules, blocks: Blocks, is_chosen: Mask) -> list[Holder]:
    """Of the chosen blocks that the capture has allocated, largest first."""
    allocations, names = activity.table.allocations, [*activity.table.names, OUTSIDE_OPERATORS]
    chosen = np.flatnonzero(is_chosen & (blocks.born != BEFORE))
    events = blocks.events[blocks.born[chosen]]
    time, lane = allocations.time[events], allocations.lane[events]
    spots, nodes = locator.of_moments(time, lane), activity.host.enclosing(on_axis(lane, time))
    is_inside = np.append(activity.host.kind == Kind.OPERATOR, False)[nodes]
    spots[is_inside] = locator.of_calls(nodes[is_inside])
    held = Counter[tuple[int, str | None, str | None, str]]()
    columns = (allocating_operators(activity, events), spots, blocks.size[chosen], blocks.part[chosen])
    for module, operator, spot, size, part in zip(
        modules.names_at(on_axis(lane, time)), *(column.tolist() for column in columns), strict=True
    ):
        held[operator, module, None if spot == NOWHERE else locator.spots[spot].where, PARTS[part]] += size
    return [
        Holder(names[operator], size, module, where, part)
        for (operator, module, where, part), size in held.most_common(_HOLDERS)
    ]


_MULTIPLES = np.geomspace(1 / 64, 4096, 55)


def budget_of_tensors(held: HeldMemory, has_backward: bool) -> MemoryBudget:
    """All that is known without memory events."""
    budget = MemoryBudget(device=held.device, limit_bytes=held.limit, process_peak_bytes=held.peak)
    if tensors := held.tensors:
        budget.weights_bytes, budget.optimizer_bytes = tensors.weights, tensors.optimizer
        budget.gradients_bytes = tensors.gradients or tensors.trainable * has_backward
    return budget


def levels_by_part(blocks: Blocks, allocations: Allocations, is_host: bool) -> Ints:
    """One row for each part, and one column for each event. A device's allocator knows its own total."""
    levels = np.stack([blocks.level(blocks.part == part) for part in range(len(PARTS))])
    if not is_host:
        levels[OTHER] += allocations.allocated[blocks.events] - levels.sum(0)
    return levels


def latest_peak(total: Ints) -> int:
    """A later step has fewer blocks from before the capture, of which little is known."""
    return len(total) - 1 - int(total[::-1].argmax())


def budget_at_peak(
    held: HeldMemory, levels: Ints, reserved: int, batch: int | None, has_backward: bool
) -> MemoryBudget:
    budget, total = budget_of_tensors(held, has_backward), levels.sum(0)
    is_host, at = held.device == "cpu", latest_peak(total)
    peak, activations = int(total[at]), int(levels[ACTIVATIONS, at])
    # Unused weights get no gradient, and sparse ones a small one.
    seen = int(levels[GRADIENTS].max())
    gradients = (held.tensors and held.tensors.gradients) or min(seen, budget.gradients_bytes or seen)
    budget.gradients_bytes = gradients if gradients or held.tensors else None
    state = (budget.weights_bytes or 0) + gradients + (budget.optimizer_bytes or 0)
    peak = max(peak, state)
    missing = max(state - int(levels[[WEIGHTS, GRADIENTS, OPTIMIZER], at].sum()), 0)
    budget.activations_bytes = min(max(activations - missing, 0), peak - state)
    budget.peak_bytes, budget.other_bytes = peak, peak - state - budget.activations_bytes
    budget.reused_bytes, budget.batch = activations - budget.activations_bytes, batch

    growing = levels[ACTIVATIONS]
    moments = {int((total + (multiple - 1) * growing).argmax()) for multiple in (*_MULTIPLES, 1)}
    budget.fullest_moments = sorted({(int(total[one] - growing[one]), int(growing[one])) for one in moments})
    if is_host:
        return budget.with_limit(held.limit, max(held.in_use - int(total[-1]), 0))
    budget.reserved_bytes = reserved = max(reserved, peak)
    is_full = held.retries or (held.limit and reserved + held.in_use > thresholds.NEARLY_FULL * held.limit)
    budget.is_fragmented = bool(is_full) and reserved - peak > thresholds.UNUSED_RESERVE * reserved
    return budget.with_limit(held.limit, held.in_use)


# Under autocast, norms, softmax and the loss keep their activations in fp32.
_LEFT_IN_16_BITS = 0.6
_LEFT_IN_8_BITS = 0.26
_REPEATED_BLOCK = re.compile(r"((?:[^.]+\.)*?)(\d+)(?=[. ]|$)")


def find_remedies(
    levels: Ints,
    blocks: Blocks,
    tensors: Tensors,
    kept: list[tuple[str | None, int]],
    world_size: int,
) -> list[Remedy]:
    """`kept` has the module and the size of each activation, at the moment when they take most."""
    total, activations = levels.sum(0), levels[ACTIVATIONS]
    peak, fullest = int(total.max()), max(int(activations.max()), 1)
    of_optimizer = blocks.level(blocks.in_optimizer & (blocks.part == OTHER))
    after = {"smaller_optimizer_state": total - (1 - _LEFT_IN_8_BITS) * levels[OPTIMIZER]}
    if tensors.optimizer is not None:
        after["fused_optimizer"] = total - of_optimizer
    if 2 * tensors.in_fp32 > tensors.weights and not blocks.has_autocast:
        # Autocast keeps a 16-bit copy of each weight for as long as the activations.
        after["mixed_precision"] = (
            total - (1 - _LEFT_IN_16_BITS) * activations + tensors.in_fp32 / 2 * activations / fullest
        )
    modules, dropped = _checkpointed(kept)
    after["checkpoint_modules"] = total - dropped * activations / fullest
    ranks = max(world_size, 2)
    if levels[GRADIENTS].any() and tensors.weights and not tensors.is_sharded:
        # Two layers are gathered at a time, and one has its whole gradient.
        gathered = 3 * max(tensors.whole_sizes, default=0)
        sharded = levels[[WEIGHTS, GRADIENTS, OPTIMIZER]].sum(0) + of_optimizer
        after["shard"] = total - sharded * (1 - 1 / ranks) + gathered
    remedies = [
        Remedy(fix, int(saved), modules if fix == "checkpoint_modules" else None, ranks if fix == "shard" else None)
        for fix, level in after.items()
        if (saved := peak - np.max(level)) >= thresholds.MIN_GAIN * peak
    ]
    return sorted(remedies, key=lambda remedy: -remedy.saved_bytes)


def _checkpointed(kept: list[tuple[str | None, int]]) -> tuple[str | None, float]:
    """The list of like modules that keeps most, and what checkpointing each would drop.

    Each then keeps only its input, and one at a time has its activations again, with their gradients.
    """
    lists = defaultdict[str, defaultdict[int, list[int]]](lambda: defaultdict(list))
    for module, size in kept:
        if found := _REPEATED_BLOCK.match(module or ""):
            lists[found[1]][int(found[2])].append(size)
    best: tuple[str | None, float] = (None, 0)
    for prefix, members in lists.items():
        # A module's output, which is the next one's input, is the last of its large tensors.
        outputs = [[size for size in own if size * 64 >= max(own)][-1] for own in members.values()]
        each = [sum(own) for own in members.values()]
        dropped = sum(each) - max(each) - len(members) * median_low(outputs)
        if dropped > best[1]:
            best = (f"{prefix}{min(members)} to {prefix}{max(members)}", dropped)
    return best


_TIMELINE_POINTS, _MAX_DEVICES = 400, 64


class MemoryAccount:
    def __init__(self, activity: Activity, windows: StepWindows, locator: Locator, modules: Modules) -> None:
        self._activity, self._windows, self._locator, self._modules = activity, windows, locator, modules
        table = self._table = activity.table
        self._has_backward = bool(table.name_flags(classify.is_backward).any())
        held = {one.device: one for one in table.noted("held", list[HeldMemory]) or []}
        budgets = {name: budget_of_tensors(one, self._has_backward) for name, one in held.items()}
        self.devices: list[Memory] = []
        for at, name in enumerate(table.allocations.devices[:_MAX_DEVICES]):
            total = device_properties(table).get("totalGlobalMem")
            limit = total if type(total) is int and total > 0 and name != "cpu" else None
            if budget := self._add(
                held.get(name) or HeldMemory(device=name, limit=limit), np.flatnonzero(table.allocations.device == at)
            ):
                budgets[name] = budget
        self.devices.sort(key=lambda memory: -memory.peak_bytes)
        self.budgets = sorted(
            budgets.values(), key=lambda one: (one.device == "cpu", -(one.peak_bytes or one.weights_bytes or 0))
        )
        """The fullest accelerator comes first, and the host last."""

    def _add(self, held: HeldMemory, events: Ints) -> MemoryBudget | None:
        """None where the events show only a part of the memory."""
        activity, allocations, is_host = self._activity, self._table.allocations, held.device == "cpu"
        time, tensors = allocations.time[events], held.tensors or Tensors()
        # Without addresses, a release cannot be paired with its allocation.
        if not allocations.address[events].any():
            self.devices.append(self._memory(held.device, events, allocations.allocated[events], []))
            return None
        blocks = find_blocks(activity, self._windows, events, tensors, is_host)
        levels = levels_by_part(blocks, allocations, is_host)
        total = levels.sum(0)
        at = latest_peak(total)
        is_alive = (blocks.born <= at) & (blocks.freed > at)
        earlier = levels[:, at] - np.bincount(
            blocks.part, blocks.size * (is_alive & (blocks.born != BEFORE)), len(PARTS)
        )
        holders = holders_of(activity, self._locator, self._modules, blocks, is_alive)
        holders += [
            Holder(BEFORE_CAPTURE, int(size), part=part) for part, size in zip(PARTS, earlier, strict=True) if size > 0
        ]
        memory = self._memory(held.device, events, total, holders)
        self.devices.append(memory)
        self._note_growth(memory, blocks, time, total)
        if is_host and not held.tensors:
            return None
        batch = self._table.meta("stepProfiler", "batch", int) or None
        budget = budget_at_peak(held, levels, memory.peak_reserved_bytes, batch, self._has_backward)
        budget.timeline = [
            (float(time[one] / 1e3), np.maximum(levels[:, one], 0).tolist()) for one in _thin(time, total)
        ]
        budget.remedies = find_remedies(
            levels,
            blocks,
            tensors,
            self._activations_by_module(blocks, latest_peak(levels[ACTIVATIONS])) * self._has_backward,
            self._table.meta("distributedInfo", "world_size", int) or 1,
        )
        return budget

    def _memory(self, device: str, events: Ints, total: Ints, holders: list[Holder]) -> Memory:
        allocations, at = self._table.allocations, latest_peak(total)
        time, names = allocations.time[events], [*self._table.names, OUTSIDE_OPERATORS]
        return Memory(
            device=device,
            peak_bytes=int(total[at]),
            peak_reserved_bytes=int(allocations.reserved[events].max()),
            peak_at_us=float(time[at] / 1e3),
            peak_operator=names[allocating_operators(self._activity, events[at : at + 1])[0]],
            holders=sorted(holders, key=lambda holder: -holder.bytes),
            bytes_after_step=[],
            timeline=[(float(time[one] / 1e3), int(total[one])) for one in _thin(time, total)],
        )

    def _note_growth(self, memory: Memory, blocks: Blocks, time: Ints, total: Ints) -> None:
        after_step = np.searchsorted(time, self._windows.end[self._windows.complete], "right") - 1
        memory.bytes_after_step = total[after_step[after_step >= 0]].tolist()
        if len(after_step) >= 3:
            is_kept = (blocks.born <= after_step[-2]) & (blocks.born > after_step[0]) & (blocks.freed == len(time))
            memory.kept = holders_of(self._activity, self._locator, self._modules, blocks, is_kept)

    def _activations_by_module(self, blocks: Blocks, at: int) -> list[tuple[str | None, int]]:
        allocations = self._table.allocations
        is_kept = (blocks.part == ACTIVATIONS) & (blocks.born <= at) & (blocks.born != BEFORE) & (blocks.freed > at)
        events = blocks.events[blocks.born[is_kept]]
        names = self._modules.names_at(on_axis(allocations.lane[events], allocations.time[events]))
        return list(zip(names, blocks.size[is_kept].tolist(), strict=True))


def _thin(time: Ints, total: Ints) -> list[int]:
    """The highest and the last point of each slice of time, so that no peak is lost."""
    slices = np.searchsorted(time, np.linspace(time[0], time[-1], _TIMELINE_POINTS // 2)[1:-1])
    edges = np.unique(np.append(slices, [0, len(time)])).tolist()
    return sorted({at for low, high in pairwise(edges) for at in (low + int(total[low:high].argmax()), high - 1)})
