"""
Chains of elementwise steps. Fused, a chain takes about as long as its longest step.

Kernels for which there are better ones. docs/computation.md says where the figures of each fix come from.
"""

import numpy as np

from profiler.analysis.rank.activity import Activity, costliest_event
from profiler.analysis.rank.computation.roofline import least_ns
from profiler.analysis.rank.computation.work import Floats, Waste, Work, around, leaving
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.operator_costs import Inputs, product_operands
from profiler.analysis.rank_summary import Rates, Symptom
from profiler.analysis.thresholds import MAX_SMALL_OPS_IN_A_CHAIN, SMALL_WORK_NS
from profiler.trace import classify
from profiler.trace.table import Mask

_MAX_BETWEEN_MATMULS = 10
# After a large operator has emptied the CPU's caches, even a view can take long enough to count as work.
_SLOW_VIEW_NS = 200_000
_ALIGNMENT, _MIN_ALIGNED_SIZE = 8, 64
# A good matmul reaches about this much of a device's peak.
_REACHABLE_SHARE = 0.6
# However fast the tensor cores are, this much of a kernel's time in fp32 is left. Convolutions also convert layouts.
_MIN_KEPT = {"matmul": 0.13, "attention": 0.2, "convolution": 0.4}
_HALF_THE_BYTES = (0.95, 0.65, 0.5)
_ON_AN_UNKNOWN_DEVICE = (0.85, 0.45, 0.15)


def find_stepwise_attention(work: Work) -> Waste:
    """A softmax that only elementwise steps part from a batched matmul on either side, forward or backward."""
    is_mask = work.called_by(classify.is_random_mask)
    is_slow_view = (work.kind == "other") & (work.duration < _SLOW_VIEW_NS) & (not work.on_device)
    others = np.flatnonzero(~np.isin(work.kind, ("elementwise", "copy", "dropout")) & ~is_mask & ~is_slow_view)
    is_product = (work.kind == "matmul") & (
        work.owned_by(classify.is_batched_product)
        | ~work.owned_by(lambda name: classify.operator_kind(name) == "matmul")
    )
    before, middle, after = others[:-2], others[1:-1], others[2:]
    found = is_product[before] & (work.kind[middle] == "softmax") & is_product[after]
    found &= after - before <= _MAX_BETWEEN_MATMULS
    is_chosen = np.zeros(len(work), bool)
    for first, last in zip(before[found].tolist(), after[found].tolist(), strict=True):
        is_chosen[first : last + 1] = True
    if work.on_device:
        products, softmax = (1.1, 0.6, 0.25), (0.15, 0.03, 0.0)
    else:
        # With long sequences and small heads, the matmuls spend most of their time on the scores' memory.
        products, softmax = (1.7, 1.2, 0.5), (0.7, 0.35, 0.1)
        # On a CPU, scaled_dot_product_attention with dropout also goes step by step.
        is_chosen &= not (is_mask[1:] & (work.kind[:-1] == "softmax")).any() and not (is_mask & is_chosen).any()
    kept = leaving(
        work,
        (is_chosen, (0.1, 0, 0)),
        (is_chosen & is_product, products),
        (is_chosen & (work.kind == "softmax"), softmax),
    )
    has_fallen_back = (work.called_by(classify.is_math_attention) & is_chosen).any()
    return Waste(is_chosen, {"fused_attention": kept}, "math_attention" if has_fallen_back else "attention")


def find_fp32(work: Work, rates: Rates, is_open: Mask, in_optimizer: Mask) -> Waste:
    """Matmuls, convolutions and attention that leave a GPU's tensor cores unused."""
    peaks, is_known = rates.flops_per_second, rates.source != "best_seen"
    has_tensor_cores = work.on_device and (not is_known or peaks["16-bit"] > peaks["fp32"])
    is_chosen = is_open & work.is_heavy & (work.precision == "fp32") & has_tensor_cores
    if not is_chosen.any():
        return Waste(is_chosen, {})
    fixes = {}
    if work.step_us(is_chosen) > work.step_us(work.is_heavy & np.isin(work.precision, ("16-bit", "fp8"))) or not (
        is_known and "tf32" in peaks
    ):
        # Autocast also halves the bytes of most other kernels, and doubles the rate of those in TF32.
        is_wide = np.isin(work.precision, ("fp32", "tf32")) & ~in_optimizer & (work.kind != "log_softmax")
        faster = _at_a_higher_rate(work, rates, "16-bit", bytes_kept=0.5) if is_known else _ON_AN_UNKNOWN_DEVICE
        fixes["mixed_precision"] = leaving(work, (is_wide, _HALF_THE_BYTES), (is_chosen, faster))
    if is_known and peaks.get("tf32", 0) > 0:
        # Fused attention does not follow the TF32 switch.
        fixes["tf32"] = leaving(
            work, (is_chosen & (work.kind != "attention"), _at_a_higher_rate(work, rates, "tf32", 1))
        )
    return Waste(is_chosen, fixes, "no_tensor_cores")


def _at_a_higher_rate(work: Work, rates: Rates, precision: str, bytes_kept: float) -> Floats:
    """Tensor cores come nearer to a low peak than the plain cores do, and less near to a high one."""
    is_convolution = work.owned_by(classify.is_convolution) | (work.kind == "convolution")
    least = np.where(work.kind == "attention", _MIN_KEPT["attention"], _MIN_KEPT["matmul"])
    least = np.where(is_convolution, _MIN_KEPT["convolution"], least)
    by_rate = 0.75 * rates.flops_per_second["fp32"] / rates.flops_per_second[precision] + 0.08
    by_bytes = np.nan_to_num(least_ns(work, rates)[1]) * bytes_kept / _REACHABLE_SHARE / np.maximum(work.duration, 1)
    return around(np.maximum(np.maximum(least, by_rate), by_bytes), worst=1.6, best=0.6)


