"""Gather the ranks' notes of each hang, and say of the ranks that left none what became of them."""

import math
from collections.abc import Container

from msgspec.structs import replace

from profiler.analysis.across_ranks.deadlock import Standing, find_deadlock
from profiler.analysis.summary import Finding
from profiler.analysis.wording import long_time
from profiler.store.monitor_record import Hang, MonitorRecord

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
    return [finding for finding in findings if finding][:_MOST_HANGS]


def is_ongoing(finding: Finding) -> bool:
    return finding.id == "hang" and finding.cause != "ended"


def _judge(notes: dict[int, Hang], records: list[MonitorRecord], alive: Container[int]) -> Finding | None:
    idle = [rank for rank, hang in notes.items() if hang.state == "idle"]
    if idle and all(hang.state in ("idle", "peers") for hang in notes.values()):
        return None  # A server, whose other ranks wait for the one that takes the requests.
    noticed = max(hang.noticed_at for hang in notes.values())
    standings, excused = [], list(idle)
    for record in records:
        if hang := notes.get(record.rank):
            native = f"is at {hang.where}, in native code that holds the interpreter lock" * (hang.state == "native")
            waits = hang.state == "peers"
            standings.append(Standing(record.rank, hang.calls, hang.where, hang.stack, hang.step, waits, native))
        elif record.ended and record.written_at <= noticed:
            condition = f"has stopped after {record.step} steps, since {record.ended}"
            standings.append(Standing(record.rank, step=record.step, condition=condition))
        elif record.rank in alive or record.written_at > noticed or not noticed:
            excused.append(record.rank)
        else:
            condition = f"has not been heard from since step {record.step}, and may be dead or frozen"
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
