"""Who is to blame for a hang: follow the ranks that wait, to those that wait for nobody."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from profiler.common.ranks import parse_ranks
from profiler.common.stacks import Location
from profiler.records.monitor_record import Call

_CPU_BACKENDS = ("gloo:", "mpi:")
"""The names of such groups begin with their backend."""
_OPERATIONS_WITH_EQUAL_SIZES = ("all_reduce", "allreduce", "broadcast", "reduce")

Condition = Literal["no_record", "died", "stopped", "silent", "suspended", "native", "last_call", "device"]
Reason = Literal["blocked", "calls_do_not_match", "stuck_gpu", "nobody_missing", "rendezvous"]


@dataclass(kw_only=True)
class Standing:
    """Where one rank stands in a job that has stopped moving."""

    rank: int
    calls: list[Call] = field(default_factory=list)
    where: str | None = None
    location: Location | None = None
    stack: list[str] = field(default_factory=list)
    step: int | None = None
    waits: bool = False
    """Its stack shows it waiting for other ranks."""
    condition: Condition | None = None
    """None if it is simply at `where`. With `last_call`, that is only where it made its last collective."""
    ended: str | None = None
    """Why it has stopped, in words."""
    stack_age_seconds: float | None = None
    stuck_in: Call | None = None
    is_at_rendezvous: bool = False
    """It waits for the other ranks to make a process group with it."""

    @property
    def is_stuck(self) -> bool:
        return self.waits or self.stuck_in is not None

    @property
    def sizes(self) -> str:
        """The sizes of the call that it is stuck in, if all ranks must give the same."""
        if self.stuck_in and self.stuck_in.operation in _OPERATIONS_WITH_EQUAL_SIZES:
            return self.stuck_in.sizes
        return ""


@dataclass(kw_only=True)
class Deadlock:
    reason: Reason
    culprits: list[Standing] = field(default_factory=list)
    waiting: list[Standing] = field(default_factory=list)
    behind: list[Standing] = field(default_factory=list)
    """These wait for ranks that wait."""
    unheard: list[int] = field(default_factory=list)
    """Ranks that are waited for, and cannot be blamed."""
    calls_differ: bool = False
    """Every rank waits, and not all in the same call."""
    blamed_line_of: Standing | None = None
    """The culprit whose line stands for the hang."""


class _Waits(NamedTuple):
    call_of_rank: dict[int, Call]
    """For each rank that waits, its first call that another has not come to, or else its first unfinished one."""
    awaited: set[int]
    """All ranks that are waited for."""
    missing_a_peer: set[int]
    """The ranks that wait in a call that another has not come to."""


def find_deadlock(standings: list[Standing], excused: Iterable[int] = ()) -> Deadlock:
    """Judge a hang. A member of a group that is not listed has left no word. The `excused` ranks are never blamed."""
    waits = _who_waits(standings)
    excused = set(excused)
    standings = [replace(standing, stuck_in=waits.call_of_rank.get(standing.rank)) for standing in standings]
    stuck = [standing for standing in standings if standing.is_stuck]
    awaited_and_free = waits.awaited - set(waits.call_of_rank)

    guilty = sorted(awaited_and_free - excused)
    if stuck and not waits.awaited:
        # No call shows who is missing, so it is those that do not wait.
        guilty = [standing.rank for standing in standings if not standing.is_stuck and standing.rank not in excused]
    if guilty:
        return _blame(guilty, standings, stuck)
    if awaited_and_free:
        return Deadlock(reason="blocked", waiting=standings, unheard=sorted(awaited_and_free))

    if guilty := _gpus_that_have_not_started(standings):
        for standing in standings:
            if standing.rank in guilty:
                standing.condition = "device"
        return _blame(guilty, standings, stuck)
    if stuck and all(standing.is_at_rendezvous for standing in stuck):
        return Deadlock(reason="rendezvous", waiting=stuck)
    if together := _stuck_together(stuck):
        # Their CPUs have run ahead, each to a step of its own.
        return _compare_calls([replace(standing, step=None) for standing in together], is_cycle=False)
    if stuck:
        return _compare_calls(stuck, is_cycle=bool(waits.awaited) and waits.awaited <= waits.missing_a_peer)
    return _blame([standing.rank for standing in standings], standings, stuck)


def has_waiting_ranks(standings: list[Standing]) -> bool:
    return bool(_who_waits(standings).call_of_rank)


def _blame(guilty: list[int], standings: list[Standing], stuck: list[Standing]) -> Deadlock:
    """Sort the other stuck ranks into those that wait for the guilty ones, and those that wait behind."""
    by_rank = {standing.rank: standing for standing in standings}
    culprits = [by_rank.get(rank) or Standing(rank=rank, condition="no_record") for rank in guilty]
    guilty_ranks = set(guilty)
    others = [standing for standing in stuck if standing.rank not in guilty_ranks]
    deadlock = Deadlock(reason=_reason(culprits[0], others), culprits=culprits)
    for standing in others:
        if standing.stuck_in is None or guilty_ranks & _members(standing.stuck_in.members):
            deadlock.waiting.append(standing)
        else:
            deadlock.behind.append(standing)
    culprits_at = Counter(culprit.where for culprit in culprits)
    deadlock.blamed_line_of = max(culprits, key=lambda culprit: culprits_at[culprit.where])
    return deadlock


def _reason(culprit: Standing, others: list[Standing]) -> Reason:
    if culprit.condition == "device":
        return "stuck_gpu"
    if culprit.condition == "no_record" and any(standing.is_at_rendezvous for standing in others):
        return "rendezvous"
    steps = [standing.step for standing in others if standing.step is not None]
    is_ahead = bool(steps) and (culprit.step or 0) > max(steps) and not culprit.where
    if is_ahead or culprit.condition == "stopped":
        return "calls_do_not_match"
    return "blocked"


def _who_waits(standings: list[Standing]) -> _Waits:
    reached: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for standing in standings:
        for call in standing.calls:
            last_numbers = reached[call.group]
            last_numbers[standing.rank] = max(call.number, last_numbers.get(standing.rank, 0))

    @functools.cache
    def absent_from(group: str, members: str, number: int, is_pending: bool) -> frozenset[int]:
        # Without any call of a rank in this group, only a pending call shows that it is missing.
        assumed_number = -1 if is_pending else number
        return frozenset(rank for rank in _members(members) if reached[group].get(rank, assumed_number) < number)

    unfinished_of_rank = {standing.rank: _first_unfinished_on_gpu(standing) for standing in standings}
    queueing = frozenset(rank for rank, calls in unfinished_of_rank.items() if calls)
    call_of_rank: dict[int, Call] = {}
    awaited_sets = set[frozenset[int]]()
    missing_a_peer = set[int]()
    for standing in standings:
        unfinished = unfinished_of_rank[standing.rank]
        for index, call in enumerate(unfinished or standing.calls):
            absent = absent_from(call.group, call.members, call.number, call.is_pending)
            # CPUs enqueue far ahead of their GPUs, some further than others. That holds up no GPU.
            is_only_enqueued_ahead = bool(unfinished) and index > 0 and absent <= queueing
            if absent and not is_only_enqueued_ahead:
                call_of_rank.setdefault(standing.rank, call)
                awaited_sets.add(absent)
                missing_a_peer.add(standing.rank)
        if unfinished:
            call_of_rank.setdefault(standing.rank, unfinished[0])
    return _Waits(call_of_rank, set().union(*awaited_sets), missing_a_peer)


def _is_on_gpu(call: Call) -> bool:
    return not call.group.startswith(_CPU_BACKENDS)


def _first_unfinished_on_gpu(standing: Standing) -> list[Call]:
    """Return a rank's first unfinished call in each of its groups on GPUs, in the order in which they were enqueued."""
    first_of_group: dict[str, Call] = {}
    for call in standing.calls:
        if call.is_pending and _is_on_gpu(call):
            first_of_group.setdefault(call.group, call)
    return list(first_of_group.values())


