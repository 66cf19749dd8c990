"""Gather the ranks' notes of each hang, and say of the ranks that left none what became of them."""

import math
from collections.abc import Container

from profiler.analysis.detectors.deadlock import find_deadlock
from profiler.analysis.standings import Deadlock, LostRanks, Standing, State
from profiler.records.journal_notes import GOT_SIGTERM
from profiler.records.monitor_record import QUIET_STATES, Hang, MonitorRecord

_MAX_HANGS = 3


def find_hangs(records: list[MonitorRecord], alive: Container[int]) -> list[Deadlock]:
    """The latest first. Notes that overlap in time are of one hang. The first release's have no times, only steps."""
    episodes: list[dict[int, Hang]] = []
    reach, notes = -1.0, [(hang, record.rank) for record in records for hang in record.hangs]
    for hang, rank in sorted(notes, key=lambda pair: (pair[0].noticed_at, pair[0].step)):
        at = hang.noticed_at or hang.step
        if at > reach or rank in episodes[-1]:
            episodes.append({})
            reach = at
        episodes[-1][rank] = hang
        reach = max(reach, hang.ended_at or math.inf if hang.noticed_at else at)
    return list(filter(None, (_judge(episode, records, alive) for episode in reversed(episodes))))[:_MAX_HANGS]


def find_idle_ranks(records: list[MonitorRecord]) -> dict[int, Hang]:
    """Those that are taken for an idle server. A stuck queue would look the same."""
    return {one.rank: hang for one in records for hang in one.hangs[-1:] if hang.state == "idle" and not hang.ended_at}


def find_lost_ranks(records: list[MonitorRecord], alive: Container[int]) -> LostRanks | None:
    survivors = [record for record in records if record.has_lost_a_peer]
    ended_at = min((record.written_at for record in survivors), default=None)

    def died_first(record: MonitorRecord) -> bool:
        # Once one rank has failed, a launcher sends SIGTERM to the rest.
        if record.was_killed and record.ended != GOT_SIGTERM:
            return True
        return (record.was_killed or not record.ended) and record.written_at < (ended_at or 0)

    killed = [one for one in records if survivors and one.rank not in alive and died_first(one)]
    if not killed:
        return None
    return LostRanks(
        ranks=[one.rank for one in killed],
        how=killed[0].ended,
        survivors=[one.rank for one in survivors],
        step=survivors[0].step,
    )


def _judge(notes: dict[int, Hang], records: list[MonitorRecord], alive: Container[int]) -> Deadlock | None:
    if {hang.state for hang in notes.values()} <= set(QUIET_STATES):
        return None
    noticed = max(hang.noticed_at for hang in notes.values())
    standings, excused = [], list[int]()
    for record in records:
        if hang := notes.get(record.rank):
            standings.append(_standing(record.rank, hang))
        elif record.ended and record.written_at <= noticed:
            state: State = "died" if record.was_killed else "stopped"
            standings.append(Standing(rank=record.rank, step=record.step, state=state, ended=record.ended))
        elif record.rank in alive or record.written_at > noticed or not noticed:
            excused.append(record.rank)
        else:
            standings.append(Standing(rank=record.rank, step=record.step, state="silent"))
    if not any(one.waits or one.calls for one in standings):
        standings = [one for one in standings if one.rank in notes]
    deadlock, first = find_deadlock(standings, excused), min(notes.values(), key=lambda hang: hang.began_at)
    deadlock.step, deadlock.is_order_known = first.step, bool(noticed) or len(notes) == 1
    if not noticed or all(hang.ended_at for hang in notes.values()):
        deadlock.has_ended = True
        deadlock.seconds = max(hang.ended_at or 0 for hang in notes.values()) - first.began_at
        length = max(record.written_at - record.began_at for record in records)
        deadlock.share = min(deadlock.seconds / length, 1.0) if length > 0 else 0.0
    return deadlock


def _standing(rank: int, hang: Hang) -> Standing:
    return Standing(
        rank=rank,
        calls=hang.calls,
        where=hang.where,
        stack=hang.stack,
        step=hang.step,
        waits=hang.state in ("peers", "listening"),
        state="suspended" if hang.state == "suspended" else "native" if hang.state == "native" else None,
        stack_age_seconds=hang.stack_age_seconds,
    )
