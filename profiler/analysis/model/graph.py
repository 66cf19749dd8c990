"""
Run the graph again with something changed, to see how long a step would take.

All ranks' skeletons as one graph, in which a point that needs a collective depends on every arrival at it.

What ties the ranks' skeletons together.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from profiler.analysis.causes import BEFORE, BETTER_KERNELS, COLUMN, COLUMNS, columns
from profiler.analysis.model.matching import Matching, depends_on_last
from profiler.analysis.rank_summary import Skeleton

Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]
Flags = NDArray[np.bool_]


@dataclass(slots=True)
class Link:
    """One collective on all of its ranks, or a send with its receive. Arrays have one entry for each rank."""

    kind: str
    """The collective, or `send`, in which the sender comes first."""
    ranks: Indexes
    calls: Indexes
    """What the rank's skeleton calls it."""
    last: int
    """Which of them came last."""
    transfer_us: float
    latency_us: Floats
    """How long after the transfer the rank's call ended. NaN where it does not depend on the last to come."""
    bytes: int | None = None


def links_of(matching: Matching) -> list[Link]:
    links = []
    for match in matching.matches:
        # A send's event lasts until it is waited for, so its transfer shows only as the receiver's latency.
        transfer = 0.0 if match.kind == "send" else match.transfer
        ends = [one.call.start_us + one.call.duration_us + matching.shifts[one.rank] for one in match.members]
        latency = [
            max(end - match.last_arrival - transfer, 0) if depends_on_last(match, end) else np.nan for end in ends
        ]
        links.append(
            Link(
                kind=match.kind,
                ranks=np.array([one.rank for one in match.members]),
                calls=np.array([one.number for one in match.members]),
                last=match.last,
                transfer_us=transfer,
                latency_us=np.array(latency),
                bytes=match.members[0].call.bytes,
            )
        )
    return links


def join(count: int, groups: list[list[int]]) -> Indexes:
    """For each of `count` ranks a number, which is the same for all that a chain of these groups joins."""
    roots = list(range(count))

    def root(rank: int) -> int:
        while roots[rank] != rank:
            roots[rank] = roots[roots[rank]]
            rank = roots[rank]
        return rank

    for first, *others in set(map(tuple, groups)):
        for rank in others:
            roots[root(rank)] = root(first)
    return np.array([root(rank) for rank in range(count)])


BEGIN, ARRIVE, NEED, END = b"bane"
NO_LINK = -1


