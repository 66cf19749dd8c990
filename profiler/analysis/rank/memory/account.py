"""The memory of each device in one trace: its holders, its parts and its limit."""

from itertools import pairwise

import numpy as np

from profiler.analysis.memory_summary import PARTS, MemoryBudget
from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.device import device_properties
from profiler.analysis.rank.locator import Locator
from profiler.analysis.rank.memory.blocks import ACTIVATIONS, BEFORE, Blocks, find_blocks
from profiler.analysis.rank.memory.budget import budget_at_peak, budget_of_tensors, latest_peak, levels_by_part
from profiler.analysis.rank.memory.holders import BEFORE_CAPTURE, OUTSIDE_OPERATORS, allocating_operators, holders_of
from profiler.analysis.rank.memory.remedies import find_remedies
from profiler.analysis.rank.modules import Modules
from profiler.analysis.rank.nesting import on_axis
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Holder, Memory
from profiler.store.held_memory import HeldMemory, Tensors
from profiler.trace import classify
from profiler.trace.table import Ints

_TIMELINE_POINTS, _MOST_DEVICES = 400, 64


class MemoryAccount:
    def __init__(self, activity: Activity, windows: StepWindows, locator: Locator, modules: Modules) -> None:
        self._activity, self._windows, self._locator, self._modules = activity, windows, locator, modules
        table = self._table = activity.table
        self._has_backward = bool(table.name_flags(classify.is_backward).any())
        held = {one.device: one for one in table.noted("held", list[HeldMemory]) or []}
        budgets = {name: budget_of_tensors(one, self._has_backward) for name, one in held.items()}
        self.devices: list[Memory] = []
        for at, name in enumerate(table.allocations.devices[:_MOST_DEVICES]):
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
