"""Estimate the computation that goes to the padding in a batch of texts."""

from math import prod

import numpy as np

from profiler.analysis.rank.computation.work import Outcomes, Waste, Work, shares_left
from profiler.analysis.rank.nesting import Floats
from profiler.analysis.rank.operator_costs import Inputs, Shape
from profiler.analysis.rank.rank_trace import SMALL_WORK_NS
from profiler.records.capture_notes import MaskCount
from profiler.trace import classify
from profiler.trace.table import Mask

# The power of the padded width with which an operator's work grows. Attention's scores grow with its square.
_CONSTANT = 0
_LINEAR = 1
_QUADRATIC = 2

# A matmul also reads its weights, which takes as long as this many rows do.
_ROWS_FOR_WEIGHTS_ON_A_GPU = Outcomes(600, 250, 50)
_ROWS_FOR_WEIGHTS_ON_A_CPU = Outcomes(200, 70, 0)
# Time shrinks with these powers of the size: smaller tensors may leave the device partly idle, or fit in a cache.
_SIZE_EXPONENTS = Outcomes(0.85, 1, 1.15)
# However small its tensors become, a piece is not taken to get shorter than this.
_MIN_PIECE_NS_ON_A_GPU = SMALL_WORK_NS / 4
_MIN_PIECE_NS_ON_A_CPU = SMALL_WORK_NS


def find_padding(work: Work, masks: list[MaskCount], in_optimizer: Mask) -> Waste:
    """Find the work that grows with padding. One fix pads each batch to its longest text, and one packs the texts."""
    tokens = sum(mask.rows * mask.width for mask in masks)
    if not tokens:
        return Waste(np.zeros(len(work), bool), {})
    widths = {mask.width for mask in masks}
    token_counts = {mask.rows * mask.width for mask in masks}
    power = work.of_inputs(lambda name, inputs: _power_of_width(name, inputs, widths, token_counts))
    power[in_optimizer] = _CONSTANT
    power[(power == _LINEAR) & np.isin(work.kind, ("attention", "softmax"))] = _QUADRATIC

    longest_share = sum(mask.rows * mask.longest for mask in masks) / tokens
    real_share = sum(mask.real for mask in masks) / tokens
    batch_tokens = tokens / len(masks)
    fixes = {
        "pad_to_longest": _left_with_fewer_tokens(work, power, batch_tokens, longest_share, longest_share**2),
        # Packed rows stay as wide as the longest text, and there are fewer of them.
        "pack_sequences": _left_with_fewer_tokens(work, power, batch_tokens, real_share, real_share * longest_share),
    }
    return Waste((power != _CONSTANT) & (real_share < 1), fixes)


def _left_with_fewer_tokens(
    work: Work, power: Floats, batch_tokens: float, token_share: float, score_share: float
) -> Floats:
    """Return the shares of each piece that are left with this share of the tokens and of attention's scores."""
    rows_for_weights = np.array(_ROWS_FOR_WEIGHTS_ON_A_GPU if work.on_device else _ROWS_FOR_WEIGHTS_ON_A_CPU)
    left_of_matmuls = (token_share * batch_tokens + rows_for_weights) / (batch_tokens + rows_for_weights)
    exponents = np.array(_SIZE_EXPONENTS)
    kept = shares_left(
        work,
        (power == _LINEAR, token_share**exponents),
        ((power == _LINEAR) & work.is_heavy, left_of_matmuls),
        (power == _QUADRATIC, score_share**exponents),
    )
    min_piece_ns = _MIN_PIECE_NS_ON_A_GPU if work.on_device else _MIN_PIECE_NS_ON_A_CPU
    floor = np.minimum(min_piece_ns / np.maximum(work.duration, 1), 1)
    return np.maximum(kept, floor[:, None])


def _power_of_width(name: str, inputs: Inputs, widths: set[int], token_counts: set[int]) -> int:
    """Return the power of the padded width with which an operator's work grows. Without shapes it is linear."""
    shapes = [shape for shape in inputs.shapes if shape]
    if not shapes or not name.startswith("aten::"):
        return _LINEAR
    has_width = any(len(shape) > 2 and widths.intersection(shape[1:]) for shape in shapes)
    has_scores = any(len(shape) > 3 and shape[-1] == shape[-2] and shape[-1] in widths for shape in shapes)
    if has_scores or (has_width and classify.is_batched_matmul(name)):
        return _QUADRATIC
    if has_width or any(_has_all_tokens(shape, token_counts) for shape in shapes):
        return _LINEAR
    return _CONSTANT


def _has_all_tokens(shape: Shape, token_counts: set[int]) -> bool:
    """Return whether a tensor's first dimension, its first two together, or its last count a batch's tokens."""
    return not token_counts.isdisjoint((shape[0], prod(shape[:2]), shape[-1]))
