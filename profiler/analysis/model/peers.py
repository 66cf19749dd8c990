"""Set a rank's own work, which is its step less its communication, against that of the ranks that it is joined to."""

from collections import defaultdict
from collections.abc import Callable
from math import prod

import numpy as np

from profiler.analysis.causes import COLUMN, COLUMNS, COMPUTE, IDLE, Cause, columns
from profiler.analysis.model.graph import ARRIVE, BEGIN, END, Flags, Floats, Graph, Indexes, Scenario
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.thresholds import TINY

Statistic = Callable[[Floats], Floats]
"""Reduces values over their first axis, which is that of the ranks."""
_MIN_LOCATED_SHARE = 0.5
"""If a rank's replicas show where less of its extra work is, that work is taken to be spread over its whole step."""


def own_times(model: StepModel, scenario: Scenario) -> Floats:
    """Return the time in own work, by rank, step and cause."""
    times = model.times if scenario is model.job else model.graph.by_step(scenario.work)
    return times * _is_own_work(model)


def _is_own_work(model: StepModel) -> Flags:
    """Return a flag for each cause. Time that a trace does not explain may be a wait, unless all waits are known."""
    is_own = np.ones(len(COLUMNS), bool)
    is_own[columns("communication", IDLE)] = False
    is_own[COLUMN["unknown"]] = any(
        rank.trace and rank.trace.skeleton and rank.trace.skeleton.is_from_totals for rank in model.ranks
    )
    return is_own


def low_median(values: Floats) -> Floats:
    return np.sort(values, 0)[(len(values) - 1) // 2]


def low_quartile(values: Floats) -> Floats:
    return np.sort(values, 0)[(len(values) - 1) // 4]


def mean(values: Floats) -> Floats:
    return values.mean(0)


def among(groups: Indexes, values: Floats, statistic: Statistic) -> Floats:
    """Return for each rank a statistic of `values` over its group. `groups` has each rank's group number."""
    members = defaultdict(list)
    for rank, group in enumerate(groups.tolist()):
        members[group].append(rank)
    result = np.empty_like(values)
    for ranks in members.values():
        result[ranks] = statistic(values[ranks])
    return result


def largest_cause(extra_us: Floats) -> Cause:
    """Return the cause that has most of a rank's extra time. All kinds of computation count as one."""
    by_cause = {cause: extra_us[COLUMN[cause]] for cause in COLUMNS if cause not in COMPUTE}
    by_cause["compute"] = extra_us[columns(*COMPUTE)].sum()
    return max(by_cause, key=lambda cause: by_cause[cause])


class Stretches:
    """Own work by rank, step, and stretch between two collectives. Where in a step a rank is late decides who waits.

    Each method spreads the work in another way, and returns what the work of each point of the graph is multiplied by.
    """

    def __init__(self, model: StepModel, scenario: Scenario) -> None:
        graph = model.graph
        self._graph = graph
        self.replicas = graph.component * graph.rank_count + _stages(graph)
        """Ranks have the same number here if they have the same place in their pipelines, or are in none."""

        is_arrival = graph.kind == ARRIVE
        is_begin = graph.kind == BEGIN
        is_end = graph.kind == END
        earlier_arrivals = np.cumsum(is_arrival) - is_arrival
        stretch = earlier_arrivals - earlier_arrivals[is_begin][np.cumsum(is_begin) - 1]
        arrivals_in_step = np.zeros(model.times.shape[:2])
        arrivals_in_step[graph.rank[is_end], graph.step[is_end]] = stretch[is_end]
        if (arrivals_in_step != among(self.replicas, arrivals_in_step[:, :1], low_median)).any():
            # A stretch is not the same work in every step and replica, so steps are taken whole.
            stretch = np.zeros_like(stretch)

        self._shape = (*arrivals_in_step.shape, int(stretch.max()) + 1)
        self._cell_of_point = np.ravel_multi_index((graph.rank, graph.step, stretch), self._shape)
        self._own_us = self._by_cell(scenario.work @ _is_own_work(model))
        self._whole_us = self._by_cell(scenario.work.sum(1))

    def levelled(self, is_chosen: Flags, usual_of: Statistic) -> Floats:
        """Take from the chosen ranks what they do beyond their peers."""
        own_us = self._own_us
        total_us = own_us.sum(2)
        excess_us = np.maximum(total_us - among(self._graph.component, total_us, usual_of), 0) * is_chosen[:, None]
        above_us = np.maximum(own_us - among(self.replicas, own_us, usual_of), 0)
        # Without a replica that is on time, nothing says where in the step the excess is.
        is_located = above_us.sum(2, keepdims=True) >= _MIN_LOCATED_SHARE * excess_us[:, :, None]
        above_us = np.where(is_located, above_us, own_us)
        removed_share = np.minimum(excess_us / np.maximum(above_us.sum(2), TINY), 1)
        return self._factors(own_us - above_us * removed_share[:, :, None])

    def shared_among_peers(self) -> Floats:
        """Give each rank an equal part of each step's work, since that work must still be done."""
        total_us = self._own_us.sum(2, keepdims=True)
        profile = among(self.replicas, self._own_us.mean(1, keepdims=True), mean)
        profile /= np.maximum(profile.sum(2, keepdims=True), TINY)
        return self._factors(profile * among(self._graph.component, total_us, mean))

    def shared_among_stages(self) -> Floats:
        """Give each stage of a pipeline an equal part of its work."""
        total_us = self._own_us.sum((1, 2))
        scale = among(self._graph.pipeline, total_us, mean) / np.maximum(total_us, TINY)
        return self._factors(self._own_us * scale[:, None, None])

    def _by_cell(self, by_point: Floats) -> Floats:
        return np.bincount(self._cell_of_point, by_point, prod(self._shape)).astype(float).reshape(self._shape)

    def _factors(self, wanted_us: Floats) -> Floats:
        by_cell = 1 + (wanted_us - self._own_us) / np.maximum(self._whole_us, TINY)
        return by_cell.ravel()[self._cell_of_point]


def _stages(graph: Graph) -> Indexes:
    """Return each rank's place in its pipeline, which is the order in which the first microbatch reaches them."""
    sends = [index for index, link in enumerate(graph.links) if link.kind == "send" and graph.last_point[index] >= 0]
    sends.sort(key=lambda index: graph.at[graph.last_point[index]])
    stages: dict[int, int] = {}
    for index in sends:
        sender, receiver = graph.links[index].ranks.tolist()
        stages.setdefault(sender, 0)
        stages.setdefault(receiver, stages[sender] + 1)
    return np.array([stages.get(rank, 0) for rank in range(graph.rank_count)])
