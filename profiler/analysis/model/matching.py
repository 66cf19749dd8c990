"""Match each collective across the ranks of its group, and each send with its receive.

Calls are paired in order. The ranks are then put on one clock from their communication alone, without trusting the
hosts' own clocks. A pair that the sizes or the aligned clocks contradict is no match. The matches show how much of each
call was a wait for the last rank, and how much was the transfer.

Some traces name no group for a collective, as gloo's do under other profilers. Its group is then guessed.
"""

import copy
import functools
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import replace

from profiler.analysis.rank_summary import Collective, RankSummary
from profiler.common.ranks import parse_ranks
from profiler.trace.classify import collective_kind

_SYNCHRONISING_KINDS = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"}
"""No rank can finish one of these collectives before the last rank has begun it."""
_EQUAL_SIZE_KINDS = {"all_reduce", "reduce_scatter", "broadcast", "reduce", "send"}
"""These calls have the same size on all of their ranks."""
_MAX_SIZE_RATIO = 4
"""Other calls are no match if their size on one rank is more than this many times that on another."""
_CLOCK_TOLERANCE_US = 500.0
"""Hosts' clocks drift during a capture, and a GPU's clock is only roughly tied to its host's."""
_CLOCK_ESTIMATES = 2
"""Wrong pairs bend the first estimate of the clocks, so it is made again without them."""
_MAX_CORRECTION_ROUNDS = 10
"""If the clocks have not settled after this many rounds of corrections, the first estimate is kept."""
_ROUNDING_US = 0.01
"""A call may seem to end this long before its source begins, only because times are rounded."""
_GROUP_SPREAD_RATIO = 3
"""A group may be a call's own if the call's ends lie at most this many times as far apart as in the best group."""
_WAKE_UP_US = 2000.0
"""The ends may lie this much further apart still, since a thread takes a while to wake up."""

_KindAndSize = tuple[str, int | None]
"""The kind of a collective, and its bytes."""


class Member(NamedTuple):
    """One rank's call in a match."""

    rank_index: int
    """An index into the capture's ranks."""
    call_index: int
    """An index into that rank's collectives."""
    call: Collective

    @property
    def end_us(self) -> float:
        """When the call ended, on its own rank's clock."""
        return self.call.start_us + self.call.duration_us


@dataclass(slots=True)
class Match:
    """The calls on several ranks that are one collective, or one send with its receive."""

    kind: str
    """The kind of collective, or `send` for a send with its receive, in which the sender comes first."""
    members: list[Member]
    last: int = 0
    """The index of the member that came last."""
    last_arrival_us: float = 0.0
    """When that member came, on the common clock."""
    transfer_us: float = 0.0

    def depends_on_last(self, end_us: float) -> bool:
        """Return whether a member whose call ended at that time needed the last rank.

        The root of a broadcast, or a sender, may be done before the others have begun.
        """
        return self.kind in _SYNCHRONISING_KINDS or end_us >= self.last_arrival_us


@dataclass
class Matching:
    """All matches of a capture."""

    matches: list[Match]
    shifts_us: list[float]
    """What to add to each rank's times to put all ranks on one clock."""
    contradicted: int
    """How many pairs the sizes or the clocks have ruled out."""


def match_ranks(ranks: list[RankSummary]) -> Matching:
    """Match the ranks' collectives with each other, and align the ranks' clocks."""
    paired = _pair_in_order(ranks)
    candidates = [match for match in paired if _sizes_agree(match)]
    for _ in range(_CLOCK_ESTIMATES):
        shifts_us = _align_clocks(len(ranks), candidates)
        matches = [match for match in candidates if _place_in_time(match, shifts_us)]
        if len(matches) == len(candidates):
            break
        candidates = matches
    return Matching(matches, shifts_us, contradicted=len(paired) - len(matches))


def has_unnamed_groups(rank: RankSummary) -> bool:
    """Return whether the rank is in several process groups, and has a call that does not say which one it used."""
    return len(rank.groups) > 1 and any(not call.group for call in rank.collectives)


