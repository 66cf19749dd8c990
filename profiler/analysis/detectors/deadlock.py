"""One verdict on a hang: follow the ranks that wait to those that wait for nobody."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from profiler.analysis.standings import Deadlock, Standing
from profiler.common.ranks import parse_ranks
from profiler.records.monitor_record import Call

_ON_HOST = ("gloo:", "mpi:")


def find_deadlock(standings: list[Standing], excused: Iterable[int] = ()) -> Deadlock:
    """Any member of a group that is not listed has left no word. The `excused` ranks are never blamed."""
    waiting, awaited, lacking = _who_waits({one.rank: one for one in standings})
    standings = [replace(one, stuck_in=waiting.get(one.rank)) for one in standings]
    stuck = [one for one in standings if one.waits or one.stuck_in]
    guilty = sorted(awaited - set(waiting) - set(excused))
    if not awaited and stuck:
        guilty = [one.rank for one in standings if not (one.waits or one.stuck_in) and one.rank not in excused]
    if not guilty and awaited <= set(waiting) and (guilty := _not_started(standings)):
        standings = [replace(one, state="device") if one.rank in guilty else one for one in standings]
    if not guilty and (unheard := sorted(awaited - set(waiting))):
        return Deadlock(fix="find_what_blocks", waiting=standings, unheard=unheard)
    if not guilty and (together := _stuck_together(stuck)):
        # Their hosts have run ahead, each to a step of its own.
        return _mismatch([replace(one, step=None) for one in together], is_cycle=False)
    if not guilty and stuck:
        return _mismatch(stuck, is_cycle=bool(awaited) and awaited <= lacking)
    by_rank = {one.rank: one for one in standings}
    culprits = [by_rank.get(rank) or Standing(rank=rank, state="no_record") for rank in guilty] or standings
    named = {one.rank for one in culprits}
    others = [one for one in stuck if one.rank not in named]
    direct = {one.rank for one in others if one.stuck_in is None or named & _members(one.stuck_in.members)}
    steps = [one.step for one in others if one.step is not None]
    is_ahead = bool(steps) and (culprits[0].step or 0) > max(steps) and not culprits[0].where
    return Deadlock(
        fix="check_device"
        if culprits[0].state == "device"
        else "match_collectives"
        if is_ahead or culprits[0].state == "stopped"
        else "find_what_blocks",
        culprits=culprits,
        waiting=[one for one in others if one.rank in direct],
        behind=[one for one in others if one.rank not in direct],
        where=Counter(one.where for one in culprits).most_common(1)[0][0],
    )


def has_waiting_ranks(standings: list[Standing]) -> bool:
    return bool(_who_waits({one.rank: one for one in standings})[0])


def _who_waits(by_rank: dict[int, Standing]) -> tuple[dict[int, Call], set[int], set[int]]:
    """For each rank that waits, its first call that another has not come to, or else its first unfinished one.

    Then all ranks that are waited for, and all that wait in a call that another has not come to.
    """
    reached: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for one in by_rank.values():
        for call in one.calls:
            reached[call.group][one.rank] = max(call.number, reached[call.group].get(one.rank, 0))

    @functools.cache
    def missing(group: str, members: str, number: int, is_pending: bool) -> frozenset[int]:
        # Without any call of a rank in this group, only a pending call shows that it is missing.
        unknown = -1 if is_pending else number
        return frozenset(rank for rank in _members(members) if reached[group].get(rank, unknown) < number)

    unfinished = {rank: _first_unfinished(one) for rank, one in by_rank.items()}
    queueing = frozenset(rank for rank, calls in unfinished.items() if calls)
    waiting, awaited, lacking = dict[int, Call](), set[frozenset[int]](), set[int]()
    for one in by_rank.values():
        for turn, call in enumerate(unfinished[one.rank] or one.calls):
            absent = missing(call.group, call.members, call.number, call.is_pending)
            # Hosts enqueue far ahead of their devices, some further than others. That holds up no device.
            if absent and not (unfinished[one.rank] and turn and absent <= queueing):
                waiting.setdefault(one.rank, call)
                awaited.add(absent)
                lacking.add(one.rank)
        if unfinished[one.rank]:
            waiting.setdefault(one.rank, unfinished[one.rank][0])
    return waiting, set().union(*awaited), lacking


def _is_on_device(call: Call | None) -> bool:
    return call is not None and not call.group.startswith(_ON_HOST)


def _first_unfinished(one: Standing) -> list[Call]:
    """Of each of its groups on a device, in the order in which they were enqueued."""
    first: dict[str, Call] = {}
    for call in one.calls:
        if call.is_pending and _is_on_device(call):
            first.setdefault(call.group, call)
    return list(first.values())


def _stuck_together(stuck: list[Standing]) -> list[Standing]:
    """All members of a group on devices, if it is one and the same call that none of them can finish."""
    by_call = defaultdict(list)
    for one in stuck:
        if (call := one.stuck_in) and call.number and _is_on_device(call):
            by_call[call.group, call.number, call.members].append(one)
    return next((own for (_, _, members), own in by_call.items() if len(own) == len(_members(members))), [])


def _not_started(standings: list[Standing]) -> list[int]:
    """With NCCL's timing on: ranks whose device has begun none of its calls, though others have begun one of them."""
    begun = {(call.group, call.number) for one in standings for call in one.calls if call.has_started}
    return [
        one.rank
        for one in standings
        if one.stuck_in
        and (one.stuck_in.group, one.stuck_in.number) in begun
        and not any(call.has_started or (call.is_pending and not call.number) for call in one.calls)
    ]


def _mismatch(stuck: list[Standing], is_cycle: bool) -> Deadlock:
    """Every rank waits. If a few do so in another call than the rest, they are the ones that went astray."""
    stuck = [replace(one, stuck_in=one.stuck_in or next(reversed(one.calls), None)) for one in stuck]
    by_call = defaultdict(list)
    for one in stuck:
        call = one.stuck_in
        by_call[
            (call.operation, call.number, call.number and call.label) if call else one.where, one.sizes, one.step
        ].append(one)
    groups = sorted(by_call.values(), key=len, reverse=True)
    same_group = len({one.stuck_in.group if one.stuck_in else None for one in stuck}) == 1
    # Devices that are a call apart may only have been looked at in different moments.
    are_apart = len({call.number for one in stuck if (call := one.stuck_in) and _is_on_device(call)}) > 1
    if len(groups) == 1 or not (is_cycle or (same_group and not are_apart)):
        return Deadlock(fix="check_network", waiting=stuck)
    odd = [one for alike in groups[1:] for one in alike]
    if len(groups[0]) == len(groups[1]):
        # With no majority, a rank that has skipped a collective is known by being a step ahead.
        furthest = max(one.step or 0 for one in stuck)
        odd = [one for one in stuck if (one.step or 0) == furthest]
    where = odd[0].where if len(odd) < len(stuck) else None
    return Deadlock(fix="match_collectives", culprits=odd, waiting=stuck, calls_differ=True, where=where)


@functools.lru_cache(maxsize=4096)
def _members(text: str) -> frozenset[int]:
    try:
        return frozenset(parse_ranks(text))
    except ValueError:
        return frozenset()
