"""Find kernels for which there are better ones, and chains of kernels that could be fused.

Each search takes the pieces that no earlier search has claimed. A constant named `_LEFT_...` is the share of a piece's
time that a fix leaves. docs/computation.md says where the figures of each fix come from.
"""

import numpy as np

from profiler.analysis.rank.computation.roofline import ideal_ns
from profiler.analysis.rank.computation.work import Outcomes, Waste, Work, shares_left, with_uncertainty
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.nesting import Floats
from profiler.analysis.rank.operator_costs import Inputs, matmul_operands
from profiler.analysis.rank.rank_trace import SMALL_WORK_NS, RankTrace, costliest_event
from profiler.analysis.rank_summary import Rates, Symptom
from profiler.trace import classify
from profiler.trace.table import Mask

# Fused attention. The two matmuls of attention are at most this many pieces apart.
_MAX_BETWEEN_MATMULS = 10
# After a large operator has emptied the CPU's caches, even a view can take long enough to count as work.
_SLOW_VIEW_NS = 200_000
_LEFT_OF_ATTENTION_ELEMENTWISE = Outcomes(0.1, 0, 0)
_LEFT_OF_GPU_ATTENTION_MATMULS = Outcomes(1.1, 0.6, 0.25)
_LEFT_OF_GPU_SOFTMAX = Outcomes(0.15, 0.03, 0.0)
# On a CPU with long sequences and small heads, the matmuls spend most of their time on the scores' memory.
_LEFT_OF_CPU_ATTENTION_MATMULS = Outcomes(1.7, 1.2, 0.5)
_LEFT_OF_CPU_SOFTMAX = Outcomes(0.7, 0.35, 0.1)

# Tensor cores. A good matmul reaches about this much of a GPU's peak.
_REACHABLE_SHARE = 0.6
# However fast the tensor cores are, this much of a kernel's time in fp32 is left. Convolutions also convert layouts.
_MIN_LEFT_OF_MATMUL = 0.13
_MIN_LEFT_OF_ATTENTION = 0.2
_MIN_LEFT_OF_CONVOLUTION = 0.4
# Tensor cores come nearer to a low peak than the plain cores do, and less near to a high one. So the share that is left
# is a straight line in the ratio of the two peaks, with this slope and this offset.
_PEAK_RATIO_SLOPE = 0.75
_PEAK_RATIO_OFFSET = 0.08
_TENSOR_CORE_UNCERTAINTY = Outcomes(1.6, 1, 0.6)
_LEFT_WITH_HALF_THE_BYTES = Outcomes(0.95, 0.65, 0.5)
_LEFT_ON_AN_UNKNOWN_GPU = Outcomes(0.85, 0.45, 0.15)
_BYTES_IN_16_BITS = 2
_BYTES_IN_FP32 = 4

# Alignment. The fast 16-bit kernels need sizes that are multiples of this. Sizes below the second figure are exempt.
_ALIGNMENT = 8
_MIN_SIZE_TO_ALIGN = 64
# A small matmul would stay far below the peak whatever its sizes, so at least this much is taken to be left.
_MIN_LEFT_WHEN_ALIGNED = 0.35
# This much is taken to be left where the GPU's rates or the matmul's shapes are not known.
_USUAL_LEFT_WHEN_ALIGNED = 0.6
_ALIGNMENT_UNCERTAINTY = Outcomes(1.5, 1, 0.75)

# The channels_last layout. On a CPU it is advised if more than this share of the convolutions' time is channels-first.
_MIN_CHANNELS_FIRST_SHARE = 0.5
_LEFT_OF_GPU_LAYOUT_CONVERSIONS = Outcomes(0.5, 0.05, 0.0)
_LEFT_OF_CPU_CONVOLUTIONS = Outcomes(1.02, 0.9, 0.75)
_LEFT_OF_CPU_BATCH_NORMS = Outcomes(1.1, 0.8, 0.5)
_LEFT_OF_CPU_MAX_POOLS = Outcomes(0.3, 0.13, 0.08)

# Kernels that only move data. They count as gathers if indexing has more than this share of their time.
_MIN_GATHER_SHARE = 0.5
_LEFT_OF_GATHERS = Outcomes(0.7, 0.2, 0.0)
_LEFT_OF_COPIES = Outcomes(0.8, 0.4, 0.0)

