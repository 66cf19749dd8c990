"""Set a rank's own work, which is its step less its communication, against that of its peers.

Its peers are the ranks that matched collectives join it to. Arrays are by rank, step and column.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from profiler.analysis.across_ranks.graph import COLUMN, COLUMNS
from profiler.analysis.across_ranks.replay import Scenario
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


def own_times(model: Model, scenario: Scenario | None = None) -> Any:
    return (model.graph.by_step(scenario.work()) if scenario else model.times) * _counted(model)


def _counted(model: Model) -> Any:
    # In the first release's summaries, waits are known and most of the work is not.
    is_older = any(rank.skeleton is None for rank in model.ranks)
    return IS_OWN | (is_older & (np.array(COLUMNS) == "unknown"))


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


def levelled(model: Model, scenario: Scenario, excess: Any, usual_of: Any) -> Scenario:
    """Take `excess`, by rank and step, off the ranks' work, where that is above their peers'."""
    if not (stretches := _Stretches.of(model, scenario)).match_across_ranks:
        own = own_times(model, scenario)
        return scenario.scaled(1 - _removed(own, among_peers(model, own, usual_of), excess) / np.maximum(own, 1e-9))
    return stretches.changed_by(-_removed(stretches.own, among_peers(model, stretches.own, usual_of), excess))


def shared_evenly(model: Model, scenario: Scenario) -> Scenario:
    """Each rank keeps its steady difference from its peers, and what moves from step to step is shared out."""
    stretches = _Stretches.of(model, scenario)
    usual = stretches.own.mean(1, keepdims=True)
    moving = stretches.own - usual
    if stretches.match_across_ranks:
        shared = among_peers(model, moving, lambda values: values.mean(0))
    else:
        shared = among_peers(model, moving.sum(2, keepdims=True), lambda values: values.mean(0))
        shared = shared * usual / np.maximum(usual.sum(2, keepdims=True), 1e-9)
    return stretches.changed_by(np.maximum(shared - moving, -stretches.own))


def _removed(own: Any, usual: Any, excess: Any) -> Any:
    above = np.maximum(own - usual, 0)
    return above * np.minimum(np.maximum(excess, 0) / np.maximum(above.sum(2), 1e-9), 1)[:, :, None]


@dataclass
class _Stretches:
    """Work by rank, step, and stretch between two collectives. Where in a step a rank is late decides who waits."""

    scenario: Scenario
    cell: Any
    own: Any
    whole: Any
    match_across_ranks: bool

    @classmethod
    def of(cls, model: Model, scenario: Scenario) -> "_Stretches":
        graph = model.graph
        stretch, across_ranks, across_steps = graph.stretches()
        stretch *= across_ranks or across_steps
        shape, work = (*model.times.shape[:2], int(stretch.max()) + 1), scenario.work()
        cell = np.ravel_multi_index((graph.rank, graph.step, stretch), shape)
        own, whole = (
            np.bincount(cell, times, prod(shape)).reshape(shape) for times in (work @ _counted(model), work.sum(1))
        )
        return cls(scenario, cell, own, whole, across_ranks)

    def changed_by(self, change: Any) -> Scenario:
        return self.scenario.scaled_by_point((1 + change / np.maximum(self.whole, 1e-9)).ravel()[self.cell])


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
