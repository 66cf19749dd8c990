"""
Copies of the ranks' summaries that say how much of their communication was waiting, and how their clocks differ.

Match each collective across the ranks of its group, and each send with its receive.

Calls are paired in order. A pair that the sizes or the clocks contradict is no match.

Work out the groups of collectives whose trace names none, as gloo's do under other profilers.

Calls of one kind and size are taken to be one group's: the one on whose ranks they end most nearly together. This is
the only use of the hosts' own clocks, and the pairs that come of it are checked like any other.

Put ranks on one clock, from their communication alone. What the hosts' own clocks say plays no part.
"""

import copy
import functools
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from statistics import fmean, median
from typing import Any, NamedTuple

from msgspec.structs import replace

from profiler.analysis.rank_summary import Collective, RankSummary
from profiler.common.ranks import parse_ranks
from profiler.trace.classify import collective_kind

_MAX_ROUNDS = 10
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
    for _ in range(_MAX_ROUNDS):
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


Series = tuple[str, int | None]
_WAKE_UP_US = 2000.0


def has_unnamed_groups(rank: RankSummary) -> bool:
    return len(rank.groups) > 1 and any(not call.group for call in rank.collectives)


def guess_groups(ranks: list[RankSummary]) -> dict[tuple[int, Series], str]:
    """For a rank's number, and a kind and size of call, the ranks of the group."""
    unnamed = [rank for rank in ranks if has_unnamed_groups(rank)]
    ends: defaultdict[int, dict[Series, list[float]]] = defaultdict(lambda: defaultdict(list))
    for rank in unnamed:
        origin = (rank.origin_ns - ranks[0].origin_ns) / 1e3
        for call in rank.collectives:
            if not call.group:
                ends[rank.number][collective_kind(call.name), call.bytes].append(
                    origin + call.start_us + call.duration_us
                )

    @functools.cache
    def spread(group: str, series: Series) -> tuple[float, int] | None:
        """How far apart the calls end on the group's ranks, and how many of those have a trace."""
        members = [ends[number].get(series, []) for number in parse_ranks(group) if number in ends]
        if len(members) < 2 or len(set(map(len, members))) > 1:
            return None
        return fmean(max(call) - min(call) for call in zip(*members, strict=True)), len(members)

    guessed = {}
    for rank in unnamed:
        for series in ends[rank.number]:
            fits = {group: fit for group in rank.groups if (fit := spread(group, series))}
            if fits:
                # A large group's calls also end together on each part of it.
                allowed = 3 * min(fit[0] for fit in fits.values()) + _WAKE_UP_US
                guessed[rank.number, series] = max(
                    (fit[1], -fit[0], group) for group, fit in fits.items() if fit[0] <= allowed
                )[2]
    return guessed


# No member of these can finish before the last has begun.
_SYNCHRONISING = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"}
_EQUAL_SIZES = {"all_reduce", "reduce_scatter", "broadcast", "reduce"}
_MAX_SIZE_RATIO = 4
# Hosts' clocks drift during a capture, and a device's is only roughly tied to its host's.
_CLOCK_TOLERANCE_US = 500.0


@dataclass(slots=True)
class Match:
    kind: str
    """The collective, or `send` for a send with its receive, in which the sender comes first."""
    members: list[Member]
    last: int = 0
    """Which member came last."""
    last_arrival: float = 0.0
    transfer: float = 0.0


@dataclass
class Matching:
    matches: list[Match]
    shifts: list[float]
    """What to add to each rank's times to put all on one clock."""
    contradicted: int


def match_ranks(ranks: list[RankSummary]) -> Matching:
    paired = []
    for kind, calls in _series(ranks):
        # Ranks that made a different number of calls cannot be paired call by call.
        by_count = defaultdict(list)
        for own in calls:
            by_count[len(own)].append(own)
        for alike in by_count.values():
            if len(alike) > 1:
                paired += [Match(kind, list(members)) for members in zip(*alike, strict=True)]
    candidates = [match for match in paired if _sizes_agree(match)]
    # Wrong pairs bend the first estimate of the clocks, so it is made again without them.
    for _ in range(2):
        shifts = _shifts(len(ranks), candidates)
        matches = [match for match in candidates if _place_in_time(match, shifts)]
        if len(matches) == len(candidates):
            break
        candidates = matches
    return Matching(matches, shifts, len(paired) - len(matches))


def _series(ranks: list[RankSummary]) -> Iterator[tuple[str, list[list[Member]]]]:
    """Calls that belong together, as one list for each rank."""
    series: defaultdict[tuple[Any, ...], dict[Any, list[Member]]] = defaultdict(lambda: defaultdict(list))
    guessed = guess_groups(ranks)
    for index, rank in enumerate(ranks):
        for number, call in enumerate(rank.collectives):
            kind, member = collective_kind(call.name), Member(index, number, call)
            if kind in ("send", "recv"):
                if call.peer is not None:
                    ends = (rank.number, call.peer) if kind == "send" else (call.peer, rank.number)
                    series["send", call.step, call.group, ends][kind != "send"].append(member)
            # Batched sends and receives do not say between whom, which only matters in a group of more than two.
            elif kind != "exchange" or call.members in (
                f"{rank.number}-{rank.number + 1}",
                f"{rank.number - 1}-{rank.number}",
            ):
                size = call.bytes if kind == "all_reduce" else None
                members = call.members if call.group else guessed.get((rank.number, (kind, call.bytes)), call.members)
                series[kind, call.step, call.group, members, size][index].append(member)
    for key, by_rank in series.items():
        yield key[0], [by_rank[side] for side in sorted(by_rank)]