def with_waits(ranks: list[RankSummary], matching: Matching, components: list[int]) -> list[RankSummary]:
    """Return copies of the summaries that say how long each rank waited for others, and how its clock differs.

    Ranks that communicate with each other have the same number in `components`. The offset of a clock is measured from
    that of the first rank with the same number.
    """
    calls_by_rank = _calls_with_waits(ranks, matching)
    first_of_component: dict[int, int] = {}
    copies = []
    for index, rank in enumerate(ranks):
        first = first_of_component.setdefault(components[index], index)
        shift_us = matching.shifts_us[index] - matching.shifts_us[first]
        offset_us = round((rank.origin_ns - ranks[first].origin_ns) / 1e3 - shift_us, 3)
        # Adding 0.0 turns -0.0 into 0.0.
        rank_copy = replace(rank, collectives=calls_by_rank[index], clock_offset_us=offset_us + 0.0)
        _set_step_waits(rank_copy)
        copies.append(rank_copy)
    return copies


# Pairing the calls.


class _Series(NamedTuple):
    """What calls must have in common to be paired with each other."""

    kind: str
    step: int | None
    group: str
    ranks: str | tuple[int, int] | None
    """The group's members, or the sender and the receiver."""
    bytes: int | None


def _pair_in_order(ranks: list[RankSummary]) -> list[Match]:
    paired = []
    for kind, calls_by_rank in _calls_by_series(ranks):
        # Ranks that made a different number of calls cannot be paired call by call.
        by_count = defaultdict(list)
        for calls in calls_by_rank:
            by_count[len(calls)].append(calls)
        for equally_long in by_count.values():
            if len(equally_long) > 1:
                paired += [Match(kind, list(members)) for members in zip(*equally_long, strict=True)]
    return paired


def _calls_by_series(ranks: list[RankSummary]) -> Iterator[tuple[str, list[list[Member]]]]:
    """Yield the kind and the calls of each series, with one list of calls for each rank. A sender comes first."""
    # The inner key orders the lists. It is the rank's index, or 0 for a sender and 1 for a receiver.
    by_series: defaultdict[_Series, dict[int, list[Member]]] = defaultdict(lambda: defaultdict(list))
    guessed_groups = _guess_groups(ranks)
    for rank_index, rank in enumerate(ranks):
        for call_index, call in enumerate(rank.collectives):
            kind = collective_kind(call.name)
            member = Member(rank_index, call_index, call)
            if kind == "send":
                if call.peer is not None:
                    series = _Series("send", call.step, call.group, (rank.number, call.peer), None)
                    by_series[series][0].append(member)
            elif kind == "recv":
                if call.peer is not None:
                    series = _Series("send", call.step, call.group, (call.peer, rank.number), None)
                    by_series[series][1].append(member)
            # Batched sends and receives do not say between whom, which only matters in a group of more than two.
            elif kind != "exchange" or _is_with_one_neighbour(call, rank.number):
                size = call.bytes if kind == "all_reduce" else None
                members = call.members
                if not call.group:
                    members = guessed_groups.get((rank.number, (kind, call.bytes)), members)
                by_series[_Series(kind, call.step, call.group, members, size)][rank_index].append(member)
    for series, calls in by_series.items():
        yield series.kind, [calls[position] for position in sorted(calls)]


def _is_with_one_neighbour(call: Collective, rank: int) -> bool:
    """Return whether the call's group is only this rank and the one before or after it."""
    return call.members in (f"{rank}-{rank + 1}", f"{rank - 1}-{rank}")


def _sizes_agree(match: Match) -> bool:
    sizes = [member.call.bytes for member in match.members if member.call.bytes]
    if not sizes or match.kind in ("gather", "scatter"):
        return True
    max_ratio = 1 if match.kind in _EQUAL_SIZE_KINDS else _MAX_SIZE_RATIO
    return max(sizes) <= min(sizes) * max_ratio


