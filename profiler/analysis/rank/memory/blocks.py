"""Pair one device's allocations with their releases, and say what each block of memory is for."""

from dataclasses import dataclass

import numpy as np

from profiler.analysis.memory_summary import PARTS
from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.nesting import on_axis
from profiler.analysis.rank.phases import optimizer_time
from profiler.analysis.rank.steps import StepWindows
from profiler.store.held_memory import Tensors
from profiler.trace import classify
from profiler.trace.table import Ints, Mask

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
