"""Set each piece of computation against what its FLOPs and bytes would take at the device's rates.

This also finds decoding that is bound by memory, since it reads all weights for only a few tokens.
"""

from collections import Counter
from math import prod

import numpy as np

from profiler.analysis.hardware import PRECISIONS, CpuRates, gpu_rates
from profiler.analysis.rank.computation.work import Outcomes, Work
from profiler.analysis.rank.device import device_properties
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.nesting import Floats
from profiler.analysis.rank.operator_costs import Inputs, matmul_operands
from profiler.analysis.rank.operators import shape_text
from profiler.analysis.rank_summary import Decoding, OperatorLimit, Rates, Roofline
from profiler.trace import classify
from profiler.trace.table import Mask

# A roofline lists this many of the largest operators that were judged, and this many that were not.
_MAX_OPERATORS = 40
_MAX_UNJUDGED = 5
# With FLOPs for less of the time in matmuls, convolutions and attention, an MFU would be far too low.
_MIN_FLOPS_COVERAGE = 0.8
# A boost clock or a part in the cache can beat the stated rate by this much.
_MAX_SHARE_OF_LIMIT = 1.15
# Smaller tensors may be in a cache, so their rate says nothing of the memory's.
_UNCACHED_BYTES = 8e6

# Below this part of decoding, reading the weights is not what bounds it.
_MIN_DECODING_SHARE = 0.4
# Up to this many rows, a matmul takes little longer than reading its weights. A GPU's rates tell its own figure.
_FREE_ROWS_ON_A_CPU = 4
_FREE_ROWS_ON_A_GPU = 64
# That figure is this share of the rows at which a 16-bit matmul's FLOPs take as long as its bytes.
_FREE_SHARE_OF_BALANCED_ROWS = 0.5
# The gain of decoding is estimated for a batch this many times as large.
_BATCH_FACTOR = 4
# At worst, the matmuls' time grows by this factor more than their rows would suggest.
_WORST_MATMUL_GROWTH = 1.5
# Attention and the elementwise steps grow with the batch, as far as they fill the device. Launches do not.
_GROWTH_OF_OTHER_WORK = Outcomes(_BATCH_FACTOR, _BATCH_FACTOR * 0.75, _BATCH_FACTOR / 2)


def find_rates(work: Work, cpu_rates: CpuRates | None) -> Rates:
    """Return the device's rates. The best rates in the trace stand in for those that are not known."""
    rates = None
    if work.on_device:
        rates = gpu_rates(device_properties(work.table))
    elif cpu_rates:
        rates = Rates("measured", cpu_rates.flops_per_second, cpu_rates.bytes_per_second)
    if rates is None:
        rates = Rates("best_seen", {}, None)
        for precision in PRECISIONS:
            if best_rate := _best_rate(work, work.needed_flops, work.precision == precision):
                rates.flops_per_second[precision] = best_rate
    if rates.bytes_per_second is None:
        rates.bytes_per_second = _best_rate(work, work.bytes, work.bytes >= _UNCACHED_BYTES)
    return rates


def ideal_ns(work: Work, rates: Rates) -> tuple[Floats, Floats]:
    """Return for each piece the time of its FLOPs and the time of its bytes, or NaN where that cannot be told."""
    peak_rate = np.full(len(work), np.nan)
    for precision, rate in rates.flops_per_second.items():
        peak_rate[work.precision == precision] = rate
    compute_ns = np.where(work.needed_flops == 0, 0, work.needed_flops / peak_rate * 1e9)
    memory_ns = work.bytes / (rates.bytes_per_second or np.nan) * 1e9
    # A piece that has FLOPs can be judged by them alone.
    return compute_ns, np.where(work.needed_flops > 0, np.nan_to_num(memory_ns), memory_ns)


def draw_roofline(work: Work, rates: Rates, is_recomputed: Mask) -> Roofline | None:
    """Judge each distinct operator with its inputs against its limit. Returns None if there is no computation."""
    if not len(work):
        return None

    def by_signature(values: Floats) -> Floats:
        return np.bincount(work.signature, values, len(work.signatures)).astype(float)

    compute_ns, memory_ns = ideal_ns(work, rates)
    time_ns = by_signature(work.duration)
    share_of_limit = by_signature(np.maximum(compute_ns, memory_ns)) / np.maximum(time_ns, 1)
    # Far beyond the limit, its tensors were in a cache or we have counted wrongly. Neither shows that it is efficient.
    is_judged = share_of_limit <= _MAX_SHARE_OF_LIMIT
    is_compute_bound = by_signature(compute_ns) >= by_signature(memory_ns)
    step_flops = by_signature(work.needed_flops) / work.steps
    step_bytes = by_signature(np.nan_to_num(work.bytes)) / work.steps
    _, first_piece = np.unique(work.signature, return_index=True)

    operators = []
    largest_first = np.argsort(-time_ns * is_judged, kind="stable")
    for signature in largest_first[: min(_MAX_OPERATORS, is_judged.sum())].tolist():
        name, text = work.signatures[signature]
        operator = OperatorLimit(
            name=name,
            shapes=shape_text(text),
            precision=str(work.precision[first_piece[signature]]),
            step_us=round(float(time_ns[signature] / 1e3 / work.steps), 3),
            flops=float(step_flops[signature]),
            bytes=float(step_bytes[signature]),
            bound="compute" if is_compute_bound[signature] else "memory",
            share_of_limit=round(min(float(share_of_limit[signature]), 1), 3),
        )
        operators.append(operator)

    least_ns = (np.minimum(share_of_limit, 1) * time_ns)[is_judged].sum()
    return Roofline(
        rates=rates,
        compute_bound_us=round(work.step_us((is_judged & is_compute_bound)[work.signature]), 3),
        memory_bound_us=round(work.step_us((is_judged & ~is_compute_bound)[work.signature]), 3),
        unjudged_us=round(work.step_us(~is_judged[work.signature]), 3),
        least_us=round(float(least_ns / 1e3 / work.steps), 3),
        model_flops=_model_flops(work, is_recomputed),
        operators=operators,
        unjudged=_largest_names(work, ~is_judged[work.signature]),
    )


