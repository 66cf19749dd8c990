"""The part of computation that better kernels would save. Both figures are estimates, from names and shapes."""

import json
from dataclasses import dataclass

import numpy as np

from profiler.analysis.peaks import peak_flops
from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.flops import count_flops
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.operators import shape_text
from profiler.analysis.thresholds import SMALL_WORK_NS
from profiler.trace import classify
from profiler.trace.table import ARGUMENTS_MARK, Ints

# A good matmul reaches about this much of a device's peak. On an unknown device we take it to be twice as fast.
_REACHABLE_SHARE = 0.6
_ASSUMED_SAVING = 0.5
_ALIGNMENT = 8
_LEAST_SIZE = 64
_MOST_BETWEEN_MATMULS = 8


@dataclass
class Waste:
    time: Intervals
    count: int = 0
    culprit: str = ""
    kind: str | None = None


def find_unfused(activity: Activity) -> Waste:
    """A fused chain of elementwise steps takes about as long as its longest one. Fused attention has none of them."""
    table = activity.table
    if activity.has_device:
        rows, kind_of, shortest = activity.device_rows[activity.is_device_compute], classify.kernel_kind, 2
    else:
        top = activity.top_operators
        rows = activity.host.rows[top[activity.host.duration[top] >= SMALL_WORK_NS]]
        kind_of, shortest = classify.operator_kind, 3
    if len(rows) < shortest:
        return Waste(Intervals.none())
    rows = rows[np.lexsort((table.start[rows], table.lane[rows]))]
    names, index = np.unique(table.name[rows], return_inverse=True)
    kind = np.array([kind_of(table.names[name]) for name in names])[index]
    is_simple, duration = np.isin(kind, ("elementwise", "reduction")), table.duration[rows]
    continues = np.append(False, is_simple[1:] & is_simple[:-1] & (np.diff(table.lane[rows]) == 0))
    chain = np.cumsum(~continues) - 1
    is_saved = is_simple & (np.bincount(chain)[chain] >= shortest)
    is_saved[np.lexsort((-duration, chain))[np.flatnonzero(~continues)]] = False
    in_attention = _between_attention_matmuls(kind)
    is_saved |= in_attention
    if not is_saved.any():
        return Waste(Intervals.none())
    named_by = rows.copy()
    if activity.has_device:
        owner = activity.launching_operator[np.searchsorted(activity.device_rows, rows)]
        named_by[owner >= 0] = activity.host.rows[owner[owner >= 0]]
    culprit = table.names[int(np.bincount(table.name[named_by[is_saved]], duration[is_saved]).argmax())]
    is_attention = 2 * duration[in_attention].sum() > duration[is_saved].sum()
    return Waste(
        Intervals.of(table, rows[is_saved]), int(is_saved.sum()), culprit, "attention" if is_attention else None
    )


def _between_attention_matmuls(kind: Ints) -> Ints:
    """A softmax that only elementwise steps part from a matmul on either side."""
    is_between, others = np.zeros(len(kind), bool), np.flatnonzero(kind != "elementwise")
    found = (kind[others[:-2]] == "matmul") & (kind[others[1:-1]] == "softmax") & (kind[others[2:]] == "matmul")
    for before, after in zip(others[:-2][found].tolist(), others[2:][found].tolist(), strict=True):
        is_between[before + 1 : after] = after - before <= _MOST_BETWEEN_MATMULS
    return is_between


def find_slow_matmuls(activity: Activity, device_name: str | None) -> Waste:
    """Matmuls that cannot use a device's tensor cores well."""
    table, host = activity.table, activity.host
    is_product = activity.host_named(classify.is_matrix_product)
    owner = host.nearest(activity.launch, is_product)
    is_chosen = activity.is_device_compute & (owner >= 0)
    if not is_chosen.any():
        return Waste(Intervals.none())
    rows, owner = activity.device_rows[is_chosen], owner[is_chosen]
    keys = np.stack([table.name[rows], host.name[owner], table.dims[host.rows[owner]]], 1)
    distinct, index = np.unique(keys, axis=0, return_inverse=True)
    index = index.ravel()
    times, counts = np.bincount(index, table.duration[rows]), np.bincount(index)
    peak, savings, faults = peak_flops(device_name), np.zeros(len(distinct)), {}
    for at, (kernel, operator, dims) in enumerate(distinct.tolist()):
        if fault := _fault_of(table.names[kernel], table.texts[dims]):
            flops = count_flops(table.names[operator], table.texts[dims])
            best = flops * counts[at] / (_REACHABLE_SHARE * peak) * 1e9 if flops and peak else None
            # A small matmul would stay far below the peak whatever its sizes.
            savings[at] = _ASSUMED_SAVING if best is None else np.clip(1 - best / max(times[at], 1), 0, 0.75)
            faults[at] = f"{table.names[operator]} {shape_text(table.texts[dims])}".strip(), fault
    if not savings.any():
        return Waste(Intervals.none())
    saved = Intervals.covering(
        table.start[rows], table.start[rows] + (table.duration[rows] * savings[index]).astype(np.int64)
    )
    return Waste(saved, int(counts[savings > 0].sum()), *faults[int((times * savings).argmax())])


def _fault_of(kernel: str, inputs: bytes) -> str | None:
    if classify.kernel_kind(kernel) != "matmul":
        return None
    if classify.is_kernel_without_tensor_cores(kernel):
        return "no_tensor_cores"
    dims, _, types = inputs.partition(ARGUMENTS_MARK)
    odd = []
    if b"Half" in types or b"BFloat16" in types:
        try:
            # The number of rows need not be aligned, so only the right-hand matrix counts.
            right = [sizes for sizes in json.loads(dims) if len(sizes) > 1][-1][-2:]
            odd = [size for size in right if size >= _LEAST_SIZE and size % _ALIGNMENT]
        except (ValueError, TypeError, LookupError, RecursionError):
            pass
    return "misaligned" if odd or classify.is_misaligned_kernel(kernel) else None