def _place_in_time(match: Match, shifts_us: list[float]) -> bool:
    """Note in the match who came last, and how long the transfer took from then.

    Return False if the clocks rule the match out.
    """
    starts_us = [member.call.start_us + shifts_us[member.rank_index] for member in match.members]
    ends_us = [start_us + member.call.duration_us for start_us, member in zip(starts_us, match.members, strict=True)]
    match.last_arrival_us = max(starts_us)
    match.last = starts_us.index(match.last_arrival_us)
    if match.kind in _SYNCHRONISING_KINDS:
        match.transfer_us = max(min(ends_us) - match.last_arrival_us, 0)
        return min(ends_us) >= match.last_arrival_us - _CLOCK_TOLERANCE_US
    first_end_us = min(end_us for end_us in ends_us if end_us >= match.last_arrival_us)
    match.transfer_us = first_end_us - match.last_arrival_us
    if match.kind == "send":
        # The receive cannot have ended before the send began.
        return ends_us[1] >= starts_us[0] - _CLOCK_TOLERANCE_US
    return True


# Guessing the groups that a trace does not name.


class _GroupFit(NamedTuple):
    """How well a group explains the calls of one kind and size."""

    group: str
    traced_ranks: int
    """How many of the group's ranks have a trace."""
    spread_us: float
    """How far apart a call ends on those ranks, on average."""


def _guess_groups(ranks: list[RankSummary]) -> dict[tuple[int, _KindAndSize], str]:
    """Return the members of the likeliest group, for a rank's number and a kind and size of call.

    Calls of one kind and size are taken to be one group's: the one on whose ranks they end most nearly together. This
    is the only use of the hosts' own clocks, and the pairs that come of it are checked like any other.
    """
    unnamed = [rank for rank in ranks if has_unnamed_groups(rank)]
    ends_us: defaultdict[int, dict[_KindAndSize, list[float]]] = defaultdict(lambda: defaultdict(list))
    for rank in unnamed:
        origin_us = (rank.origin_ns - ranks[0].origin_ns) / 1e3
        for call in rank.collectives:
            if not call.group:
                kind_and_size = (collective_kind(call.name), call.bytes)
                ends_us[rank.number][kind_and_size].append(origin_us + call.start_us + call.duration_us)

    @functools.cache
    def fit_of(group: str, kind_and_size: _KindAndSize) -> _GroupFit | None:
        traced = [number for number in parse_ranks(group) if number in ends_us]
        ends_by_rank = [ends_us[number].get(kind_and_size, []) for number in traced]
        call_counts = set(map(len, ends_by_rank))
        if len(traced) < 2 or len(call_counts) > 1:
            return None
        spread_us = fmean(max(ends) - min(ends) for ends in zip(*ends_by_rank, strict=True))
        return _GroupFit(group, len(traced), spread_us)

    guessed = {}
    for rank in unnamed:
        for kind_and_size in ends_us[rank.number]:
            fits = []
            for group in rank.groups:
                if fit := fit_of(group, kind_and_size):
                    fits.append(fit)
            if fits:
                guessed[rank.number, kind_and_size] = _likeliest_group(fits)
    return guessed


def _likeliest_group(fits: list[_GroupFit]) -> str:
    """Return the largest group that fits well, since a large group's calls also end together on each part of it."""
    max_spread_us = _GROUP_SPREAD_RATIO * min(fit.spread_us for fit in fits) + _WAKE_UP_US
    good_fits = [fit for fit in fits if fit.spread_us <= max_spread_us]
    return max(good_fits, key=lambda fit: (fit.traced_ranks, -fit.spread_us, fit.group)).group


# Putting the ranks on one clock.