def _sizes_agree(match: Match) -> bool:
    sizes = [member.call.bytes for member in match.members if member.call.bytes]
    if not sizes or match.kind in ("gather", "scatter"):
        return True
    return max(sizes) <= min(sizes) * (1 if match.kind in _EQUAL_SIZES or match.kind == "send" else _MAX_SIZE_RATIO)


def _shifts(rank_count: int, matches: list[Match]) -> list[float]:
    return align_clocks(
        rank_count,
        [match.members for match in matches if match.kind in _SYNCHRONISING],
        [match.members for match in matches if match.kind == "send"],
        [match.members for match in matches if match.kind not in _SYNCHRONISING and match.kind != "send"],
    )


def _place_in_time(match: Match, shifts: list[float]) -> bool:
    """Find who came last, and how long the transfer took from then. False if the clocks rule the match out."""
    starts = [member.call.start_us + shifts[member.rank] for member in match.members]
    ends = [start + member.call.duration_us for start, member in zip(starts, match.members, strict=True)]
    match.last_arrival = max(starts)
    match.last = starts.index(match.last_arrival)
    if match.kind in _SYNCHRONISING:
        match.transfer = max(min(ends) - match.last_arrival, 0)
        return min(ends) >= match.last_arrival - _CLOCK_TOLERANCE_US
    match.transfer = min(end for end in ends if end >= match.last_arrival) - match.last_arrival
    return match.kind != "send" or ends[1] >= starts[0] - _CLOCK_TOLERANCE_US


def depends_on_last(match: Match, end: float) -> bool:
    """The root of a broadcast, or a sender, may be done before the others have begun."""
    return match.kind in _SYNCHRONISING or end >= match.last_arrival


def with_waits(ranks: list[RankSummary], matching: Matching, components: list[int]) -> list[RankSummary]:
    calls = [[replace(call, wait_us=None, transfer_us=None, last=None) for call in rank.collectives] for rank in ranks]
    for match in matching.matches:
        last = ranks[match.members[match.last].rank].number, match.members[match.last].number
        for member in match.members:
            call = calls[member.rank][member.number]
            waited = match.last_arrival - call.start_us - matching.shifts[member.rank]
            call.wait_us, call.transfer_us = round(min(max(waited, 0), call.duration_us), 3), round(match.transfer, 3)
            call.last = last
            if call.bytes and call.transfer_us:
                call.bytes_per_second = call.bytes / call.transfer_us * 1e6
                call.bus_bytes_per_second = _bus_rate(call, match)
    first_of: dict[int, int] = {}
    related = []
    for index, rank in enumerate(ranks):
        first = first_of.setdefault(components[index], index)
        shift = matching.shifts[index] - matching.shifts[first]
        offset = round((rank.origin_ns - ranks[first].origin_ns) / 1e3 - shift, 3)
        related.append(_with_step_waits(replace(rank, collectives=calls[index], clock_offset_us=offset + 0.0)))
    return related


def _bus_rate(call: Collective, match: Match) -> float | None:
    count = _count(call.members) if call.members else len(match.members)
    if match.kind == "all_reduce":
        factor = 2 * (count - 1) / count
    elif match.kind in ("all_gather", "reduce_scatter", "all_to_all"):
        factor = (count - 1) / count * (count if match.kind == "all_gather" and call.is_input_size else 1)
    else:
        factor = 1
    return call.bytes_per_second and call.bytes_per_second * factor


@functools.lru_cache(maxsize=1024)
def _count(members: str) -> int:
    return len(parse_ranks(members))


def _with_step_waits(rank: RankSummary) -> RankSummary:
    """`rank` is a copy of the caller's own."""
    waits: defaultdict[int | None, float] = defaultdict(float)
    for call in rank.collectives:
        if call.wait_us is not None:
            # Only a wait that nothing hides costs time. Work hides a collective's start, and the transfer comes last.
            waits[call.step] += max(call.held_up_us - (call.duration_us - call.wait_us), 0)
    # Where a peer's trace lacks a step, the wait in that step is unknown rather than zero.
    unknown = {call.step for call in rank.collectives} - set(waits)
    is_matched, rank.steps = bool(waits), list(map(copy.copy, rank.steps))
    for step in rank.steps:
        is_known = is_matched and step.step not in unknown
        step.wait_us = round(waits[step.step], 3) if is_known else None
    known = [step.wait_us for step in rank.steps if step.complete and step.wait_us is not None]
    rank.wait_us = fmean(known) if known else sum(waits.values()) if is_matched and not rank.steps else None
    return rank
