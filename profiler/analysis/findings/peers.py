"""Set a rank's own work, which is its step less its communication, against that of its peers.

Its peers are the ranks that matched collectives join it to. Arrays are by rank, step and column.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from profiler.analysis.across_ranks.graph import COLUMN, COLUMNS
from profiler.analysis.findings.model import Model

COMPUTE = [COLUMN[name] for name in ("compute", "unfused", "slow_matmul")]
# Time that a trace does not explain may be a wait, so it is nobody's work.
IS_OWN = np.array([name not in ("communication", "unknown") for name in COLUMNS])


def all_level(model: Model, but: str) -> Any:
    """Factors that bring every rank down to its peers in each cause but one."""
    own = own_times(model)
    factors = np.minimum(among_peers(model, own, low_median) / np.maximum(own, 1e-9), 1)
    factors[:, :, ~IS_OWN] = factors[:, :, COLUMN[but]] = 1
    return factors


def own_times(model: Model) -> Any:
    own = model.times * IS_OWN
    if any(rank.skeleton is None for rank in model.ranks):
        # In the first release's summaries, waits are known and most of the work is not.
        own[:, :, COLUMN["unknown"]] = model.times[:, :, COLUMN["unknown"]]
    return own


def low_median(values: Any) -> Any:
    return np.sort(values, 0)[(len(values) - 1) // 2]


def among_peers(model: Model, values: Any, summarise: Any) -> Any:
    """For each rank, a summary of `values` over the ranks that it is joined to."""
    result, members = np.empty_like(values), defaultdict(list)
    for rank, component in enumerate(model.graph.component.tolist()):
        members[component].append(rank)
    for ranks in members.values():
        result[ranks] = summarise(values[ranks])
    return result


def levelling(own: Any, usual: Any, excess: Any) -> Any:
    """Factors that take `excess` off each rank's steps, from the causes in which it is above its peers."""
    above = np.maximum(own - usual, 0)
    removed = above * np.minimum(np.maximum(excess, 0) / np.maximum(above.sum(2), 1e-9), 1)[:, :, None]
    return 1 - removed / np.maximum(own, 1e-9)


def largest_cause(extra: Any) -> str:
    by_cause = {name: extra[column] for name, column in COLUMN.items() if column not in COMPUTE}
    by_cause["compute"] = extra[COMPUTE].sum()
    return max(by_cause, key=lambda name: by_cause[name])


def stage_count(model: Model, rank: int) -> int:
    """How many ranks are in a chain of sends and receives with this one."""
    neighbours = defaultdict(set)
    for match in model.graph.matches:
        if match.kind == "send":
            sender, receiver = (member.rank for member in match.members)
            neighbours[sender].add(receiver)
            neighbours[receiver].add(sender)
    chain, new = set[int](), {rank}
    while new:
        chain |= new
        new = {neighbour for one in new for neighbour in neighbours[one]} - chain
    return len(chain)
