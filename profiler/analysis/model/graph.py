"""The steps of all ranks as one graph, which can be replayed with changed times to predict the gain of a fix.

Each rank is a chain of points, its skeleton: a step begins, the rank arrives at a collective, it needs the result of a
collective, and the step ends. A `Link` ties the chains together, so that a point which needs a collective depends on
every arrival at it. A `Scenario` holds the graph's times with some of them changed, and `Replay` works out how long a
step takes with those.

A rank here is an index into the list of skeletons, and a column is the index of a cause in `causes.COLUMNS`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from profiler.analysis.causes import BEFORE, BETTER_KERNELS, COLUMN, COLUMNS, columns
from profiler.analysis.model.matching import Match, Matching
from profiler.analysis.rank_summary import Skeleton

Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]
Flags = NDArray[np.bool_]

# The kinds of points, as the bytes of `Skeleton.kinds`.
BEGIN = ord("b")
ARRIVE = ord("a")
NEED = ord("n")
END = ord("e")

NO_LINK = -1
TINY_US = 1e-9
"""This stands in for a time of zero in a division."""

_NO_POINT = -1
_ORDER_MARGIN_US = 1e-4
"""An arrival is sorted at least this far before the points that need its collective."""
_REPLAY_PASSES = 2
"""The first pass begins where the recorded steps did. The second shows the pace that the job settles into."""
_DATA_LOADING = COLUMN["data_loading"]
_WAITING = COLUMN["waiting"]
_OVERLAPS_WITH_ISSUING = columns("compute", *BETTER_KERNELS, "copies", "communication", "host_sync")
"""The host goes on issuing work during these causes, so less of them does not let it issue faster.

Kernels that could be fused are not among them, since fusing also spares the host their launches.
"""

# What a point does in a replay. A point without a link has the role 0, and only adds its work.
_ARRIVES = 1
_WAITS = 2


@dataclass(slots=True)
class Link:
    """One collective on all of its ranks, or a send with its receive. The arrays have one entry for each rank."""

    kind: str
    """The kind of collective, or `send`, in which the sender comes first."""
    ranks: Indexes
    calls: Indexes
    """The number under which each rank's skeleton refers to the call."""
    last: int
    """The index in `ranks` of the rank that came last."""
    transfer_us: float
    latency_us: Floats
    """How long after the transfer the rank's call ended. It is NaN where the call does not depend on the last rank."""
    bytes: int | None = None


def links_of(matching: Matching) -> list[Link]:
    """Return a link for each collective that was matched across ranks."""
    return [_link_of_match(match, matching.shifts_us) for match in matching.matches]


def connected_components(rank_count: int, groups: list[list[int]]) -> Indexes:
    """Return a number for each rank, which is the same for all ranks that a chain of these groups joins."""
    parents = list(range(rank_count))

    def find_root(rank: int) -> int:
        while parents[rank] != rank:
            parents[rank] = parents[parents[rank]]
            rank = parents[rank]
        return rank

    for first, *others in set(map(tuple, groups)):
        for rank in others:
            parents[find_root(rank)] = find_root(first)
    return np.array([find_root(rank) for rank in range(rank_count)])


