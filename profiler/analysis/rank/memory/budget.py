"""Add one device's blocks up by part, at the peak and over time."""

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.memory_summary import PARTS, MemoryBudget
from profiler.analysis.rank.memory.blocks import ACTIVATIONS, GRADIENTS, OPTIMIZER, OTHER, WEIGHTS, Blocks
from profiler.store.held_memory import HeldMemory
from profiler.trace.table import Allocations, Ints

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
