"""The forward pass that activation checkpointing runs again during the backward pass."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.computation.work import Waste, Work, leaving
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank_summary import Recomputation
from profiler.analysis.thresholds import LONG_STRETCH_NS
from profiler.trace import classify
from profiler.trace.table import Ints, Mask


@dataclass
class Recomputed:
    is_chosen: Mask
    on_host: Intervals
    facts: Recomputation | None


def find_recomputed(work: Work, spare_bytes: int | None) -> Recomputed:
    """Autograd numbers only operators that run with gradients on, which a backward formula's do not."""
    activity, host, table = work.activity, work.activity.host, work.table
    top = activity.top_operators
    node = host.nearest(top, activity.host_named(classify.is_autograd_node))
    # A reentrant checkpoint inside another turns gradients off again.
    is_nested = host.nearest(top, activity.host_named(classify.is_reentrant_checkpoint)) >= 0
    is_numbered = (node >= 0) & ((table.sequence[host.rows[top]] >= 0) | is_nested)
    is_layer = activity.host_named(classify.is_forward_only)[top]
    again = top[is_numbered & np.isin(node, node[is_numbered & is_layer])]
    if not len(again):
        return Recomputed(np.zeros(len(work), bool), Intervals.none(), None)
    is_again = np.zeros(len(host), bool)
    is_again[again] = True
    is_chosen = host.nearest(work.owner, is_again) >= 0
    forward, layers = top[is_layer & (node < 0)], top[is_layer & is_again[top]]
    starts = table.start[host.rows]
    passes = len(np.unique(np.searchsorted(np.sort(starts[forward]), starts[layers])))
    repeated = _share_repeated(activity, forward, layers)
    kept = _saved_bytes(work, is_chosen) * (1 - repeated) / passes
    facts = Recomputation(round(kept) or None, spare_bytes, round(repeated, 3))
    return Recomputed(is_chosen, activity.host_time(again, bridge=LONG_STRETCH_NS // 10), facts)


def _share_repeated(activity: Activity, forward: Ints, again: Ints) -> float:
    """With one checkpoint inside another, a layer runs more often in the backward pass than in the forward pass."""
    host = activity.host

    def calls(nodes: Ints) -> Counter[tuple[int, int]]:
        return Counter(zip(host.name[nodes].tolist(), activity.table.dims[host.rows[nodes]].tolist(), strict=True))

    once = calls(forward)
    return sum(count for key, count in (calls(again) - once).items() if once[key]) / len(again)


def _saved_bytes(work: Work, is_chosen: Mask) -> float:
    """About half of what an operator reads and writes is a tensor that the backward pass needs. 0 without shapes."""
    return float(np.nansum(work.bytes[is_chosen]) / 2)


def as_waste(work: Work, recomputed: Recomputed) -> Waste:
    """Checkpointing is only waste as far as memory has room for the activations that it drops."""
    facts, is_chosen = recomputed.facts, recomputed.is_chosen
    if facts is None:
        return Waste(is_chosen, {})
    fits = 1.0
    if facts.spare_bytes is not None and facts.activation_bytes:
        fits = min(thresholds.USABLE_SPARE_MEMORY * facts.spare_bytes / facts.activation_bytes, 1)
    saved = {"remove_checkpointing" if fits == 1 else "checkpoint_less": facts.repeated + fits * (1 - facts.repeated)}
    if facts.repeated >= thresholds.MIN_SHARE_OF_CAUSE:
        saved = {"checkpoint_once": facts.repeated, **saved}
    kept = {fix: leaving(work, (is_chosen, 1 - share * np.array([0.7, 1, 1.3]))) for fix, share in saved.items()}
    return Waste(is_chosen, kept, on_host=recomputed.on_host if min(saved.values()) == 1 else Intervals.none())
