"""Computation on the padding of a batch of texts."""

from math import prod

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.rank.computation.work import Floats, Waste, Work, leaving
from profiler.analysis.rank.operator_costs import Inputs
from profiler.records.manifest import MaskCount
from profiler.trace import classify
from profiler.trace.table import Mask

# A matmul also reads its weights, which takes as long as this many rows do: at worst, most likely and at best.
_ROWS_FOR_WEIGHTS = {True: (600, 250, 50), False: (200, 70, 0)}


def find_padding(work: Work, masks: list[MaskCount], in_optimizer: Mask) -> Waste:
    """Its first fix pads each batch to its longest text, and its second packs texts together."""
    tokens = sum(mask.rows * mask.width for mask in masks)
    if not tokens:
        return Waste(np.zeros(len(work), bool), {})
    widths, batches = {mask.width for mask in masks}, {mask.rows * mask.width for mask in masks}
    power = work.of_inputs(lambda name, inputs: _power_of_the_width(name, inputs, widths, batches)) * ~in_optimizer
    power[(power == 1) & np.isin(work.kind, ("attention", "softmax"))] = 2
    to_longest = sum(mask.rows * mask.longest for mask in masks) / tokens
    real = sum(mask.real for mask in masks) / tokens
    rows = tokens / len(masks)
    fixes = {
        "pad_to_longest": _kept(work, power, rows, to_longest, of_scores=to_longest**2),
        # Packed rows stay as wide as the longest text, and there are fewer of them.
        "pack_sequences": _kept(work, power, rows, real, of_scores=real * to_longest),
    }
    return Waste((power > 0) & (real < 1), fixes)


def _kept(work: Work, power: Floats, rows: float, of_tokens: float, of_scores: float) -> Floats:
    for_weights = np.array(_ROWS_FOR_WEIGHTS[work.on_device])
    of_matmuls = (of_tokens * rows + for_weights) / (rows + for_weights)
    # Smaller tensors may come to fit in a cache, or leave the device partly idle.
    spread = np.array([0.85, 1, 1.15])
    kept = leaving(
        work,
        (power == 1, of_tokens**spread),
        ((power == 1) & work.is_heavy, of_matmuls),
        (power == 2, of_scores**spread),
    )
    shortest = thresholds.SMALL_WORK_NS / (4 if work.on_device else 1) / np.maximum(work.duration, 1)
    return np.maximum(kept, np.minimum(shortest, 1)[:, None])


def _power_of_the_width(name: str, inputs: Inputs, widths: set[int], batches: set[int]) -> int:
    """An operator's work grows with the padded width to this power. Without shapes we take it to grow in step."""
    shapes = [shape for shape in inputs.shapes if shape]
    if not shapes or not name.startswith("aten::"):
        return 1
    has_width = any(len(shape) > 2 and widths.intersection(shape[1:]) for shape in shapes)
    has_scores = any(len(shape) > 3 and shape[-1] == shape[-2] in widths for shape in shapes)
    if has_scores or (has_width and classify.is_batched_product(name)):
        return 2
    return int(
        has_width or any(prod(shape[:at]) in batches or shape[-1] in batches for shape in shapes for at in (1, 2))
    )