class Graph:
    """The points of all ranks, in the steps that all of them have recorded.

    Points are numbered rank by rank, in order of time, and an array has one entry for each point unless it says
    otherwise. Times are microseconds on one clock.
    """

    def __init__(self, skeletons: list[Skeleton], links: list[Link], shifts: list[float]) -> None:
        """Build the graph. `shifts` holds what to add to each rank's times to put all ranks on one clock."""
        self.skeletons = skeletons
        self.links = links
        self.shifts = shifts
        self.rank_count = len(skeletons)

        kept_points = _points_in_common_steps(skeletons)
        self.first = np.append(0, np.cumsum([len(points) for points in kept_points]))
        """Each rank's first point, and then one past the last rank's last point."""
        self.rank = np.repeat(np.arange(self.rank_count), np.diff(self.first))
        self.kind = _concatenate(map(_point_kinds, skeletons), kept_points).astype(np.uint8)
        self.refers_to = _concatenate((skeleton.refers_to for skeleton in skeletons), kept_points).astype(np.int64)
        """The number of the step that begins or ends here, or else that of the rank's call."""
        self.waited = _concatenate((skeleton.waited_us for skeleton in skeletons), kept_points).astype(float)
        """How long the rank stood still at a point that needs a collective."""
        local_time_us = _concatenate((skeleton.at_us for skeleton in skeletons), kept_points).astype(float)
        self.at = local_time_us + np.array(shifts)[self.rank]
        """When the rank reached the point."""
        self.work = self._gather_work(kept_points)
        """The time since the point before, by point and column. Waiting for a collective is not in it."""

        steps_begun = np.cumsum(self.kind == BEGIN)
        self.step = steps_begun - steps_begun[self.first[:-1]][self.rank]
        """Each point's step, counted from its rank's first step."""
        self.steps = self.step[self.first[1:] - 1] + 1
        """The number of steps, by rank."""

        self.link = np.full(len(self.at), NO_LINK)
        """The index in `links` of the collective that the point arrives at or needs."""
        self.latency = self.waited.copy()
        """What a point still waits once its collective is done. Without a link, that is its whole wait."""
        self.last_point = np.full(len(links), _NO_POINT)
        """The point at which the last rank arrived, by link."""
        self.transfer = np.zeros(len(links))
        """How long the transfer took, by link."""
        self.sort_time_us = self.at.copy()
        """Sorted by this, every point comes after the points that it depends on."""
        attached = self._attach_links()

        self.component = connected_components(self.rank_count, [link.ranks.tolist() for link in attached])
        """By rank. Ranks have the same number here if a chain of collectives, sends and receives joins them."""
        sends = [link.ranks.tolist() for link in attached if link.kind == "send"]
        self.pipeline = connected_components(self.rank_count, sends)
        """By rank. Ranks have the same number here if they are stages of one pipeline."""
        self.has_pipeline = len(set(self.pipeline.tolist())) < self.rank_count

        self._add_late_starts()
        self.means = self.for_one_step(self.work)
        """The work of a mean step as it was recorded, by rank and column."""
        self.step_of_rank = self._total_us_by_rank() / self.steps
        """The length of a mean step, by rank."""
        self.step_us = float(self.step_of_rank.max())

    def by_step(self, work: Floats) -> Floats:
        """Add up `work`, which is by point and column, into an array by rank, step and column."""
        times_us = np.zeros((self.rank_count, int(self.steps.max()), len(COLUMNS)))
        begins = np.flatnonzero(self.kind == BEGIN)
        times_us[self.rank[begins], self.step[begins]] = np.add.reduceat(work, begins)
        return times_us

    def for_one_step(self, work: Floats) -> Floats:
        """Return the mean of `work`, which is by point and column, for one step, by rank and column."""
        return np.add.reduceat(work, self.first[:-1]) / self.steps[:, None]

    def points_of(self, rank: int) -> slice:
        return slice(self.first[rank], self.first[rank + 1])

    def step_numbers(self, rank: int) -> list[int]:
        """Return the job's own numbers for the rank's steps."""
        points = self.points_of(rank)
        return self.refers_to[points][self.kind[points] == BEGIN].tolist()

    def _gather_work(self, kept_points: list[Indexes]) -> Floats:
        work = np.zeros((len(self.at), len(COLUMNS)))
        for rank, (skeleton, points) in enumerate(zip(self.skeletons, kept_points, strict=True)):
            for cause, times_us in skeleton.work_us.items():
                column = COLUMN.get(cause, COLUMN["unknown"])
                work[self.points_of(rank), column] += np.asarray(times_us)[points]
        return work

    def _attach_links(self) -> list[Link]:
        """Tie the points to the links that lie within the graph's steps, and return those links."""
        highest_arrival = int(self.refers_to[self.kind == ARRIVE].max(initial=0))
        highest_linked = [link.calls.max() for link in self.links]
        call_count = 1 + max([highest_arrival, *highest_linked])
        arrival_of_call = self._points_by_call(ARRIVE, call_count)
        need_of_call = self._points_by_call(NEED, call_count)

        attached = []
        for link_index, link in enumerate(self.links):
            arrivals = arrival_of_call[link.ranks, link.calls]
            if arrivals.min() == _NO_POINT:
                continue
            needs = need_of_call[link.ranks, link.calls]
            is_waiting = (needs != _NO_POINT) & ~np.isnan(link.latency_us)
            needs = needs[is_waiting]
            self.transfer[link_index] = link.transfer_us
            self.link[arrivals] = link_index
            self.link[needs] = link_index
            self.latency[needs] = np.minimum(self.waited[needs], link.latency_us[is_waiting])
            self.last_point[link_index] = arrivals[link.last]
            # Clocks are a little off, and every arrival must still come before the needs that depend on it.
            first_need_us = self.at[needs].min(initial=np.inf)
            self.sort_time_us[arrivals] = np.minimum(self.at[arrivals], first_need_us - _ORDER_MARGIN_US)
            attached.append(link)

        # An arrival that was moved back takes the earlier points of its rank with it.
        for rank in range(self.rank_count):
            points = self.points_of(rank)
            self.sort_time_us[points] = np.minimum.accumulate(self.sort_time_us[points][::-1])[::-1]
        return attached

    def _points_by_call(self, kind: int, call_count: int) -> Indexes:
        """Return the point of this kind for each rank and each of its calls, or `_NO_POINT`."""
        by_call = np.full((self.rank_count, call_count), _NO_POINT)
        points = np.flatnonzero((self.kind == kind) & (self.refers_to < call_count))
        by_call[self.rank[points], self.refers_to[points]] = points
        return by_call

    def _add_late_starts(self) -> None:
        """Give a rank that began after its peers, and took less time than they did, that delay as the cause BEFORE."""
        first_points = self.first[:-1]
        total_us = self._total_us_by_rank()
        began_us = self.at[first_points]
        longest_us = np.zeros(self.rank_count)
        np.maximum.at(longest_us, self.component, total_us)
        earliest_us = np.full(self.rank_count, np.inf)
        np.minimum.at(earliest_us, self.component, began_us)
        late_us = np.minimum(longest_us[self.component] - total_us, began_us - earliest_us[self.component])
        self.work[first_points, COLUMN[BEFORE]] = late_us

    def _total_us_by_rank(self) -> Floats:
        return np.bincount(self.rank, self.work.sum(1) + self.waited).astype(float, copy=False)


