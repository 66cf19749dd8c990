"""All ranks' skeletons as one graph, in which a point that needs a collective depends on every arrival at it."""

from typing import Any

import numpy as np

from profiler.analysis.across_ranks.matching import Matching, depends_on_last
from profiler.analysis.summary import RankSummary, Skeleton

# A rank whose step began later than its peers', and still ended with theirs, was late with something before it.
BEFORE = "before"
COLUMNS = (
    *("compute", "unfused", "slow_matmul", "small_ops", "python", "startup", "allocator", "data_loading", "copies"),
    *("host_compute", "host_sync", "gc_pause", "recompile", "contention", "communication", "unknown", BEFORE),
)
COLUMN = {name: index for index, name in enumerate(COLUMNS)}
BEGIN, ARRIVE, NEED, END = b"bane"
NO_MATCH = -1


class Graph:
    """Points are numbered rank by rank, in order of time. Times are microseconds on one clock."""

    def __init__(self, ranks: list[RankSummary], skeletons: list[Skeleton], matching: Matching) -> None:
        self.ranks, self.matches = ranks, matching.matches
        chosen = _common_steps(skeletons)
        self.first = np.append(0, np.cumsum([len(points) for points in chosen]))
        """Each rank's first point, and one past the last rank's last."""
        self.rank = np.repeat(np.arange(len(ranks)), np.diff(self.first))

        def joined(values: Any) -> Any:
            return np.concatenate(
                [np.asarray(values(one))[points] for one, points in zip(skeletons, chosen, strict=True)]
            )

        self.kind = joined(lambda one: np.frombuffer(one.kinds.encode(), np.uint8))
        self.refers_to, self.waited = joined(lambda one: one.refers_to), joined(lambda one: one.waited_us)
        self.at = joined(lambda one: one.at_us) + np.array(matching.shifts)[self.rank]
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
        self.issuing = np.array([skeleton.issuing_us for skeleton in skeletons])
        self.is_bound_by_loader = np.array([bool(one.loader and one.loader.kind == "few_workers") for one in ranks])
        self._link(matching.shifts)
        self._add_late_starts()
        self.step_of_rank = np.bincount(self.rank, self.work.sum(1) + self.waited) / self.steps
        self.step_us = float(self.step_of_rank.max())

    def by_step(self, work: Any) -> Any:
        """Add up `work`, which is by point and column, by rank, step and column."""
        width = int(self.steps.max())
        cells = self.rank * width + self.step
        totals = [np.bincount(cells, column, len(self.ranks) * width) for column in work.T]
        return np.stack(totals, 1).reshape(len(self.ranks), width, len(COLUMNS))

    def stretches(self) -> tuple[Any, bool, bool]:
        """For each point, how many arrivals come before it in its step.

        Also whether a stretch is the same work on every rank, and whether it is in each of a rank's steps.
        """
        is_arrival = self.kind == ARRIVE
        before = np.cumsum(is_arrival) - is_arrival
        stretch = before - before[self.kind == BEGIN][np.cumsum(self.kind == BEGIN) - 1]
        if len(set(self.steps.tolist())) > 1:
            return stretch, False, False
        counts = stretch[self.kind == END].reshape(len(self.ranks), -1)
        has_sends = any(match.kind == "send" for match in self.matches)
        return stretch, not has_sends and bool((counts == counts[0]).all()), bool((counts == counts[:, :1]).all())

    def step_numbers(self, rank: int) -> list[int]:
        points = slice(self.first[rank], self.first[rank + 1])
        return self.refers_to[points][self.kind[points] == BEGIN].tolist()

    def _link(self, shifts: list[float]) -> None:
        offsets = np.append(0, np.cumsum([len(rank.collectives) for rank in self.ranks]))
        arrival_of, need_of = np.full((2, offsets[-1]), -1)
        for kind, table in ((ARRIVE, arrival_of), (NEED, need_of)):
            points = np.flatnonzero(self.kind == kind)
            table[offsets[self.rank[points]] + self.refers_to[points]] = points
        self.match = np.full(len(self.at), NO_MATCH)
        self.latency = self.waited.copy()
        """What a point of need still waits once its collective is done. Without a match, that is all of its wait."""
        self.last_point = np.full(len(self.matches), -1)
        self.transfer = np.zeros(len(self.matches))
        self.order_at = self.at.copy()
        roots = list(range(len(self.ranks)))
        for number, match in enumerate(self.matches):
            calls = [offsets[member.rank] + member.number for member in match.members]
            arrivals, needs = arrival_of[calls], need_of[calls]
            if arrivals.min() < 0:
                continue  # Some rank made this call outside the steps that all have.
            ends = np.array([one.call.start_us + one.call.duration_us + shifts[one.rank] for one in match.members])
            # A send's event lasts until it is waited for, so its transfer shows only as the receiver's latency.
            self.transfer[number] = transfer = 0 if match.kind == "send" else match.transfer
            waits = (needs >= 0) & np.array([depends_on_last(match, end) for end in ends.tolist()])
            needs, late = needs[waits], np.maximum(ends[waits] - match.last_arrival - transfer, 0)
            self.match[arrivals] = self.match[needs] = number
            self.latency[needs] = np.minimum(self.waited[needs], late)
            self.last_point[number] = arrivals[match.last]
            self.order_at[arrivals] = np.minimum(self.at[arrivals], self.at[needs].min(initial=np.inf) - 1e-4)
            for member in match.members[1:]:
                roots[_root(roots, member.rank)] = _root(roots, match.members[0].rank)
        self.component = np.array([_root(roots, rank) for rank in range(len(roots))])
        """Ranks have the same number here if a chain of matches joins them."""
        # Clocks are a little off, and every arrival must still come before the needs that depend on it.
        for first, beyond in zip(self.first[:-1], self.first[1:], strict=True):
            self.order_at[first:beyond] = np.minimum.accumulate(self.order_at[first:beyond][::-1])[::-1]

    def _add_late_starts(self) -> None:
        length, began = np.bincount(self.rank, self.work.sum(1) + self.waited), self.at[self.first[:-1]]
        longest, earliest = np.zeros(len(length)), np.full(len(length), np.inf)
        np.maximum.at(longest, self.component, length)
        np.minimum.at(earliest, self.component, began)
        late = np.minimum(longest[self.component] - length, began - earliest[self.component])
        self.work[self.first[:-1], COLUMN[BEFORE]] = late


def _common_steps(skeletons: list[Skeleton]) -> list[Any]:
    """Each rank's points in the steps that all ranks have, or all of them if they have none in common."""
    numbers = []
    for skeleton in skeletons:
        begins = np.frombuffer(skeleton.kinds.encode(), np.uint8) == BEGIN
        numbers.append(np.asarray(skeleton.refers_to)[begins][np.cumsum(begins) - 1])
    common = list(set.intersection(*(set(own.tolist()) for own in numbers)))
    return [np.flatnonzero(np.isin(own, common)) if common else np.arange(len(own)) for own in numbers]


def _root(roots: list[int], rank: int) -> int:
    while roots[rank] != rank:
        roots[rank] = roots[roots[rank]]
        rank = roots[rank]
    return rank