def _stuck_together(stuck: list[Standing]) -> list[Standing]:
    """Return all members of a group on GPUs, if it is one and the same call that none of them can finish."""
    by_call = defaultdict(list)
    for standing in stuck:
        call = standing.stuck_in
        if call and call.number and _is_on_gpu(call):
            by_call[call.group, call.number, call.members].append(standing)
    for (_, _, members), in_call in by_call.items():
        if len(in_call) == len(_members(members)):
            return in_call
    return []


def _gpus_that_have_not_started(standings: list[Standing]) -> list[int]:
    """Return the ranks whose GPU has begun none of its calls, though others have begun the one that it is stuck in.

    NCCL only records that with its timing on.
    """
    begun = {(call.group, call.number) for standing in standings for call in standing.calls if call.has_started}
    ranks = []
    for standing in standings:
        stuck_in = standing.stuck_in
        has_started = any(call.has_started for call in standing.calls)
        has_pending_message = any(call.is_pending and not call.number for call in standing.calls)
        if stuck_in and (stuck_in.group, stuck_in.number) in begun and not (has_started or has_pending_message):
            ranks.append(standing.rank)
    return ranks


def _compare_calls(stuck: list[Standing], is_cycle: bool) -> Deadlock:
    """Judge a hang in which every rank waits. If a few do so in another call than the rest, they went astray."""
    stuck = [replace(standing, stuck_in=standing.stuck_in or _last_call(standing)) for standing in stuck]
    by_call = defaultdict(list)
    for standing in stuck:
        by_call[_identity_of_call(standing), standing.sizes, standing.step].append(standing)
    majority, *minorities = sorted(by_call.values(), key=len, reverse=True)

    calls = [standing.stuck_in for standing in stuck]
    are_in_one_group = len({call.group if call else None for call in calls}) == 1
    # GPUs that are a call apart may only have been looked at in different moments.
    gpus_are_apart = len({call.number for call in calls if call and _is_on_gpu(call)}) > 1
    if not minorities or not (is_cycle or (are_in_one_group and not gpus_are_apart)):
        return Deadlock(reason="nobody_missing", waiting=stuck)

    astray = [standing for minority in minorities for standing in minority]
    if len(majority) == len(minorities[0]):
        # With no majority, a rank that has skipped a collective is known by being a step ahead.
        furthest = max(standing.step or 0 for standing in stuck)
        astray = [standing for standing in stuck if (standing.step or 0) == furthest]
    return Deadlock(
        reason="calls_do_not_match",
        culprits=astray,
        waiting=stuck,
        calls_differ=True,
        blamed_line_of=astray[0] if len(astray) < len(stuck) else None,
    )


def _last_call(standing: Standing) -> Call | None:
    return standing.calls[-1] if standing.calls else None


def _identity_of_call(standing: Standing) -> object:
    """Return a key that is equal for ranks in the same call. Where no call is known, the line stands for it."""
    call = standing.stuck_in
    if call is None:
        return standing.where
    # The two ends of a send name it differently.
    return call.operation, call.number, call.label if call.number else None


@functools.lru_cache(maxsize=4096)
def _members(text: str) -> frozenset[int]:
    try:
        return frozenset(parse_ranks(text))
    except ValueError:
        return frozenset()