@dataclass(slots=True)
class _OffsetEvidence:
    """What is known of the offset that must be added to a second rank's times to give a first rank's."""

    end_gaps: list[float] = field(default_factory=list)
    """For each collective, how much later it ended on the first rank's clock than on the second's."""
    lower_bounds: list[float] = field(default_factory=list)
    upper_bounds: list[float] = field(default_factory=list)
    bounds_if_sends_wait: list[tuple[float, float]] = field(default_factory=list)
    """Further lower and upper bounds, which hold if no send ends before its receive has begun."""

    def estimate(self) -> float:
        low = max(self.lower_bounds, default=None)
        high = min(self.upper_bounds, default=None)
        if not self.end_gaps:
            return self._estimate_from_sends(low, high)
        middle = median(self.end_gaps)
        if low is None or high is None or low > high:
            return middle
        return min(max(middle, low), high)

    def _estimate_from_sends(self, low: float | None, high: float | None) -> float:
        # A receiver that is always behind leaves one bound loose, and its sender's waits tighten it.
        tight_low = max(self.lower_bounds + [lower for lower, _ in self.bounds_if_sends_wait])
        tight_high = min(self.upper_bounds + [upper for _, upper in self.bounds_if_sends_wait])
        if tight_low <= tight_high:
            low = tight_low
            high = tight_high
        # Messages are taken to be equally quick in both directions, or instant if there is only one direction.
        return median(bound for bound in (low, high) if bound is not None)


def _align_clocks(rank_count: int, matches: list[Match]) -> list[float]:
    """Return what to add to each rank's times to put all ranks on one clock.

    A collective ends at about the same moment on all of its ranks, and nothing ends before its source has begun.
    """
    synchronising = []
    sends = []
    rooted = []
    for match in matches:
        if match.kind in _SYNCHRONISING_KINDS:
            synchronising.append(match.members)
        elif match.kind == "send":
            sends.append(match.members)
        else:
            rooted.append(match.members)
    estimate = _chain_offsets(rank_count, _gather_evidence(synchronising, sends, rooted))
    return _made_consistent(estimate, synchronising, sends) or estimate


def _gather_evidence(
    synchronising: list[list[Member]], sends: list[list[Member]], rooted: list[list[Member]]
) -> dict[tuple[int, int], _OffsetEvidence]:
    """Return what the calls say of the clocks of each pair of ranks."""
    by_pair: defaultdict[tuple[int, int], _OffsetEvidence] = defaultdict(_OffsetEvidence)
    for first, *others in synchronising:
        for other in others:
            evidence = by_pair[first.rank_index, other.rank_index]
            evidence.end_gaps.append(first.end_us - other.end_us)
            evidence.lower_bounds.append(first.call.start_us - other.end_us)
            evidence.upper_bounds.append(first.end_us - other.call.start_us)

    for sender, receiver in sends:
        if sender.rank_index < receiver.rank_index:
            evidence = by_pair[sender.rank_index, receiver.rank_index]
            evidence.lower_bounds.append(sender.call.start_us - receiver.end_us)
            evidence.bounds_if_sends_wait.append((-inf, sender.end_us - receiver.call.start_us))
        else:
            evidence = by_pair[receiver.rank_index, sender.rank_index]
            evidence.upper_bounds.append(receiver.end_us - sender.call.start_us)
            evidence.bounds_if_sends_wait.append((receiver.call.start_us - sender.end_us, inf))

    # The root of a broadcast may finish early, so collectives with a root only count where nothing else does.
    has_better_evidence = set(by_pair)
    for first, *others in rooted:
        for other in others:
            pair = (first.rank_index, other.rank_index)
            if pair not in has_better_evidence:
                by_pair[pair].end_gaps.append(first.end_us - other.end_us)
    return by_pair


def _chain_offsets(rank_count: int, evidence_by_pair: dict[tuple[int, int], _OffsetEvidence]) -> list[float]:
    """Return each rank's shift, by adding up the offsets from rank to rank. Better known pairs are followed first."""
    neighbours = defaultdict(list)
    best_known_first = sorted(evidence_by_pair.items(), key=lambda item: -len(item[1].lower_bounds))
    for (first, second), evidence in best_known_first:
        offset_us = evidence.estimate()
        neighbours[first].append((second, offset_us))
        neighbours[second].append((first, -offset_us))

    shifts_us: dict[int, float] = {}
    for root in range(rank_count):
        if root in shifts_us:
            continue
        shifts_us[root] = 0.0
        to_visit = deque([root])
        while to_visit:
            rank = to_visit.popleft()
            for neighbour, offset_us in neighbours[rank]:
                if neighbour not in shifts_us:
                    shifts_us[neighbour] = shifts_us[rank] + offset_us
                    to_visit.append(neighbour)
    return [shifts_us[rank] for rank in range(rank_count)]