# Fusion. A chain is worth fusing from this many kernels on a GPU, or this many operators on a CPU.
_MIN_GPU_CHAIN = 2
_MIN_CPU_CHAIN = 3
# Views and scalars lie between two steps of a chain to fuse. With more, the long ones have only lost their core.
_MAX_SMALL_OPS_IN_A_CHAIN = 16


def find_stepwise_attention(work: Work) -> Waste:
    """Find attention that is computed step by step, forward or backward.

    It shows as a softmax that only elementwise steps part from a batched matmul on either side.
    """
    is_dropout_mask = work.called_by(classify.is_random_mask)
    is_minor = np.isin(work.kind, ("elementwise", "copy", "dropout")) | is_dropout_mask
    if not work.on_device:
        is_minor |= (work.kind == "other") & (work.duration < _SLOW_VIEW_NS)
    is_softmax = work.kind == "softmax"
    has_matmul_operator = work.operator_named(lambda name: classify.operator_kind(name) == "matmul")
    may_be_batched = work.operator_named(classify.is_batched_matmul) | ~has_matmul_operator
    is_matmul = (work.kind == "matmul") & may_be_batched

    major = np.flatnonzero(~is_minor)
    before = major[:-2]
    middle = major[1:-1]
    after = major[2:]
    is_attention = is_matmul[before] & is_softmax[middle] & is_matmul[after] & (after - before <= _MAX_BETWEEN_MATMULS)
    is_chosen = np.zeros(len(work), bool)
    for first, last in zip(before[is_attention].tolist(), after[is_attention].tolist(), strict=True):
        is_chosen[first : last + 1] = True

    if work.on_device:
        left_of_matmuls = _LEFT_OF_GPU_ATTENTION_MATMULS
        left_of_softmax = _LEFT_OF_GPU_SOFTMAX
    else:
        left_of_matmuls = _LEFT_OF_CPU_ATTENTION_MATMULS
        left_of_softmax = _LEFT_OF_CPU_SOFTMAX
        # On a CPU, scaled_dot_product_attention with dropout also goes step by step.
        if (is_dropout_mask[1:] & is_softmax[:-1]).any() or (is_dropout_mask & is_chosen).any():
            is_chosen[:] = False
    kept = shares_left(
        work,
        (is_chosen, _LEFT_OF_ATTENTION_ELEMENTWISE),
        (is_chosen & is_matmul, left_of_matmuls),
        (is_chosen & is_softmax, left_of_softmax),
    )
    has_fallen_back = (work.called_by(classify.is_math_attention) & is_chosen).any()
    return Waste(is_chosen, {"fused_attention": kept}, "math_attention" if has_fallen_back else "attention")


def find_fp32(work: Work, rates: Rates, is_unclaimed: Mask, in_optimizer: Mask) -> Waste:
    """Find matmuls, convolutions and attention that leave a GPU's tensor cores unused."""
    peaks = rates.flops_per_second
    knows_peaks = rates.source != "best_seen"
    has_tensor_cores = work.on_device and (not knows_peaks or peaks["16-bit"] > peaks["fp32"])
    is_chosen = is_unclaimed & work.is_heavy & (work.precision == "fp32") & has_tensor_cores
    if not is_chosen.any():
        return Waste(is_chosen, {})

    fixes = {}
    has_tf32 = knows_peaks and "tf32" in peaks
    is_low_precision = work.is_heavy & np.isin(work.precision, ("16-bit", "fp8"))
    if work.step_us(is_chosen) > work.step_us(is_low_precision) or not has_tf32:
        # Autocast also halves the bytes of most other kernels, and doubles the rate of those in TF32.
        is_halved = np.isin(work.precision, ("fp32", "tf32")) & ~in_optimizer & (work.kind != "log_softmax")
        in_16_bits: Outcomes | Floats = _LEFT_ON_AN_UNKNOWN_GPU
        if knows_peaks:
            in_16_bits = _left_on_tensor_cores(work, rates, "16-bit", bytes_left=_BYTES_IN_16_BITS / _BYTES_IN_FP32)
        fixes["mixed_precision"] = shares_left(work, (is_halved, _LEFT_WITH_HALF_THE_BYTES), (is_chosen, in_16_bits))
    if has_tf32 and peaks["tf32"] > 0:
        in_tf32 = _left_on_tensor_cores(work, rates, "tf32", bytes_left=1)
        # Fused attention does not follow the TF32 switch.
        fixes["tf32"] = shares_left(work, (is_chosen & (work.kind != "attention"), in_tf32))
    return Waste(is_chosen, fixes, "no_tensor_cores")


