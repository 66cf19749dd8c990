"""Decoding that reads all weights for only a few tokens, and what a larger batch would give."""

from math import prod

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.computation_summary import Decoding, Rates
from profiler.analysis.hardware.operator_costs import Inputs, product_operands
from profiler.analysis.rank.computation.work import Work
from profiler.analysis.rank.intervals import Intervals
from profiler.trace import work_kinds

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
    if not reading or reading < thresholds.LEAST_DECODING_SHARE * whole:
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
    left, right = product_operands(name, inputs) if work_kinds.operator_kind(name) == "matmul" else ([], [])
    return prod(left[:-1]) if len(right) == 2 and left else 0