def _made_consistent(
    estimate: list[float], synchronising: list[list[Member]], sends: list[list[Member]]
) -> list[float] | None:
    """Move ranks later until no call ends before its source has begun. Return None if that cannot be done.

    The estimate needs this because its errors add up from rank to rank.
    """
    dependencies = [(members, members) for members in synchronising]
    dependencies += [([sender], [receiver]) for sender, receiver in sends]
    shifts_us = list(estimate)
    for _ in range(_MAX_CORRECTION_ROUNDS):
        previous_shifts_us = list(shifts_us)
        for sources, dependants in dependencies:
            last_start_us = max(member.call.start_us + shifts_us[member.rank_index] for member in sources)
            for member in dependants:
                if member.end_us + shifts_us[member.rank_index] < last_start_us - _ROUNDING_US:
                    shifts_us[member.rank_index] = last_start_us - member.end_us
        if shifts_us == previous_shifts_us:
            return shifts_us
    return None


# Writing the waits into copies of the summaries.


def _calls_with_waits(ranks: list[RankSummary], matching: Matching) -> list[list[Collective]]:
    """Return copies of each rank's collectives, in which the matched ones have their wait and their transfer."""
    calls_by_rank = []
    for rank in ranks:
        calls_by_rank.append([replace(call, wait_us=None, transfer_us=None, last=None) for call in rank.collectives])

    for match in matching.matches:
        last_member = match.members[match.last]
        last_call = (ranks[last_member.rank_index].number, last_member.call_index)
        for member in match.members:
            call = calls_by_rank[member.rank_index][member.call_index]
            waited_us = match.last_arrival_us - call.start_us - matching.shifts_us[member.rank_index]
            call.wait_us = round(min(max(waited_us, 0), call.duration_us), 3)
            call.transfer_us = round(match.transfer_us, 3)
            call.last = last_call
            if call.bytes and call.transfer_us:
                call.bytes_per_second = call.bytes / call.transfer_us * 1e6
                call.bus_bytes_per_second = call.bytes_per_second * _bus_factor(call, match)
    return calls_by_rank


def _bus_factor(call: Collective, match: Match) -> float:
    """Return what turns the call's bytes per second into the bus bandwidth, as nccl-tests defines it."""
    group_size = _group_size(call.members) if call.members else len(match.members)
    if match.kind == "all_reduce":
        return 2 * (group_size - 1) / group_size
    if match.kind not in ("all_gather", "reduce_scatter", "all_to_all"):
        return 1
    factor = (group_size - 1) / group_size
    if match.kind == "all_gather" and call.is_input_size:
        factor *= group_size
    return factor


@functools.lru_cache(maxsize=1024)
def _group_size(members: str) -> int:
    return len(parse_ranks(members))


def _set_step_waits(rank: RankSummary) -> None:
    """Add up the calls' waits for each step and for the rank. This changes `rank`, so it must be a copy."""
    wait_by_step: defaultdict[int | None, float] = defaultdict(float)
    for call in rank.collectives:
        if call.wait_us is not None:
            # Only a wait that nothing hides costs time. Work hides a collective's start, and the transfer comes last.
            after_wait_us = call.duration_us - call.wait_us
            wait_by_step[call.step] += max(call.held_up_us - after_wait_us, 0)
    is_matched = bool(wait_by_step)
    # Where a peer's trace lacks a step, the wait in that step is unknown rather than zero.
    unknown_steps = {call.step for call in rank.collectives} - set(wait_by_step)

    rank.steps = [copy.copy(step) for step in rank.steps]
    for step in rank.steps:
        if is_matched and step.step not in unknown_steps:
            step.wait_us = round(wait_by_step[step.step], 3)
        else:
            step.wait_us = None

    known_waits_us = [step.wait_us for step in rank.steps if step.complete and step.wait_us is not None]
    if known_waits_us:
        rank.wait_us = fmean(known_waits_us)
    elif is_matched and not rank.steps:
        rank.wait_us = sum(wait_by_step.values())
    else:
        rank.wait_us = None
