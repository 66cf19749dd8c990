"""Put ranks on one clock, from their communication alone. What the hosts' own clocks say plays no part."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from math import inf
from statistics import median
from typing import NamedTuple

from profiler.analysis.rank_summary import Collective

_MOST_ROUNDS = 10
_ROUNDING_US = 0.01


class Member(NamedTuple):
    rank: int
    """An index into the capture's ranks."""
    number: int
    """An index into that rank's collectives."""
    call: Collective


@dataclass(slots=True)
class _Evidence:
    """On what must be added to a second rank's times to give a first one's."""

    end_gaps: list[float] = field(default_factory=list)
    at_least: list[float] = field(default_factory=list)
    at_most: list[float] = field(default_factory=list)

    if_sends_wait: list[tuple[float, float]] = field(default_factory=list)
    """Further bounds, which hold if no send ends before its receive has begun."""

    def estimate(self) -> float:
        low, high = max(self.at_least, default=None), min(self.at_most, default=None)
        if not self.end_gaps:
            # A receiver that is always behind leaves one bound loose, and its sender's waits tighten it.
            lower = max([*self.at_least, *(bounds[0] for bounds in self.if_sends_wait)])
            upper = min([*self.at_most, *(bounds[1] for bounds in self.if_sends_wait)])
            if lower <= upper:
                low, high = lower, upper
            # Messages are taken to be equally quick in both directions, or instant if there is only one.
            return median(bound for bound in (low, high) if bound is not None)
        middle = median(self.end_gaps)
        return min(max(middle, low), high) if low is not None and high is not None and low <= high else middle


def align_clocks(
    rank_count: int, synchronising: list[list[Member]], sends: list[list[Member]], rooted: list[list[Member]]
) -> list[float]:
    """A collective ends at about the same moment on all its ranks, and nothing ends before its source has begun."""
    pairs: defaultdict[tuple[int, int], _Evidence] = defaultdict(_Evidence)
    for first, *others in synchronising:
        for other in others:
            evidence = pairs[first.rank, other.rank]
            evidence.end_gaps.append(_end(first) - _end(other))
            evidence.at_least.append(first.call.start_us - _end(other))
            evidence.at_most.append(_end(first) - other.call.start_us)
    for sender, receiver in sends:
        if sender.rank < receiver.rank:
            pairs[sender.rank, receiver.rank].at_least.append(sender.call.start_us - _end(receiver))
            pairs[sender.rank, receiver.rank].if_sends_wait.append((-inf, _end(sender) - receiver.call.start_us))
        else:
            pairs[receiver.rank, sender.rank].at_most.append(_end(receiver) - sender.call.start_us)
            pairs[receiver.rank, sender.rank].if_sends_wait.append((receiver.call.start_us - _end(sender), inf))
    # A broadcast's root may finish early, so these only count where nothing else does.
    better = set(pairs)
    for first, *others in rooted:
        for other in others:
            if (first.rank, other.rank) not in better:
                pairs[first.rank, other.rank].end_gaps.append(_end(first) - _end(other))

    neighbours = defaultdict(list)
    for (one, another), evidence in sorted(pairs.items(), key=lambda pair: -len(pair[1].at_least)):
        gap = evidence.estimate()
        neighbours[one].append((another, gap))
        neighbours[another].append((one, -gap))
    shifts: dict[int, float] = {}
    for root in range(rank_count):
        reached = deque([] if root in shifts else [root])
        shifts.setdefault(root, 0.0)
        while reached:
            rank = reached.popleft()
            for neighbour, gap in neighbours[rank]:
                if neighbour not in shifts:
                    shifts[neighbour] = shifts[rank] + gap
                    reached.append(neighbour)
    estimate = [shifts[rank] for rank in range(rank_count)]
    return _made_consistent(estimate, synchronising, sends) or estimate


def _made_consistent(
    estimate: list[float], synchronising: list[list[Member]], sends: list[list[Member]]
) -> list[float] | None:
    """Errors add up from rank to rank. Move ranks later until nothing ends before its source, if that can be done."""
    shifts = list(estimate)
    sources = [(members, members) for members in synchronising] + [(pair[:1], pair[1:]) for pair in sends]
    for _ in range(_MOST_ROUNDS):
        before = list(shifts)
        for beginning, ending in sources:
            last = max(member.call.start_us + shifts[member.rank] for member in beginning)
            for member in ending:
                if _end(member) + shifts[member.rank] < last - _ROUNDING_US:
                    shifts[member.rank] = last - _end(member)
        if shifts == before:
            return shifts
    return None


def _end(member: Member) -> float:
    return member.call.start_us + member.call.duration_us
