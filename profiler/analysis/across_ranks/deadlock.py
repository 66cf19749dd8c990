"""One verdict on a hang: follow the ranks that wait to those that wait for nobody."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from profiler.analysis.summary import Finding
from profiler.analysis.wording import ranks_label
from profiler.ranks import parse_ranks
from profiler.store.monitor_record import Call

T = TypeVar("T", bound=Hashable)
_MOST_GROUPS = 4
_SAME_SIZES = ("all_reduce", "allreduce", "broadcast", "reduce")
_ADVICE = "Look at what that code waits for, such as storage or a lock, and at that rank's log and host."
_MISMATCH_ADVICE = (
    "Every rank of a group must make the same collectives in the same order. Look for one under a condition that "
    "differs between ranks, or for data that runs out on one of them."
)


@dataclass
class Standing:
    """Where one rank stands."""

    rank: int
    calls: list[Call] = field(default_factory=list)
    where: str | None = None
    stack: list[str] = field(default_factory=list)
    step: int | None = None
    waits: bool = False
    """Its stack shows it waiting for other ranks."""
    condition: str = ""
    """Completes "Rank 3 ...", where it is not simply at `where`."""


def find_deadlock(standings: list[Standing], excused: Iterable[int] = ()) -> Finding:
    """Any member of a group that is not listed has left no word. The `excused` ranks are never blamed."""
    by_rank = {one.rank: one for one in standings}
    waiting, awaited = _who_waits(by_rank)
    guilty = sorted(awaited - set(waiting) - set(excused))
    if not awaited and any(one.waits for one in standings):
        guilty = [one.rank for one in standings if not one.waits and one.rank not in excused]
    if not guilty and (unheard := sorted(awaited - set(waiting))):
        message = f"Ranks wait for {ranks_label(unheard).lower()}, of which nothing more is known."
        return Finding("hang", [], 1.0, message, _ADVICE, _stacks(standings))
    if not guilty and (waiting or any(one.waits for one in standings)):
        return _mismatch(standings, waiting, is_cycle=bool(waiting) and awaited <= set(waiting))
    culprits = [by_rank.get(rank) or Standing(rank, condition="has left no record") for rank in guilty] or standings
    lines = [
        f"{ranks_label([one.rank for one in alike])} {_plural(text, len(alike))}."
        for text, alike in _grouped(culprits, lambda one: one.condition or _at(one))[:_MOST_GROUPS]
    ]
    named = {one.rank for one in culprits}
    others = [one for one in standings if one.rank not in named and (one.waits or one.rank in waiting)]
    direct = [one for one in others if one.rank not in waiting or named & _members(waiting[one.rank].members)]
    for text, alike in _grouped(direct, lambda one: _in_call(one, waiting.get(one.rank)))[:2]:
        verb, whom = "waits" if len(alike) == 1 else "wait", "it" if len(named) == 1 else "them"
        lines.append(f"{ranks_label([one.rank for one in alike])} {verb} for {whom} {text}.")
    if behind := sorted({one.rank for one in others} - {one.rank for one in direct}):
        lines.append(f"{ranks_label(behind)} {'waits' if len(behind) == 1 else 'wait'} behind those.")
    steps = [one.step for one in others if one.step is not None]
    is_ahead = bool(steps) and (culprits[0].step or 0) > max(steps) and not culprits[0].where
    where = max(_grouped(culprits, lambda one: one.where), key=lambda pair: len(pair[1]))[0]
    advice = _MISMATCH_ADVICE if is_ahead or "stopped" in culprits[0].condition else _ADVICE
    return Finding("hang", sorted(named), 1.0, " ".join(lines), advice, _stacks(culprits + others), where=where)


def has_waiting_ranks(standings: list[Standing]) -> bool:
    return bool(_who_waits({one.rank: one for one in standings})[0])


def _who_waits(by_rank: dict[int, Standing]) -> tuple[dict[int, Call], set[int]]:
    """For each rank that waits, its first call that another has not come to. And all ranks that are waited for."""
    reached: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for one in by_rank.values():
        for call in one.calls:
            reached[call.group][one.rank] = max(call.number, reached[call.group].get(one.rank, 0))

    @functools.cache
    def missing(group: str, members: str, number: int, is_pending: bool) -> frozenset[int]:
        # Without any call of a rank in this group, only a pending call shows that it is missing.
        unknown = -1 if is_pending else number
        return frozenset(rank for rank in _members(members) if reached[group].get(rank, unknown) < number)

    waiting, awaited = dict[int, Call](), set[frozenset[int]]()
    for one in by_rank.values():
        for call in one.calls:
            if absent := missing(call.group, call.members, call.number, call.is_pending):
                waiting.setdefault(one.rank, call)
                awaited.add(absent)
    return waiting, set().union(*awaited)


def _mismatch(standings: list[Standing], waiting: dict[int, Call], is_cycle: bool) -> Finding:
    """Every rank waits. If a few do so in another call than the rest, they are the ones that went astray."""
    stuck = [one for one in standings if one.waits or one.rank in waiting]
    calls = {one.rank: waiting.get(one.rank) or next(reversed(one.calls), None) for one in stuck}

    def described(one: Standing) -> str:
        call = calls[one.rank]
        sizes = f", with sizes {call.sizes}" if call and call.operation in _SAME_SIZES and call.sizes else ""
        step = f", in step {one.step}" if one.step is not None else ""
        return f"{_in_call(one, call)}{sizes}{step}"

    groups = _grouped(stuck, described)
    lines = [
        f"{ranks_label([one.rank for one in alike])} {_plural(f'is {text}', len(alike))}." for text, alike in groups
    ]
    same_group = len({call.group if call else None for call in calls.values()}) == 1
    if len(groups) == 1 or not (is_cycle or same_group):
        lines.append("No rank is seen to be missing, so which is at fault cannot be told.")
        advice = "Check the network, and each host's log for a device's error."
        return Finding("hang", [], 1.0, " ".join(lines[-_MOST_GROUPS - 1 :]), advice, _stacks(stuck))
    odd = [one for _, alike in groups[1:] for one in alike]
    if len(groups[0][1]) == len(groups[1][1]):
        # With no majority, a rank that has skipped a collective is known by being a step ahead.
        furthest = max(one.step or 0 for one in stuck)
        odd = [one for one in stuck if (one.step or 0) == furthest]
    lines = [*lines[:_MOST_GROUPS][::-1], "Their calls do not match."]
    ranks = sorted(one.rank for one in odd)
    where = odd[0].where if len(odd) < len(stuck) else None
    return Finding("hang", ranks, 1.0, " ".join(lines), _MISMATCH_ADVICE, _stacks(odd + stuck), where=where)


def _at(one: Standing) -> str:
    return f"is at {one.where}" if one.where else "has not come"


def _in_call(one: Standing, call: Call | None) -> str:
    if call is None:
        return f"at {one.where}" if one.where else "in a collective"
    return f"in {call.operation} {call.number} of group {call.label}" if call.number else f"in a {call.operation}"


def _plural(text: str, count: int) -> str:
    verb, _, rest = text.partition(" ")
    return text if count == 1 else f"{ {'is': 'are', 'has': 'have', 'holds': 'hold'}.get(verb, verb) } {rest}"


def _grouped(standings: list[Standing], key: Callable[[Standing], T]) -> list[tuple[T, list[Standing]]]:
    """Largest first."""
    groups = defaultdict(list)
    for one in standings:
        groups[key(one)].append(one)
    return sorted(groups.items(), key=lambda pair: -len(pair[1]))


def _stacks(standings: list[Standing]) -> list[str]:
    """Equal stacks are told once, in the order given."""
    ranks: defaultdict[tuple[str, ...], set[int]] = defaultdict(set)
    for one in standings:
        if one.stack:
            ranks[tuple(one.stack[-8:])].add(one.rank)
    lines = [f"{ranks_label(sorted(own))}: {' > '.join(stack)}" for stack, own in ranks.items()]
    return lines[:_MOST_GROUPS] + [f"And {len(lines) - _MOST_GROUPS} other stacks."] * (len(lines) > _MOST_GROUPS)


@functools.lru_cache(maxsize=4096)
def _members(text: str) -> frozenset[int]:
    try:
        return frozenset(parse_ranks(text))
    except ValueError:
        return frozenset()
