"""Chains of elementwise steps. Fused, a chain takes about as long as its longest step."""

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.culprits import costliest_event
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank_summary import Symptom
from profiler.analysis.thresholds import MOST_SMALL_OPS_IN_A_CHAIN, SMALL_WORK_NS
from profiler.trace import work_kinds


def find_unfused(activity: Activity, open_time: Intervals) -> tuple[Intervals, Symptom]:
    """The part of `open_time` that fusing would save."""
    table = activity.table
    if activity.has_device:
        rows, shortest, least_ns = activity.device_rows[activity.is_device_compute], 2, 0
        is_simple = table.name_flags(lambda name: not name.startswith("aten::") and _is_simple_kernel(name))
    else:
        rows, shortest, least_ns = activity.host.rows[activity.top_operators], 3, SMALL_WORK_NS
        is_simple = table.name_flags(work_kinds.is_fusible_operator)
    rows = rows[np.lexsort((table.start[rows], table.lane[rows]))]
    position = np.flatnonzero(table.duration[rows] >= least_ns)
    if len(rows := rows[position]) < shortest:
        return Intervals.none(), Symptom()
    is_next = (np.diff(table.lane[rows]) == 0) & (np.diff(position) <= MOST_SMALL_OPS_IN_A_CHAIN + 1)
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
    return work_kinds.kernel_kind(name) in ("elementwise", "reduction")