def find_misaligned(work: Work, rates: Rates, is_unclaimed: Mask) -> Waste:
    """Find matmuls on tensor cores whose sizes keep them from the fast kernels."""
    is_misaligned = work.named(classify.is_misaligned_kernel) | (work.of_inputs(_has_misaligned_size) > 0)
    reachable_ns: Floats | float = np.nan
    if rates.source != "best_seen":
        reachable_ns = np.maximum(*ideal_ns(work, rates)) / _REACHABLE_SHARE
    likely = np.nan_to_num(reachable_ns / np.maximum(work.duration, 1), nan=_USUAL_LEFT_WHEN_ALIGNED)
    likely = np.clip(likely, _MIN_LEFT_WHEN_ALIGNED, 1)
    is_chosen = is_unclaimed & (work.kind == "matmul") & is_misaligned & (likely < 1) & work.on_device
    kept = shares_left(work, (is_chosen, with_uncertainty(likely, _ALIGNMENT_UNCERTAINTY)))
    return Waste(is_chosen, {"pad_sizes": kept}, "misaligned")


def find_layout_changes(work: Work, is_unclaimed: Mask) -> Waste:
    """Find the work that the channels_last layout would spare.

    A GPU's conversions are kernels of their own. On a CPU they are hidden in the operators, whose strides tell.
    """
    if work.on_device:
        is_chosen = is_unclaimed & (work.kind == "layout")
        kept = shares_left(work, (is_chosen, _LEFT_OF_GPU_LAYOUT_CONVERSIONS))
        return Waste(is_chosen, {"channels_last": kept}, "conversions")
    is_channels_first = work.of_inputs(_is_channels_first_convolution) > 0
    is_usual = work.step_us(is_channels_first) > _MIN_CHANNELS_FIRST_SHARE * work.step_us(work.kind == "convolution")
    is_norm = work.named(classify.is_batch_norm)
    is_pool = work.named(classify.is_max_pool)
    kept = shares_left(
        work,
        (is_channels_first, _LEFT_OF_CPU_CONVOLUTIONS),
        (is_norm, _LEFT_OF_CPU_BATCH_NORMS),
        (is_pool, _LEFT_OF_CPU_MAX_POOLS),
    )
    is_chosen = (is_channels_first | is_norm | is_pool) & is_unclaimed & is_usual
    return Waste(is_chosen, {"channels_last": kept}, "channels_first")


def find_moved_data(work: Work, is_unclaimed: Mask) -> Waste:
    """Find a GPU's kernels that compute nothing. A CPU's copies have the cause `copies` already."""
    is_chosen = is_unclaimed & work.named(classify.is_data_movement_kernel) & work.on_device
    is_chosen &= ~work.called_by(classify.is_layer)
    # An embedding's look-up is a model's own work.
    is_chosen &= ~work.named(lambda name: "embedding" in name.lower() or name.startswith("triton_"))
    if work.step_us(is_chosen & (work.kind == "indexing")) > _MIN_GATHER_SHARE * work.step_us(is_chosen):
        return Waste(is_chosen, {"avoid_gather": shares_left(work, (is_chosen, _LEFT_OF_GATHERS))}, "gather")
    return Waste(is_chosen, {"remove_copies": shares_left(work, (is_chosen, _LEFT_OF_COPIES))}, "copy")


