"""Who allocated the blocks that are alive at one moment: the operator, the module and the line."""

from collections import Counter

import numpy as np

from profiler.analysis.memory_summary import PARTS
from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.locator import NOWHERE, Locator
from profiler.analysis.rank.memory.blocks import BEFORE, Blocks
from profiler.analysis.rank.modules import Modules
from profiler.analysis.rank.nesting import on_axis
from profiler.analysis.rank_summary import Holder
from profiler.trace.classify import Kind
from profiler.trace.table import Ints, Mask

OUTSIDE_OPERATORS = "(outside any operator)"
BEFORE_CAPTURE = "(allocated before the capture)"
_HOLDERS = 40


def allocating_operators(activity: Activity, events: Ints) -> Ints:
    """Names of the operators that the program called: the innermost one would nearly always be `aten::empty`."""
    allocations, host = activity.table.allocations, activity.host
    inner = host.enclosing(on_axis(allocations.lane[events], allocations.time[events]))
    is_top = np.zeros(len(host), bool)
    is_top[activity.top_operators] = True
    top = host.nearest(inner, is_top)
    node = np.where(top >= 0, top, host.nearest(inner, host.kind != Kind.RUNTIME))
    return np.append(host.name, -1)[node]


def holders_of(activity: Activity, locator: Locator, modules: Modules, blocks: Blocks, is_chosen: Mask) -> list[Holder]:
    """Of the chosen blocks that the capture has allocated, largest first."""
    allocations, names = activity.table.allocations, [*activity.table.names, OUTSIDE_OPERATORS]
    chosen = np.flatnonzero(is_chosen & (blocks.born != BEFORE))
    events = blocks.events[blocks.born[chosen]]
    time, lane = allocations.time[events], allocations.lane[events]
    spots, nodes = locator.of_moments(time, lane), activity.host.enclosing(on_axis(lane, time))
    is_inside = np.append(activity.host.kind == Kind.OPERATOR, False)[nodes]
    spots[is_inside] = locator.of_calls(nodes[is_inside])
    held = Counter[tuple[int, str | None, str | None, str]]()
    columns = (allocating_operators(activity, events), spots, blocks.size[chosen], blocks.part[chosen])
    for module, operator, spot, size, part in zip(
        modules.names_at(on_axis(lane, time)), *(column.tolist() for column in columns), strict=True
    ):
        held[operator, module, None if spot == NOWHERE else locator.spots[spot].where, PARTS[part]] += size
    return [Holder(names[operator], size, *rest) for (operator, *rest), size in held.most_common(_HOLDERS)]