@dataclass(frozen=True)
class Scenario:
    """The graph's times, with some of them changed. Each change returns a new scenario."""

    graph: Graph
    work: Floats
    """By point and column."""
    transfer: Floats
    """By link."""
    latency: Floats
    """By point."""
    issuing_us: Floats
    """By rank: the host's time for issuing a step to its GPU, which no faster GPU can shorten."""
    hidden_us: Floats
    """By rank and column: the host's other time in a step, which the GPU's work may hide."""
    loader_us: Floats
    """By rank: how long DataLoader workers that are always busy take for a step's data. No step can be shorter."""
    helper_us: Floats
    """By rank: the same for a thread that is always busy, and for which the rank waits."""
    bubble: float = 1.0
    """The share that is left of the time that pipeline stages wait for each other."""

    @classmethod
    def recorded(cls, graph: Graph) -> "Scenario":
        """Return the scenario in which nothing is changed."""
        issuing_us = np.array([skeleton.issuing_us for skeleton in graph.skeletons])
        hidden_us = np.zeros((graph.rank_count, len(COLUMNS)))
        for rank, skeleton in enumerate(graph.skeletons):
            for cause, time_us in skeleton.hidden_us.items():
                if cause in COLUMN:
                    hidden_us[rank, COLUMN[cause]] = time_us
        # The host's step marks are not quite the GPU's steps, so the host's time is shrunk to fit into a step.
        host_us = np.maximum(issuing_us + hidden_us.sum(1), TINY_US)
        shrink = np.minimum(graph.step_of_rank / host_us, 1)
        return cls(
            graph=graph,
            work=graph.work,
            transfer=graph.transfer,
            latency=graph.latency,
            issuing_us=issuing_us * shrink,
            hidden_us=hidden_us * shrink[:, None],
            loader_us=np.zeros(graph.rank_count),
            helper_us=np.zeros(graph.rank_count),
        )

    def scaled(self, factors: Floats) -> "Scenario":
        """Return a scenario whose times are multiplied by `factors`, which are by rank and column."""
        return replace(
            self.with_work(self.work * factors[self.graph.rank]),
            hidden_us=self.hidden_us * factors,
            loader_us=self.loader_us * factors[:, _DATA_LOADING],
            helper_us=self.helper_us * factors[:, _WAITING],
        )

    def with_work(self, work: Floats) -> "Scenario":
        """Return a scenario with other work. What the host no longer does, it no longer has to issue."""
        saved_us = self.graph.for_one_step(self.work - work)
        saved_us[:, _OVERLAPS_WITH_ISSUING] = 0
        saved_issuing_us = (saved_us * (self.hidden_us == 0)).sum(1)
        return replace(self, work=work, issuing_us=self.issuing_us - saved_issuing_us)

    def with_communication(self, factor: float) -> "Scenario":
        """Return a scenario in which all communication takes `factor` times as long."""
        factors = np.ones((self.graph.rank_count, len(COLUMNS)))
        factors[:, COLUMN["communication"]] = factor
        return replace(self.scaled(factors), transfer=self.transfer * factor, latency=self.latency * factor)


