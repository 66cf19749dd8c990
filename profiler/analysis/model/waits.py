"""Copies of the ranks' summaries that say how much of their communication was waiting, and how their clocks differ."""

import copy
import functools
from collections import defaultdict
from statistics import fmean

from msgspec.structs import replace

from profiler.analysis.model.matching import Match, Matching
from profiler.analysis.rank_summary import Collective, RankSummary
from profiler.ranks import parse_ranks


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
