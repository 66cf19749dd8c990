"""
Decoding that reads all weights for only a few tokens, and what a larger batch would give.

Set each piece of computation against what its FLOPs and bytes would take at the device's rates.
"""

from collections import Counter
from math import prod

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.hardware import PRECISIONS, CpuRates, rates_of
from profiler.analysis.rank.computation.work import Floats, Work
from profiler.analysis.rank.device import device_properties
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.operator_costs import Inputs, product_operands
from profiler.analysis.rank.operators import shape_text
from profiler.analysis.rank_summary import Decoding, OperatorLimit, Rates, Roofline
from profiler.trace import classify
from profiler.trace.table import Mask

_MAX_OPERATORS, _MAX_UNJUDGED = 40, 5


def find_rates(work: Work, measured: CpuRates | None) -> Rates:
    """The best rates in the trace stand in for those that are not known."""
    if work.on_device:
        known = rates_of(device_properties(work.table))
    else:
        known = Rates("measured", measured.flops_per_second, measured.bytes_per_second) if measured else None
    rates = known or Rates("best_seen", {}, None)
    for precision in () if known else PRECISIONS:
        if best := _best_rate(work, work.needed_flops, work.precision == precision):
            rates.flops_per_second[precision] = best
    if rates.bytes_per_second is None:
        rates.bytes_per_second = _best_rate(work, work.bytes, work.bytes >= thresholds.UNCACHED_BYTES)
    return rates


def _best_rate(work: Work, amounts: Floats, is_chosen: Mask) -> float | None:
    is_chosen = is_chosen & (amounts > 0)
    totals, times = (np.bincount(work.signature[is_chosen], values[is_chosen]) for values in (amounts, work.duration))
    return float((totals / np.maximum(times, 1)).max(initial=0) * 1e9) or None


def least_ns(work: Work, rates: Rates) -> tuple[Floats, Floats]:
    """For each piece, the time of its FLOPs and the time of its bytes. NaN where that cannot be told."""
    peak = np.full(len(work), np.nan)
    for precision, rate in rates.flops_per_second.items():
        peak[work.precision == precision] = rate
    computing = np.where(work.needed_flops == 0, 0, work.needed_flops / peak * 1e9)
    moving = work.bytes / (rates.bytes_per_second or np.nan) * 1e9
    return computing, np.where(work.needed_flops > 0, np.nan_to_num(moving), moving)


def draw_roofline(work: Work, rates: Rates, is_recomputed: Mask) -> Roofline | None:
    if not len(work):
        return None
    computing, moving = least_ns(work, rates)
    least, count = np.maximum(computing, moving), len(work.signatures)

    def by_signature(values: Floats) -> Floats:
        return np.bincount(work.signature, values, count).astype(float)

    times = by_signature(work.duration)
    nearness = by_signature(least) / np.maximum(times, 1)
    # Far beyond the limit, its tensors were in a cache or we have counted wrongly. Neither shows that it is efficient.
    is_judged = nearness <= thresholds.MAX_SHARE_OF_LIMIT
    by_compute = by_signature(computing) >= by_signature(moving)
    flops, moved = by_signature(work.needed_flops) / work.steps, by_signature(np.nan_to_num(work.bytes)) / work.steps
    first = np.unique(work.signature, return_index=True)[1]
    operators = [
        OperatorLimit(
            name=work.signatures[at][0],
            shapes=shape_text(work.signatures[at][1]),
            precision=str(work.precision[first[at]]),
            step_us=round(float(times[at] / 1e3 / work.steps), 3),
            flops=float(flops[at]),
            bytes=float(moved[at]),
            bound="compute" if by_compute[at] else "memory",
            share_of_limit=round(min(float(nearness[at]), 1), 3),
        )
        for at in np.argsort(-times * is_judged, kind="stable")[: min(_MAX_OPERATORS, is_judged.sum())].tolist()
    ]
    has_flops = work.flops > 0
    is_covered = work.step_us(has_flops) >= thresholds.FLOPS_COVERAGE * work.step_us(work.is_heavy) > 0
    return Roofline(
        rates=rates,
        compute_bound_us=round(work.step_us((is_judged & by_compute)[work.signature]), 3),
        memory_bound_us=round(work.step_us((is_judged & ~by_compute)[work.signature]), 3),
        unjudged_us=round(work.step_us(~is_judged[work.signature]), 3),
        least_us=round(float((np.minimum(nearness, 1) * times)[is_judged].sum() / 1e3 / work.steps), 3),
        model_flops=float(work.flops[has_flops & ~is_recomputed].sum() / work.steps) if is_covered else None,
        operators=operators,
        unjudged=_largest_names(work, ~is_judged[work.signature]),
    )


def _largest_names(work: Work, is_chosen: Mask) -> list[tuple[str, float]]:
    """Of operators, and of kernels that have none."""
    table, times = work.table, Counter[str]()
    own = table.name[work.rows]
    names = np.where(work.owned_by(classify.is_tensor_operator), np.append(work.activity.host.name, 0)[work.owner], own)
    totals = np.bincount(names[is_chosen], work.duration[is_chosen])
    for name in np.flatnonzero(totals).tolist():
        times[table.names[name]] = round(totals[name] / 1e3 / work.steps)
    return [(name, float(time)) for name, time in times.most_common(_MAX_UNJUDGED)]


_LARGER = 4
# Up to this many rows, a matmul takes little longer than reading its weights. A GPU's rates tell its own figure.
_FREE_ROWS_ON_A_CPU, _FREE_ROWS_ON_A_GPU = 4, 64


def find_decoding(work: Work, rates: Rates, passes: Intervals) -> Decoding | None:
    free_rows = _FREE_ROWS_ON_A_GPU if work.on_device else _FREE_ROWS_ON_A_CPU
    if rates.source == "data_sheet" and rates.bytes_per_second:
        free_rows = round(rates.flops_per_second["16-bit"] / rates.bytes_per_second / 2)
    rows, is_decoding = work.of_inputs(_rows), passes.holds(work.table.start[work.rows])
    is_chosen = is_decoding & (rows > 0) & (rows <= free_rows) & (work.bytes > 0)
    reading, whole = int(work.duration[is_chosen].sum()), passes.total
    if not reading or reading < thresholds.MIN_DECODING_SHARE * whole:
        return None
    batch = int(np.bincount(rows[is_chosen].astype(np.int64), work.duration[is_chosen]).argmax())
    others = int(work.duration[is_decoding & ~is_chosen].sum())
    # Attention and the elementwise steps grow with the batch, as far as they fill the device. Launches do not.
    growth = (free_rows + _LARGER * batch) / (free_rows + batch)
    outcomes = ((min(1.5 * growth, _LARGER), _LARGER), (growth, _LARGER * 0.75), (1, _LARGER / 2))
    low, likely, high = (
        _LARGER * whole / (whole + reading * (own - 1) + others * (rest - 1)) for own, rest in outcomes
    )
    return Decoding(
        batch=batch,
        step_us=work.step_us(is_chosen),
        share_of_decoding=round(min(reading / whole, 1), 3),
        bytes_per_second=float(work.bytes[is_chosen].sum() / reading * 1e9),
        larger_batch=_LARGER * batch,
        speed_up=(round(low, 1), round(likely, 1), round(high, 1)),
    )


def _rows(name: str, inputs: Inputs) -> int:
    """Of a matmul with a matrix of weights, and else 0."""
    left, right = product_operands(name, inputs) if classify.operator_kind(name) == "matmul" else ([], [])
    return prod(left[:-1]) if len(right) == 2 and left else 0
