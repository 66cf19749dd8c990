"""Gather the ranks' notes of each hang, and say of the ranks that left none what became of them."""

import math
from collections.abc import Container

from msgspec.structs import replace

from profiler.analysis.across_ranks.deadlock import Standing, find_deadlock
from profiler.analysis.summary import Finding
from profiler.analysis.wording import long_time, ranks_label
from profiler.plurals import counted
from profiler.store.journal_notes import GOT_SIGTERM
from profiler.store.monitor_record import QUIET_STATES, Hang, MonitorRecord

_MOST_HANGS = 3


def find_hangs(records: list[MonitorRecord], alive: Container[int]) -> list[Finding]:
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
    findings = [_judge(episode, records, alive) for episode in reversed(episodes)]
    found = [finding for finding in findings if finding][:_MOST_HANGS]
    return found if any(map(is_ongoing, found)) else _find_killed(records, alive) + found


def idle_ranks(records: list[MonitorRecord]) -> str | None:
    """A sentence on the ranks that are taken for an idle server, since a stuck queue would look the same."""
    idle = [
        (one.rank, hang) for one in records for hang in one.hangs[-1:] if hang.state == "idle" and not hang.ended_at
    ]
    if not idle:
        return None
    return (
        f"{ranks_label([rank for rank, _ in idle])}: waiting for a request since step {idle[0][1].step}, at "
        f"{idle[0][1].where}. That is taken for an idle server, and no hang."
    )


def _find_killed(records: list[MonitorRecord], alive: Container[int]) -> list[Finding]:
    """On gloo a dead rank hangs nobody: its peers end with an error."""
    survivors = [record for record in records if record.has_lost_a_peer]
    ended_at = min((record.written_at for record in survivors), default=None)

    def died_first(record: MonitorRecord) -> bool:
        # Once one rank has failed, a launcher sends SIGTERM to the rest.
        if record.was_killed and record.ended != GOT_SIGTERM:
            return True
        return (record.was_killed or not record.ended) and record.written_at < (ended_at or 0)

    killed = [one for one in records if survivors and one.rank not in alive and died_first(one)]
    if not killed:
        return []
    ranks, how = [one.rank for one in killed], killed[0].ended or "the job died without a word"
    message = (
        f"{ranks_label(ranks)} {how.removeprefix('the job ')}. {ranks_label([one.rank for one in survivors])} then "
        f"ended in step {survivors[0].step}, with a broken connection."
    )
    advice = "Look in that host's system log for the out-of-memory killer, and in that rank's log for a crash."
    return [Finding("hang", ranks, 1.0, message, advice)]


def is_ongoing(finding: Finding) -> bool:
    return finding.id == "hang" and finding.cause != "ended"


def _judge(notes: dict[int, Hang], records: list[MonitorRecord], alive: Container[int]) -> Finding | None:
    states = {hang.state for hang in notes.values()}
    if states <= set(QUIET_STATES):
        return None
    noticed = max(hang.noticed_at for hang in notes.values())
    standings, excused = [], list[int]()
    for record in records:
        if hang := notes.get(record.rank):
            waits = hang.state in ("peers", "listening")
            standings.append(
                Standing(record.rank, hang.calls, hang.where, hang.stack, hang.step, waits, _condition(hang))
            )
        elif record.was_killed and record.written_at <= noticed:
            condition = f"has died in step {record.step}: {record.ended}"
            standings.append(Standing(record.rank, step=record.step, condition=condition))
        elif record.ended and record.written_at <= noticed:
            condition = f"has stopped after {counted(record.step, 'step')}, since {record.ended}"
            standings.append(Standing(record.rank, step=record.step, condition=condition))
        elif record.rank in alive or record.written_at > noticed or not noticed:
            excused.append(record.rank)
        else:
            condition = f"has not been heard from since step {record.step} or soon after, and may be dead or frozen"
            standings.append(Standing(record.rank, step=record.step, condition=condition))
    if not any(one.waits or one.calls for one in standings):
        standings = [one for one in standings if one.rank in notes]
    finding = find_deadlock(standings, excused)
    if not noticed and len(notes) > 1:
        finding = replace(finding, ranks=[], message=f"{finding.message} Which waits for which was not recorded.")
    first = min(notes.values(), key=lambda hang: hang.began_at)
    if not noticed or all(hang.ended_at for hang in notes.values()):
        seconds = max(hang.ended_at or 0 for hang in notes.values()) - first.began_at
        length = max(record.written_at - record.began_at for record in records)
        lead = f"The job hung in step {first.step}{f' for {long_time(seconds)}' * bool(noticed)}, and went on."
        share = min(seconds / length, 1.0) if length > 0 else 0.0
        return replace(finding, share=share, evidence=[lead, *finding.evidence], cause="ended")
    return replace(finding, evidence=[f"The job has stood still since step {first.step}.", *finding.evidence])


def _condition(hang: Hang) -> str:
    """Completes "Rank 3 ...", where it is not simply at a place."""
    if hang.state == "suspended":
        return "is suspended, by a signal or a debugger"
    if hang.state != "native":
        return ""
    if hang.stack_age_seconds is None:
        return f"is at {hang.where}, in native code that holds the GIL"
    age = long_time(hang.stack_age_seconds)
    return f"is in native code that holds the GIL. Its last sample, from {age} earlier, is at {hang.where}"
