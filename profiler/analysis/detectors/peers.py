"""Set a rank's own work, which is its step less its communication, against that of the ranks that it is joined to."""

from collections import defaultdict
from collections.abc import Callable
from math import prod

import numpy as np

from profiler.analysis.causes import COLUMN, COLUMNS, COMPUTE, columns
from profiler.analysis.model.graph import ARRIVE, BEGIN, END, Flags, Floats, Graph, Indexes, Scenario
from profiler.analysis.model.step_model import StepModel

Summarise = Callable[[Floats], Floats]


def own_times(model: StepModel, scenario: Scenario) -> Floats:
    """By rank, step and column."""
    return (model.times if scenario is model.job else model.graph.by_step(scenario.work)) * _is_own(model)


def _is_own(model: StepModel) -> Flags:
    """Time that a trace does not explain may be a wait. The first release's summaries explain only the waits."""
    is_older = any(rank.trace and rank.trace.skeleton is None for rank in model.ranks)
    return np.array([name != "communication" and (is_older or name != "unknown") for name in COLUMNS])


def low_median(values: Floats) -> Floats:
    return np.sort(values, 0)[(len(values) - 1) // 2]


def low_quartile(values: Floats) -> Floats:
    return np.sort(values, 0)[(len(values) - 1) // 4]


def mean(values: Floats) -> Floats:
    return values.mean(0)


def among(groups: Indexes, values: Floats, summarise: Summarise) -> Floats:
    """For each rank, a summary of `values` over the ranks that have its number in `groups`."""
    result, members = np.empty_like(values), defaultdict(list)
    for rank, group in enumerate(groups.tolist()):
        members[group].append(rank)
    for ranks in members.values():
        result[ranks] = summarise(values[ranks])
    return result


def largest_cause(extra: Floats) -> str:
    """`extra` is by column."""
    by_cause = {name: extra[column] for name, column in COLUMN.items() if name not in COMPUTE}
    by_cause["compute"] = extra[columns(*COMPUTE)].sum()
    return max(by_cause, key=lambda name: by_cause[name])


class Stretches:
    """Own work by rank, step, and stretch between two collectives. Where in a step a rank is late decides who waits.

    The methods return what each point's work is multiplied by.
    """

    def __init__(self, model: StepModel, scenario: Scenario) -> None:
        graph = self._graph = model.graph
        is_arrival = graph.kind == ARRIVE
        before = np.cumsum(is_arrival) - is_arrival
        stretch = before - before[graph.kind == BEGIN][np.cumsum(graph.kind == BEGIN) - 1]
        self.replicas = graph.component * graph.rank_count + _stages(graph)
        """Ranks have the same number here if they have the same place in their pipelines, or are in none."""
        counts = np.zeros(model.times.shape[:2])
        counts[graph.rank[graph.kind == END], graph.step[graph.kind == END]] = stretch[graph.kind == END]
        if (counts != among(self.replicas, counts[:, :1], low_median)).any():
            stretch *= 0  # A stretch is not the same work in every step and replica, so steps are taken whole.
        shape = (*counts.shape, int(stretch.max()) + 1)
        self._cell = np.ravel_multi_index((graph.rank, graph.step, stretch), shape)
        self._own = np.bincount(self._cell, scenario.work @ _is_own(model), prod(shape)).astype(float).reshape(shape)
        self._whole = np.bincount(self._cell, scenario.work.sum(1), prod(shape)).astype(float).reshape(shape)

    def levelled(self, is_chosen: Flags, usual_of: Summarise) -> Floats:
        """The chosen ranks lose what they do beyond their peers."""
        own, total = self._own, self._own.sum(2)
        excess = np.maximum(total - among(self._graph.component, total, usual_of), 0) * is_chosen[:, None]
        above = np.maximum(own - among(self.replicas, own, usual_of), 0)
        # Without a replica that is on time, nothing says where in the step the excess is.
        above = np.where(above.sum(2, keepdims=True) >= excess[:, :, None] / 2, above, own)
        return self._factors(own - above * np.minimum(excess / np.maximum(above.sum(2), 1e-9), 1)[:, :, None])

    def shared_among_peers(self) -> Floats:
        """The work must still be done, so each rank gets an equal part."""
        total = self._own.sum(2, keepdims=True)
        shape = among(self.replicas, self._own.mean(1, keepdims=True), mean)
        shape /= np.maximum(shape.sum(2, keepdims=True), 1e-9)
        return self._factors(shape * among(self._graph.component, total, mean))

    def shared_among_stages(self) -> Floats:
        total = self._own.sum((1, 2))
        return self._factors(
            self._own * (among(self._graph.pipeline, total, mean) / np.maximum(total, 1e-9))[:, None, None]
        )

    def _factors(self, wanted: Floats) -> Floats:
        return (1 + (wanted - self._own) / np.maximum(self._whole, 1e-9)).ravel()[self._cell]


def _stages(graph: Graph) -> Indexes:
    """Each rank's place in its pipeline, which is the order in which the first microbatch reaches them."""
    sends = [number for number, link in enumerate(graph.links) if link.kind == "send" and graph.last_point[number] >= 0]
    stage: dict[int, int] = {}
    for number in sorted(sends, key=lambda number: graph.at[graph.last_point[number]]):
        sender, receiver = graph.links[number].ranks.tolist()
        stage.setdefault(receiver, stage.setdefault(sender, 0) + 1)
    return np.array([stage.get(rank, 0) for rank in range(graph.rank_count)])