def find_misaligned(work: Work, rates: Rates, is_open: Mask) -> Waste:
    """Matmuls on tensor cores whose sizes keep them from the fast kernels."""
    has_odd_size = work.of_inputs(_has_odd_size) > 0
    is_chosen = is_open & (work.kind == "matmul") & (work.named(classify.is_misaligned_kernel) | has_odd_size)
    best = np.maximum(*least_ns(work, rates)) / _REACHABLE_SHARE if rates.source != "best_seen" else np.nan
    # A small matmul would stay far below the peak whatever its sizes.
    likely = np.clip(np.nan_to_num(best / np.maximum(work.duration, 1), nan=0.6), 0.35, 1)
    is_chosen &= (likely < 1) & work.on_device
    return Waste(is_chosen, {"pad_sizes": leaving(work, (is_chosen, around(likely, 1.5, 0.75)))}, "misaligned")


def _has_odd_size(name: str, inputs: Inputs) -> bool:
    """The number of rows need not be aligned, so only the right-hand matrix counts."""
    if classify.operator_kind(name) != "matmul" or inputs.element_bytes(1) != 2:
        return False
    return any(size >= _MIN_ALIGNED_SIZE and size % _ALIGNMENT for size in product_operands(name, inputs)[1][-2:])


def find_layout_changes(work: Work, is_open: Mask) -> Waste:
    """A GPU's conversions are kernels of their own. On a CPU they are hidden in the operators, whose strides tell."""
    if work.on_device:
        is_chosen = is_open & (work.kind == "layout")
        return Waste(is_chosen, {"channels_last": leaving(work, (is_chosen, (0.5, 0.05, 0.0)))}, "conversions")
    is_convolution = work.of_inputs(_is_channels_first) > 0
    is_usual = 2 * work.step_us(is_convolution) > work.step_us(work.kind == "convolution")
    is_norm, is_pool = work.named(classify.is_batch_norm), work.named(classify.is_max_pool)
    kept = leaving(work, (is_convolution, (1.02, 0.9, 0.75)), (is_norm, (1.1, 0.8, 0.5)), (is_pool, (0.3, 0.13, 0.08)))
    return Waste((is_convolution | is_norm | is_pool) & is_open & is_usual, {"channels_last": kept}, "channels_first")


def _is_channels_first(name: str, inputs: Inputs) -> bool:
    """One tensor in channels_last is enough for a convolution to work in it."""
    tensors = zip(inputs.shapes[:3], inputs.strides[:3], strict=False)
    telling = [
        strides
        for shape, strides in tensors
        if len(shape) == len(strides) == 4 and shape[1] > 1 and shape[2:] != [1, 1]
    ]
    return classify.operator_kind(name) == "convolution" and bool(telling) and all(one[1] != 1 for one in telling)


def find_moved_data(work: Work, is_open: Mask) -> Waste:
    """Kernels that compute nothing. An embedding's look-up is a model's own work. A CPU's copies have a cause."""
    is_chosen = is_open & work.named(classify.is_moving_kernel) & ~work.called_by(classify.is_layer) & work.on_device
    is_chosen &= ~work.named(lambda name: "embedding" in name.lower() or name.startswith("triton_"))
    if 2 * work.step_us(is_chosen & (work.kind == "indexing")) > work.step_us(is_chosen):
        return Waste(is_chosen, {"avoid_gather": leaving(work, (is_chosen, (0.7, 0.2, 0.0)))}, "gather")
    return Waste(is_chosen, {"remove_copies": leaving(work, (is_chosen, (0.8, 0.4, 0.0)))}, "copy")


def find_unfused(activity: Activity, open_time: Intervals) -> tuple[Intervals, Symptom]:
    """The part of `open_time` that fusing would save."""
    table = activity.table
    if activity.has_device:
        rows, shortest, least_ns = activity.device_rows[activity.is_device_compute], 2, 0
        is_simple = table.name_flags(lambda name: not name.startswith("aten::") and _is_simple_kernel(name))
    else:
        rows, shortest, least_ns = activity.host.rows[activity.top_operators], 3, SMALL_WORK_NS
        is_simple = table.name_flags(classify.is_fusible_operator)
    rows = rows[np.lexsort((table.start[rows], table.lane[rows]))]
    position = np.flatnonzero(table.duration[rows] >= least_ns)
    if len(rows := rows[position]) < shortest:
        return Intervals.none(), Symptom()
    is_next = (np.diff(table.lane[rows]) == 0) & (np.diff(position) <= MAX_SMALL_OPS_IN_A_CHAIN + 1)
    is_simple, duration = is_simple[table.name[rows]], table.duration[rows]
    continues = np.append(False, is_simple[1:] & is_simple[:-1] & is_next)
    chain = np.cumsum(~continues) - 1
    is_saved = (
        is_simple & (np.bincount(chain)[chain] >= shortest) & (open_time.within(table.start[rows], table.end(rows)) > 0)
    )
    is_saved[np.lexsort((-duration, chain))[np.flatnonzero(~continues)]] = False
    if not is_saved.any():
        return Intervals.none(), Symptom()
    named_by = rows.copy()
    if activity.has_device:
        owner = activity.kernel_operator[np.searchsorted(activity.device_rows, rows)]
        named_by[owner >= 0] = activity.host.rows[owner[owner >= 0]]
    event = costliest_event(table, named_by[is_saved], duration[is_saved])
    time = Intervals.of(table, rows[is_saved]) & open_time
    return time, Symptom(time.total / 1e3, int(is_saved.sum()), event.name, event=event)


def _is_simple_kernel(name: str) -> bool:
    return classify.kernel_kind(name) in ("elementwise", "reduction")