def find_unfused(trace: RankTrace, unclaimed: Intervals) -> tuple[Intervals, Symptom]:
    """Return the part of the unclaimed time that fusing chains of elementwise steps would save, and its symptom.

    Fused, a chain takes about as long as its longest step.
    """
    table = trace.table
    if trace.has_device:
        rows = trace.device_rows[trace.is_device_compute]
        is_fusible_name = table.name_flags(_is_fusible_kernel)
        min_chain = _MIN_GPU_CHAIN
        min_step_ns = 0
    else:
        rows = trace.host.rows[trace.top_operators]
        is_fusible_name = table.name_flags(classify.is_fusible_operator)
        min_chain = _MIN_CPU_CHAIN
        min_step_ns = SMALL_WORK_NS
    rows = rows[np.lexsort((table.start[rows], table.lane[rows]))]
    positions = np.flatnonzero(table.duration[rows] >= min_step_ns)
    rows = rows[positions]
    if len(rows) < min_chain:
        return Intervals.none(), Symptom()

    duration = table.duration[rows]
    is_fusible = is_fusible_name[table.name[rows]]
    is_adjacent = (np.diff(table.lane[rows]) == 0) & (np.diff(positions) <= _MAX_SMALL_OPS_IN_A_CHAIN + 1)
    begins_chain = ~np.append(False, is_fusible[1:] & is_fusible[:-1] & is_adjacent)
    chain = np.cumsum(begins_chain) - 1
    is_saved = is_fusible & (np.bincount(chain)[chain] >= min_chain)
    is_saved &= unclaimed.within(table.start[rows], table.end(rows)) > 0
    longest_of_each_chain = np.lexsort((-duration, chain))[begins_chain]
    is_saved[longest_of_each_chain] = False
    if not is_saved.any():
        return Intervals.none(), Symptom()

    named_by = rows.copy()
    if trace.has_device:
        operators = trace.kernel_operator[np.searchsorted(trace.device_rows, rows)]
        named_by[operators >= 0] = trace.host.rows[operators[operators >= 0]]
    event = costliest_event(table, named_by[is_saved], duration[is_saved])
    time = Intervals.of(table, rows[is_saved]) & unclaimed
    return time, Symptom(time.total / 1e3, int(is_saved.sum()), event.name, event=event)


def _left_on_tensor_cores(work: Work, rates: Rates, precision: str, bytes_left: float) -> Floats:
    """Return the share of each fp32 piece's time that is left at another precision, for each outcome."""
    is_convolution = work.operator_named(classify.is_convolution) | (work.kind == "convolution")
    floor = np.where(work.kind == "attention", _MIN_LEFT_OF_ATTENTION, _MIN_LEFT_OF_MATMUL)
    floor[is_convolution] = _MIN_LEFT_OF_CONVOLUTION
    peaks = rates.flops_per_second
    by_rate = _PEAK_RATIO_SLOPE * peaks["fp32"] / peaks[precision] + _PEAK_RATIO_OFFSET
    _, memory_ns = ideal_ns(work, rates)
    by_bytes = np.nan_to_num(memory_ns) * bytes_left / _REACHABLE_SHARE / np.maximum(work.duration, 1)
    return with_uncertainty(np.maximum(np.maximum(floor, by_rate), by_bytes), _TENSOR_CORE_UNCERTAINTY)


def _has_misaligned_size(name: str, inputs: Inputs) -> bool:
    if classify.operator_kind(name) != "matmul" or inputs.element_bytes(1) != _BYTES_IN_16_BITS:
        return False
    # The number of rows need not be aligned, so only the right-hand matrix counts.
    _, right = matmul_operands(name, inputs)
    return any(size >= _MIN_SIZE_TO_ALIGN and size % _ALIGNMENT for size in right[-2:])


def _is_channels_first_convolution(name: str, inputs: Inputs) -> bool:
    """Return whether no tensor of a convolution is in channels_last. One is enough for it to work in that layout."""
    if classify.operator_kind(name) != "convolution":
        return False
    channel_strides = []
    # The tensors come first: the input and the weight, with the gradient before them in the backward pass.
    for shape, strides in zip(inputs.shapes[:3], inputs.strides, strict=False):
        # With one channel or one pixel, both layouts are the same.
        if len(shape) == len(strides) == 4 and shape[1] > 1 and shape[2:] != [1, 1]:
            channel_strides.append(strides[1])
    return bool(channel_strides) and 1 not in channel_strides


def _is_fusible_kernel(name: str) -> bool:
    return not name.startswith("aten::") and classify.kernel_kind(name) in ("elementwise", "reduction")
