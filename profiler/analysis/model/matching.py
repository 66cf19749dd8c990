"""Match each collective across the ranks of its group, and each send with its receive.

Calls are paired in order. A pair that the sizes or the clocks contradict is no match.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from profiler.analysis.model.clocks import Member, align_clocks
from profiler.analysis.model.unnamed_groups import guess_groups
from profiler.analysis.rank_summary import RankSummary
from profiler.trace.classify import collective_kind

# No member of these can finish before the last has begun.
_SYNCHRONISING = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"}
_EQUAL_SIZES = {"all_reduce", "reduce_scatter", "broadcast", "reduce"}
_MOST_SIZE_RATIO = 4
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
    return max(sizes) <= min(sizes) * (1 if match.kind in _EQUAL_SIZES or match.kind == "send" else _MOST_SIZE_RATIO)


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