def find_decoding(work: Work, rates: Rates, passes: Intervals) -> Decoding | None:
    """Return the matmuls of these passes that only read their weights, and what a larger batch would give."""
    free_rows = _free_rows(work, rates)
    rows = work.of_inputs(_matmul_rows)
    is_decoding = passes.holds(work.table.start[work.rows])
    is_reading = is_decoding & (rows > 0) & (rows <= free_rows) & (work.bytes > 0)
    reading_ns = int(work.duration[is_reading].sum())
    passes_ns = passes.total
    if not reading_ns or reading_ns < _MIN_DECODING_SHARE * passes_ns:
        return None
    batch = int(np.bincount(rows[is_reading].astype(np.int64), work.duration[is_reading]).argmax())
    other_ns = int(work.duration[is_decoding & ~is_reading].sum())

    def speed_up(matmul_growth: float, other_growth: float) -> float:
        longer_passes_ns = passes_ns + reading_ns * (matmul_growth - 1) + other_ns * (other_growth - 1)
        return round(_BATCH_FACTOR * passes_ns / longer_passes_ns, 1)

    likely_growth = (free_rows + _BATCH_FACTOR * batch) / (free_rows + batch)
    worst_growth = min(_WORST_MATMUL_GROWTH * likely_growth, _BATCH_FACTOR)
    return Decoding(
        batch=batch,
        step_us=work.step_us(is_reading),
        share_of_decoding=round(min(reading_ns / passes_ns, 1), 3),
        bytes_per_second=float(work.bytes[is_reading].sum() / reading_ns * 1e9),
        larger_batch=_BATCH_FACTOR * batch,
        speed_up=(
            speed_up(worst_growth, _GROWTH_OF_OTHER_WORK.worst),
            speed_up(likely_growth, _GROWTH_OF_OTHER_WORK.likely),
            speed_up(1, _GROWTH_OF_OTHER_WORK.best),
        ),
    )


def _best_rate(work: Work, amounts: Floats, is_chosen: Mask) -> float | None:
    """Return the highest amount a second that any distinct operator among the chosen pieces reaches."""
    is_chosen = is_chosen & (amounts > 0)
    totals = np.bincount(work.signature[is_chosen], amounts[is_chosen])
    times_ns = np.bincount(work.signature[is_chosen], work.duration[is_chosen])
    return float((totals / np.maximum(times_ns, 1)).max(initial=0) * 1e9) or None


def _model_flops(work: Work, is_recomputed: Mask) -> float | None:
    """Return a step's FLOPs without recomputation, or None if too few of them are known."""
    has_flops = work.flops > 0
    if work.step_us(has_flops) >= _MIN_FLOPS_COVERAGE * work.step_us(work.is_heavy) > 0:
        return float(work.flops[has_flops & ~is_recomputed].sum() / work.steps)
    return None


def _largest_names(work: Work, is_chosen: Mask) -> list[tuple[str, float]]:
    """Return the names with most time in a step among the chosen pieces. A kernel has its operator's, if it has one."""
    table = work.table
    operator_names = np.append(work.trace.host.name, 0)[work.operator]
    names = np.where(work.operator_named(classify.is_tensor_operator), operator_names, table.name[work.rows])
    totals_ns = np.bincount(names[is_chosen], work.duration[is_chosen])
    step_us = Counter[str]()
    for name in np.flatnonzero(totals_ns).tolist():
        step_us[table.names[name]] = round(totals_ns[name] / 1e3 / work.steps)
    return [(name, float(time_us)) for name, time_us in step_us.most_common(_MAX_UNJUDGED)]


def _free_rows(work: Work, rates: Rates) -> int:
    """Return the number of rows up to which a matmul takes little longer than reading its weights."""
    if rates.source == "data_sheet" and rates.bytes_per_second:
        return round(rates.flops_per_second["16-bit"] / rates.bytes_per_second * _FREE_SHARE_OF_BALANCED_ROWS)
    return _FREE_ROWS_ON_A_GPU if work.on_device else _FREE_ROWS_ON_A_CPU


def _matmul_rows(name: str, inputs: Inputs) -> int:
    """Return the rows of a matmul with a matrix of weights, and 0 for any other operator."""
    if classify.operator_kind(name) != "matmul":
        return 0
    left, right = matmul_operands(name, inputs)
    return prod(left[:-1]) if len(right) == 2 and left else 0