class Replay:
    """Runs a graph again with the times of a scenario."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # Only points that have a link, and each rank's last point, are visited. The work between two is added up.
        is_visited = graph.link != NO_LINK
        is_visited[graph.first[1:] - 1] = True
        self._points = np.flatnonzero(is_visited)
        self._order = np.argsort(graph.sort_time_us[self._points], kind="stable")
        self._ranks_in_order = graph.rank[self._points][self._order].tolist()

        is_send = [link.kind == "send" for link in graph.links]
        is_send.append(False)  # As an index, NO_LINK finds this last entry.
        self._links_without_sends = np.where(np.array(is_send)[graph.link], NO_LINK, graph.link)

        self.recorded = Scenario.recorded(graph)
        # The model's own small error is in every replay, so it is divided out.
        self._correction = graph.step_us / max(self._uncorrected_step_us(self.recorded), TINY_US)

    def step_us(self, scenario: Scenario) -> float:
        """Return how long a step takes in the scenario."""
        step_us = self._uncorrected_step_us(scenario) * self._correction
        return max(step_us, float(scenario.loader_us.max()), float(scenario.helper_us.max()))

    def _uncorrected_step_us(self, scenario: Scenario) -> float:
        step_us = self._longest_step_us(scenario, self._graph.link)
        if scenario.bubble < 1:
            bubble_us = step_us - self._longest_step_us(scenario, self._links_without_sends)
            step_us -= (1 - scenario.bubble) * bubble_us
        host_us = scenario.issuing_us + scenario.hidden_us.sum(1)
        return max(step_us, float(host_us.max()))

    def _longest_step_us(self, scenario: Scenario, link_of_point: Indexes) -> float:
        """Advance each rank's clock from point to point, and return the mean step of the slowest rank."""
        graph = self._graph
        is_linked = link_of_point != NO_LINK
        elapsed_us = np.cumsum(scenario.work.sum(1) + scenario.latency * ~is_linked)
        durations_us = np.diff(elapsed_us[self._points], prepend=0)[self._order].tolist()
        role_of_point = np.zeros(len(is_linked), np.int8)
        role_of_point[is_linked & (graph.kind == ARRIVE)] = _ARRIVES
        role_of_point[is_linked & (graph.kind == NEED)] = _WAITS

        # The loop below is faster on lists than on arrays.
        points_in_order = self._points[self._order]
        roles = role_of_point[points_in_order].tolist()
        links = link_of_point[points_in_order].tolist()
        latencies_us = (scenario.latency * is_linked)[points_in_order].tolist()
        transfers_us = scenario.transfer.tolist()
        first_points = graph.first[:-1]
        clocks_us = (graph.at[first_points] - graph.work[first_points].sum(1)).tolist()

        for _ in range(_REPLAY_PASSES):
            began_us = list(clocks_us)
            last_arrivals_us = [-np.inf] * len(transfers_us)
            visits = zip(self._ranks_in_order, durations_us, roles, links, latencies_us, strict=True)
            for rank, duration_us, role, link, latency_us in visits:
                now_us = clocks_us[rank] + duration_us
                if role == _ARRIVES:
                    if now_us > last_arrivals_us[link]:
                        last_arrivals_us[link] = now_us
                elif role == _WAITS:
                    done_us = last_arrivals_us[link] + transfers_us[link]
                    if now_us < done_us:
                        now_us = done_us
                clocks_us[rank] = now_us + latency_us
        return float(((np.array(clocks_us) - began_us) / graph.steps).max())


def _link_of_match(match: Match, shifts_us: list[float]) -> Link:
    # A send's event lasts until it is waited for, so its transfer shows only as the receiver's latency.
    transfer_us = 0.0 if match.kind == "send" else match.transfer_us
    latencies_us = []
    for member in match.members:
        end_us = member.end_us + shifts_us[member.rank_index]
        if match.depends_on_last(end_us):
            latencies_us.append(max(end_us - match.last_arrival_us - transfer_us, 0))
        else:
            latencies_us.append(np.nan)
    return Link(
        kind=match.kind,
        ranks=np.array([member.rank_index for member in match.members]),
        calls=np.array([member.call_index for member in match.members]),
        last=match.last,
        transfer_us=transfer_us,
        latency_us=np.array(latencies_us),
        bytes=match.members[0].call.bytes,
    )


def _point_kinds(skeleton: Skeleton) -> NDArray[np.uint8]:
    return np.frombuffer(skeleton.kinds.encode(), np.uint8)


def _points_in_common_steps(skeletons: list[Skeleton]) -> list[Indexes]:
    """Return each rank's points in the steps that all ranks have, or all of its points if they share no step."""
    steps_by_rank = []
    for skeleton in skeletons:
        is_begin = _point_kinds(skeleton) == BEGIN
        step_numbers = np.asarray(skeleton.refers_to)[is_begin]
        step_of_point = step_numbers[np.cumsum(is_begin) - 1]
        steps_by_rank.append(step_of_point)
    step_sets = [set(steps.tolist()) for steps in steps_by_rank]
    common_steps = list(set.intersection(*step_sets))
    if not common_steps:
        return [np.arange(len(steps)) for steps in steps_by_rank]
    return [np.flatnonzero(np.isin(steps, common_steps)) for steps in steps_by_rank]


def _concatenate(values_by_rank: Iterable[ArrayLike], kept_points: list[Indexes]) -> NDArray[np.generic]:
    """Join the values of all ranks' kept points into one array."""
    pairs = zip(values_by_rank, kept_points, strict=True)
    return np.concatenate([np.asarray(values)[points] for values, points in pairs])
