"""Run the graph again with something changed, to see how long a step would take."""

from dataclasses import dataclass, replace

import numpy as np

from profiler.analysis.causes import BETTER_KERNELS, COLUMN, COLUMNS, columns
from profiler.analysis.model.graph import ARRIVE, NEED, NO_LINK, Graph
from profiler.analysis.model.links import Floats, Indexes

# The host goes on issuing work during these, so less of them does not let it issue faster.
# Kernels that could be fused are not among them, since fusing also spares the host their launches.
_BESIDE_THE_HOST = columns("compute", *BETTER_KERNELS, "copies", "communication", "host_sync")
_DATA = COLUMN["data_loading"]


@dataclass(frozen=True)
class Scenario:
    """The graph's times, some of them changed. A change returns a new one."""

    graph: Graph
    work: Floats
    """By point and column."""
    transfer: Floats
    latency: Floats
    issuing_us: Floats
    """By rank: the host's time for issuing a step to its device, which no faster device can shorten."""
    hidden_us: Floats
    """By rank and column: the host's other time in a step, which the device's work may hide."""
    loader_us: Floats
    """By rank: how long DataLoader workers that are always busy take for a step's data."""
    bubble: float = 1.0
    """How much is left of the time that pipeline stages wait for each other."""

    @classmethod
    def recorded(cls, graph: Graph) -> "Scenario":
        issuing = np.array([skeleton.issuing_us for skeleton in graph.skeletons])
        hidden = np.zeros((graph.rank_count, len(COLUMNS)))
        for rank, skeleton in enumerate(graph.skeletons):
            for cause in skeleton.hidden_us.keys() & COLUMN.keys():
                hidden[rank, COLUMN[cause]] = skeleton.hidden_us[cause]
        # The host's marks are not quite the device's steps.
        fit = np.minimum(graph.step_of_rank / np.maximum(issuing + hidden.sum(1), 1e-9), 1)
        no_floor = np.zeros(graph.rank_count)
        return cls(graph, graph.work, graph.transfer, graph.latency, issuing * fit, hidden * fit[:, None], no_floor)

    def scaled(self, factors: Floats) -> "Scenario":
        """`factors` are by rank and column."""
        changed = self.with_work(self.work * factors[self.graph.rank])
        return replace(changed, hidden_us=self.hidden_us * factors, loader_us=self.loader_us * factors[:, _DATA])

    def with_work(self, work: Floats) -> "Scenario":
        """What the host no longer does, it no longer has to issue."""
        saved = self.graph.for_one_step(self.work - work)
        saved[:, _BESIDE_THE_HOST] = 0
        return replace(self, work=work, issuing_us=self.issuing_us - (saved * (self.hidden_us == 0)).sum(1))

    def with_communication(self, factor: float) -> "Scenario":
        factors = np.ones((self.graph.rank_count, len(COLUMNS)))
        factors[:, COLUMN["communication"]] = factor
        return replace(self.scaled(factors), transfer=self.transfer * factor, latency=self.latency * factor)


class Replay:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # Only a point that has a link needs a turn of its own. The work between two is added up.
        is_kept = graph.link != NO_LINK
        is_kept[graph.first[1:] - 1] = True
        self._points = np.flatnonzero(is_kept)
        self._order = np.argsort(graph.order_at[self._points], kind="stable")
        self._ranks = graph.rank[self._points][self._order].tolist()
        is_send = np.array([*(link.kind == "send" for link in graph.links), False])
        self._without_sends = np.where(is_send[graph.link], NO_LINK, graph.link)
        self.recorded = Scenario.recorded(graph)
        # The model's own small error is in every replay, so it is divided out.
        self._correction = graph.step_us / max(self._step(self.recorded), 1e-9)

    def step_us(self, scenario: Scenario) -> float:
        return max(self._step(scenario) * self._correction, float(scenario.loader_us.max()))

    def _step(self, scenario: Scenario) -> float:
        step = self._longest_step(scenario, self._graph.link)
        if scenario.bubble < 1:
            step -= (1 - scenario.bubble) * (step - self._longest_step(scenario, self._without_sends))
        host = scenario.issuing_us + scenario.hidden_us.sum(1)
        return max(step, float(host.max()))

    def _longest_step(self, scenario: Scenario, link: Indexes) -> float:
        graph, points = self._graph, self._points
        is_linked = link != NO_LINK
        work = np.diff(np.cumsum(scenario.work.sum(1) + scenario.latency * ~is_linked)[points], prepend=0)
        role = (is_linked & (graph.kind == ARRIVE)) + 2 * (is_linked & (graph.kind == NEED))
        by_point = (work, role[points], link[points], (scenario.latency * is_linked)[points])
        in_order = [values[self._order].tolist() for values in by_point]
        transfer, firsts = scenario.transfer.tolist(), graph.first[:-1]
        clocks = (graph.at[firsts] - graph.work[firsts].sum(1)).tolist()
        # The first pass begins where the recorded steps did. The second shows the pace that the job settles into.
        for _ in range(2):
            began, last_arrival = list(clocks), [-np.inf] * len(transfer)
            for rank, duration, part, number, latency in zip(self._ranks, *in_order, strict=True):
                now = clocks[rank] + duration
                if part == 1:
                    if now > last_arrival[number]:
                        last_arrival[number] = now
                elif part == 2 and now < (done := last_arrival[number] + transfer[number]):
                    now = done
                clocks[rank] = now + latency
        return float(((np.array(clocks) - began) / graph.steps).max())
