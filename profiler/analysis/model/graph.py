"""All ranks' skeletons as one graph, in which a point that needs a collective depends on every arrival at it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from profiler.analysis.causes import BEFORE, COLUMN, COLUMNS
from profiler.analysis.model.links import Floats, Indexes, Link, join
from profiler.analysis.rank_summary import Skeleton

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