class Graph:
    """Points are numbered rank by rank, in order of time. Times are microseconds on one clock."""

    def __init__(self, skeletons: list[Skeleton], links: list[Link], shifts: list[float]) -> None:
        """`shifts` is what to add to each rank's times to put all on one clock."""
        self.skeletons, self.links, self.shifts = skeletons, links, shifts
        self.rank_count = len(skeletons)
        chosen = _common_steps(skeletons)
        self.first = np.append(0, np.cumsum([len(points) for points in chosen]))
        """Each rank's first point, and one past the last rank's last."""
        self.rank = np.repeat(np.arange(self.rank_count), np.diff(self.first))

        def joined(values: Callable[[Skeleton], ArrayLike]) -> NDArray[np.generic]:
            pairs = zip(skeletons, chosen, strict=True)
            return np.concatenate([np.asarray(values(one))[points] for one, points in pairs])

        self.kind = joined(_kinds).astype(np.uint8)
        self.refers_to = joined(lambda one: one.refers_to).astype(np.int64)
        self.waited = joined(lambda one: one.waited_us).astype(float)
        self.at = joined(lambda one: one.at_us).astype(float) + np.array(shifts)[self.rank]
        self.work = np.zeros((len(self.at), len(COLUMNS)))
        """The time since the point before, by cause. Waiting for a collective is not in it."""
        for index, (skeleton, points) in enumerate(zip(skeletons, chosen, strict=True)):
            for cause, times in skeleton.work_us.items():
                column = COLUMN.get(cause, COLUMN["unknown"])
                self.work[self.first[index] : self.first[index + 1], column] += np.asarray(times)[points]
        begun = np.cumsum(self.kind == BEGIN)
        self.step = begun - begun[self.first[:-1]][self.rank]
        """Each point's step, counted from its rank's first."""
        self.steps = self.step[self.first[1:] - 1] + 1
        linked = self._link()
        self.component = join(self.rank_count, [link.ranks.tolist() for link in linked])
        """Ranks have the same number here if a chain of collectives, sends and receives joins them."""
        self.pipeline = join(self.rank_count, [link.ranks.tolist() for link in linked if link.kind == "send"])
        """And here if they are stages of one pipeline."""
        self.has_pipeline = len(set(self.pipeline.tolist())) < self.rank_count
        self._add_late_starts()
        self.means = self.for_one_step(self.work)
        """As recorded, by rank and column."""
        self.step_of_rank = np.bincount(self.rank, self.work.sum(1) + self.waited) / self.steps
        self.step_us = float(self.step_of_rank.max())

    def by_step(self, work: Floats) -> Floats:
        """Add up `work`, which is by point and column, by rank, step and column."""
        times = np.zeros((self.rank_count, int(self.steps.max()), len(COLUMNS)))
        begins = np.flatnonzero(self.kind == BEGIN)
        times[self.rank[begins], self.step[begins]] = np.add.reduceat(work, begins)
        return times

    def for_one_step(self, work: Floats) -> Floats:
        """The mean of `work` by rank and column."""
        return np.add.reduceat(work, self.first[:-1]) / self.steps[:, None]

    def step_numbers(self, rank: int) -> list[int]:
        points = slice(self.first[rank], self.first[rank + 1])
        return self.refers_to[points][self.kind[points] == BEGIN].tolist()

    def _link(self) -> list[Link]:
        """Returns the links that lie within the steps that all ranks have."""
        width = 1 + max(
            [int(self.refers_to[self.kind == ARRIVE].max(initial=0))] + [one.calls.max() for one in self.links]
        )
        arrival_of, need_of = np.full((2, self.rank_count, width), -1)
        for kind, table in ((ARRIVE, arrival_of), (NEED, need_of)):
            points = np.flatnonzero((self.kind == kind) & (self.refers_to < width))
            table[self.rank[points], self.refers_to[points]] = points
        self.link = np.full(len(self.at), NO_LINK)
        self.latency = self.waited.copy()
        """What a point of need still waits once its collective is done. Without a link, that is all of its wait."""
        self.last_point = np.full(len(self.links), -1)
        self.transfer = np.zeros(len(self.links))
        self.order_at = self.at.copy()
        linked = []
        for number, link in enumerate(self.links):
            arrivals, needs = arrival_of[link.ranks, link.calls], need_of[link.ranks, link.calls]
            if arrivals.min() < 0:
                continue
            waits = (needs >= 0) & ~np.isnan(link.latency_us)
            needs = needs[waits]
            self.transfer[number] = link.transfer_us
            self.link[arrivals] = self.link[needs] = number
            self.latency[needs] = np.minimum(self.waited[needs], link.latency_us[waits])
            self.last_point[number] = arrivals[link.last]
            self.order_at[arrivals] = np.minimum(self.at[arrivals], self.at[needs].min(initial=np.inf) - 1e-4)
            linked.append(link)
        # Clocks are a little off, and every arrival must still come before the needs that depend on it.
        for first, beyond in zip(self.first[:-1], self.first[1:], strict=True):
            self.order_at[first:beyond] = np.minimum.accumulate(self.order_at[first:beyond][::-1])[::-1]
        return linked

    def _add_late_starts(self) -> None:
        length, began = np.bincount(self.rank, self.work.sum(1) + self.waited), self.at[self.first[:-1]]
        longest, earliest = np.zeros(len(length)), np.full(len(length), np.inf)
        np.maximum.at(longest, self.component, length)
        np.minimum.at(earliest, self.component, began)
        late = np.minimum(longest[self.component] - length, began - earliest[self.component])
        self.work[self.first[:-1], COLUMN[BEFORE]] = late


def _kinds(skeleton: Skeleton) -> NDArray[np.uint8]:
    return np.frombuffer(skeleton.kinds.encode(), np.uint8)


def _common_steps(skeletons: list[Skeleton]) -> list[Indexes]:
    """Each rank's points in the steps that all ranks have, or all of them if they have none in common."""
    numbers = []
    for skeleton in skeletons:
        begins = _kinds(skeleton) == BEGIN
        numbers.append(np.asarray(skeleton.refers_to)[begins][np.cumsum(begins) - 1])
    common = list(set.intersection(*(set(own.tolist()) for own in numbers)))
    return [np.flatnonzero(np.isin(own, common)) if common else np.arange(len(own)) for own in numbers]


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
