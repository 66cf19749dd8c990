"""Find the forward pass that activation checkpointing runs again during the backward pass, and what it costs."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.rank.computation.work import Outcomes, Waste, Work, shares_left
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.rank_trace import LONG_STRETCH_NS, RankTrace
from profiler.analysis.rank_summary import Recomputation
from profiler.trace import classify
from profiler.trace.table import Ints, Mask

# About half of what an operator reads and writes is a tensor that the backward pass needs.
_ACTIVATION_SHARE_OF_BYTES = 0.5
# The size of activations is estimated from shapes, and can be off by a factor of two.
_USABLE_SPARE_MEMORY = 0.5
# Recomputed operators this close together count as one stretch on the host, with the Python between them.
_OPERATOR_GAP_NS = LONG_STRETCH_NS // 10
# The time that a fix saves, as a multiple of the time of the recomputation that it removes.
_SAVING_FACTORS = Outcomes(0.7, 1, 1.3)


@dataclass
class Recomputed:
    is_chosen: Mask
    """Whether each piece of work is recomputation."""
    on_host: Intervals
    facts: Recomputation | None
    """None if nothing is recomputed."""


def find_recomputed(work: Work, spare_bytes: int | None) -> Recomputed:
    """Find the operators of the forward pass that run inside autograd's nodes.

    Autograd numbers only operators that run with gradients on, which those of a backward formula do not.
    """
    trace = work.trace
    host = trace.host
    top = trace.top_operators
    autograd_node = host.nearest(top, trace.host_named(classify.is_autograd_node))
    in_backward = autograd_node >= 0
    has_number = trace.table.sequence[host.rows[top]] >= 0
    # A reentrant checkpoint inside another turns gradients off again.
    is_nested = host.nearest(top, trace.host_named(classify.is_reentrant_checkpoint)) >= 0
    is_candidate = in_backward & (has_number | is_nested)
    is_layer = trace.host_named(classify.is_forward_only)[top]
    is_recomputed = is_candidate & np.isin(autograd_node, autograd_node[is_candidate & is_layer])
    operators = top[is_recomputed]
    if not len(operators):
        return Recomputed(np.zeros(len(work), bool), Intervals.none(), None)

    is_chosen = host.nearest(work.operator, host.mask_of(operators)) >= 0
    forward_layers = top[is_layer & ~in_backward]
    recomputed_layers = top[is_layer & is_recomputed]
    # Recomputed layers with no forward layer between them belong to one backward pass.
    forward_layers_before = np.searchsorted(
        np.sort(trace.host_start(forward_layers)), trace.host_start(recomputed_layers)
    )
    backward_passes = len(np.unique(forward_layers_before))
    repeated = _share_repeated(trace, forward_layers, recomputed_layers)
    # Without shapes no bytes are known, and the sum is 0.
    recomputed_bytes = float(np.nansum(work.bytes[is_chosen]) * _ACTIVATION_SHARE_OF_BYTES)
    activation_bytes = recomputed_bytes * (1 - repeated) / backward_passes
    facts = Recomputation(round(activation_bytes) or None, spare_bytes, round(repeated, 3))
    return Recomputed(is_chosen, trace.host_time(operators, bridge=_OPERATOR_GAP_NS), facts)


def recomputation_waste(work: Work, recomputed: Recomputed) -> Waste:
    """Return the fixes for recomputation. It is only waste as far as memory has room for the dropped activations."""
    facts = recomputed.facts
    if facts is None:
        return Waste(recomputed.is_chosen, {})
    share_that_fits = 1.0
    if facts.spare_bytes is not None and facts.activation_bytes:
        share_that_fits = min(_USABLE_SPARE_MEMORY * facts.spare_bytes / facts.activation_bytes, 1)

    removed_shares = {}
    if facts.repeated >= thresholds.MIN_SHARE_OF_CAUSE:
        removed_shares["checkpoint_once"] = facts.repeated
    fix_by_memory = "remove_checkpointing" if share_that_fits == 1 else "checkpoint_less"
    removed_shares[fix_by_memory] = facts.repeated + share_that_fits * (1 - facts.repeated)

    waste = Waste(recomputed.is_chosen, {})
    for fix, share in removed_shares.items():
        waste.kept[fix] = shares_left(work, (recomputed.is_chosen, 1 - share * np.array(_SAVING_FACTORS)))
    if min(removed_shares.values()) == 1:
        waste.on_host = recomputed.on_host
    return waste


def _share_repeated(trace: RankTrace, forward_layers: Ints, recomputed_layers: Ints) -> float:
    """Return the share of the recomputed layers that are recomputed for a second time.

    With one checkpoint inside another, a layer runs more often in the backward pass than in the forward pass.
    """

    def count_calls(nodes: Ints) -> Counter[tuple[int, int]]:
        names = trace.host.name[nodes].tolist()
        shapes = trace.table.dims[trace.host.rows[nodes]].tolist()
        return Counter(zip(names, shapes, strict=True))

    forward_calls = count_calls(forward_layers)
    extra_calls = count_calls(recomputed_layers) - forward_calls
    return sum(count for call, count in extra_calls.items() if forward_calls[call]) / len(recomputed_layers)
