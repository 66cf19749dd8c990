"""Match each collective across ranks, and separate waiting from transfer.

A collective ends at about the same moment on all its ranks. So the shortest of its durations is the transfer, and the
rest is waiting for the last rank to arrive. That needs no common clock.
"""

from collections import defaultdict
from statistics import fmean, median

from profiler.analysis.summary import Collective, RankSummary
from profiler.trace import classify

Match = list[tuple[RankSummary, Collective]]


def match_collectives(ranks: list[RankSummary]) -> list[Match]:
    series: defaultdict[tuple[object, ...], dict[int, list[Collective]]] = defaultdict(lambda: defaultdict(list))
    for index, rank in enumerate(ranks):
        for collective in rank.collectives:
            name = collective.name.lower().replace("_", "")
            if not classify.is_point_to_point(name):  # Which rank is the peer is not in the trace.
                size = collective.bytes if name == "allreduce" else None
                series[collective.step, collective.group, name, size][index].append(collective)
    matches = []
    for by_rank in series.values():
        # Ranks that made a different number of calls cannot be paired call by call.
        peers: defaultdict[int, list[int]] = defaultdict(list)
        for index, calls in by_rank.items():
            peers[len(calls)].append(index)
        for count, indexes in peers.items():
            if len(indexes) > 1:
                matches += [[(ranks[index], by_rank[index][call]) for index in indexes] for call in range(count)]
    return matches


def relate_ranks(ranks: list[RankSummary]) -> None:
    """Fill in each rank's waits and clock offset."""
    matches = match_collectives(ranks)
    for rank in ranks:
        rank.wait_us, rank.clock_offset_us = None, 0.0
    for match in matches:
        transfer = min(collective.duration_us for _, collective in match)
        for _, collective in match:
            collective.transfer_us, collective.wait_us = transfer, round(collective.duration_us - transfer, 3)
            if collective.bytes and transfer:
                collective.bytes_per_second = collective.bytes / transfer * 1e6
    for rank in {id(rank): rank for match in matches for rank, _ in match}.values():
        _add_up_waits(rank)
    _align_clocks(matches)


def _add_up_waits(rank: RankSummary) -> None:
    waits: defaultdict[int | None, float] = defaultdict(float)
    for collective in rank.collectives:
        if collective.transfer_us is not None:
            # Only a wait that nothing hides costs time. Work hides a collective's start, and the transfer comes last.
            waits[collective.step] += max(collective.exposed_us - collective.transfer_us, 0)
    # Where a peer's trace lacks a step, the wait in that step is unknown rather than zero.
    unknown = {collective.step for collective in rank.collectives} - set(waits)
    for step in rank.steps:
        step.wait_us = None if step.step in unknown else round(min(waits[step.step], step.duration_us), 3)
    known = (
        [step.wait_us for step in rank.steps if step.complete and step.wait_us is not None]
        if rank.steps
        else [sum(waits.values())]
    )
    rank.wait_us = fmean(known) if known else None


def _align_clocks(matches: list[Match]) -> None:
    """Align ranks on the ends of the collectives that they share with a rank that is aligned already."""
    pending = sorted(matches, key=lambda match: match[0][0].number)
    aligned: set[int] = set()
    while pending:
        gaps: defaultdict[int, list[float]] = defaultdict(list)
        found: dict[int, RankSummary] = {}
        for match in pending:
            anchor = next((pair for pair in match if id(pair[0]) in aligned), None)
            for rank, collective in match if anchor else ():
                if anchor and id(rank) not in aligned:
                    found[id(rank)] = rank
                    ends = collective.start_us + collective.duration_us - anchor[1].start_us - anchor[1].duration_us
                    gaps[id(rank)].append(
                        (rank.origin_ns - anchor[0].origin_ns) / 1e3 + ends + anchor[0].clock_offset_us
                    )
        for key, rank in found.items():
            rank.clock_offset_us = round(median(gaps[key]), 3)
        aligned |= set(found) or {id(pending[0][0][0])}
        pending = [match for match in pending if any(id(rank) not in aligned for rank, _ in match)]
