"""The state of each rank and of its run. `status`, `analyse`, the metrics and the page all take it from here."""

from collections.abc import Iterable
from typing import Literal

from profiler.records.attempt import Ending
from profiler.records.control import SeenStatus
from profiler.records.journal_notes import GOT_SIGTERM
from profiler.records.monitor_record import QUIET_STATES, MonitorRecord

State = Literal["starting", "running", "hung", "silent", "finished", "ended", "failed", "killed"]
STATES: tuple[State, ...] = ("starting", "running", "hung", "silent", "finished", "ended", "failed", "killed")
WELL: tuple[State, ...] = ("starting", "running", "finished")
ALIVE: tuple[State, ...] = ("starting", "running", "hung")
# A record is late once this many of its writes have been missed, and this much more for clocks that differ.
_MISSED_WRITES, _SLACK_SECONDS = 3, 30


def state_of_rank(record: MonitorRecord | None, seen: SeenStatus | None, now: float | None) -> State:
    """A status is newer than a record. With `now`, a record's own age stands in for one."""
    if ending := (record and ending_of(record)) or (seen and seen.status.ending):
        return ending
    if seen and seen.status.state == "stopped":
        return "finished"  # Before 0.5 a status did not say how.
    is_recent = record and now and now - record.written_at < _MISSED_WRITES * record.flush_seconds + _SLACK_SECONDS
    hang = next((hang for hang in record.hangs[-1:] if hang.ended_at is None), None) if record else None
    if not (seen.alive if seen else is_recent) or (not seen and hang and hang.state == "suspended"):
        return "silent"
    if (seen and seen.status.state == "hanging") or (not seen and hang and hang.state not in QUIET_STATES):
        return "hung"
    if seen:
        return "starting" if seen.status.step == seen.status.first_step else "running"
    return "starting" if record and record.spent and record.step == record.spent.first_step else "running"


def ending_of(record: MonitorRecord) -> Ending | None:
    """Records from before 0.5 have only the words."""
    if record.ending or not record.ended:
        return record.ending
    if record.was_killed or "SIGTERM" in record.ended:
        return "killed"
    return "failed" if record.ended.startswith("the job ended with") else "finished"


def first_to_fail(records: list[MonitorRecord]) -> MonitorRecord | None:
    """Once one rank has failed, its peers lose their connection, and a launcher sends SIGTERM to the rest."""
    failed = [record for record in records if ending_of(record) in ("failed", "killed")]
    return min(failed, key=lambda one: (one.has_lost_a_peer or one.ended == GOT_SIGTERM, one.written_at), default=None)


def state_of_run(states: Iterable[State], records: list[MonitorRecord]) -> State:
    found, first = set(states), first_to_fail(records)
    if first and (ending := ending_of(first)):
        return ending
    worst_first: tuple[State, ...] = ("failed", "killed", "hung", "silent", "starting", "running", "ended", "finished")
    return next((state for state in worst_first if state in found), "silent")
