"""What each remedy would take off the peak. Each is replayed over the capture, since the peak can move elsewhere."""

import re
from collections import defaultdict
from statistics import median_low

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.memory_summary import Remedy
from profiler.analysis.rank.memory.blocks import ACTIVATIONS, GRADIENTS, OPTIMIZER, OTHER, WEIGHTS, Blocks
from profiler.store.held_memory import Tensors
from profiler.trace.table import Ints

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
        if (saved := peak - np.max(level)) >= thresholds.LEAST_GAIN * peak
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
