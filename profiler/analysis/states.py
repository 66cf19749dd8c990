"""The state of each rank and of its run. `status`, `analyse`, the metrics and the page all take it from here."""

from collections.abc import Iterable
from typing import Literal, get_args

from profiler.records.control import SeenStatus
from profiler.records.monitor_record import QUIET_STATES, MonitorRecord
from profiler.records.script import ScriptStatus

State = Literal["starting", "running", "hung", "silent", "finished", "ended", "failed", "killed"]
STATES: tuple[State, ...] = get_args(State)
WELL: tuple[State, ...] = ("starting", "running", "finished")
ALIVE: tuple[State, ...] = ("starting", "running", "hung")
_WORST_FIRST: tuple[State, ...] = ("failed", "killed", "hung", "silent", "starting", "running", "ended", "finished")
_MAX_MISSED_WRITES = 3
"""A record is late once this many of its writes have been missed."""
_CLOCK_SLACK_SECONDS = 30
"""The clocks of two hosts may differ by this much."""


def state_of_rank(record: MonitorRecord | None, seen: SeenStatus | None, now: float | None) -> State:
    """Return a rank's state. Its status is newer than its record. Without one, the record's age at `now` decides."""
    if record and record.ending:
        return record.ending
    if seen:
        return _state_by_status(seen)
    if record and now:
        return _state_by_record(record, now)
    return "silent"


def _state_by_status(seen: SeenStatus) -> State:
    status = seen.status
    if status.ending:
        return status.ending
    if not seen.alive:
        return "silent"
    if status.state == "hanging":
        return "hung"
    return "starting" if status.step == status.first_step else "running"


def _state_by_record(record: MonitorRecord, now: float) -> State:
    if now - record.written_at >= _MAX_MISSED_WRITES * record.flush_seconds + _CLOCK_SLACK_SECONDS:
        return "silent"
    if record.hangs and record.hangs[-1].ended_at is None:
        hang = record.hangs[-1]
        if hang.state == "suspended":
            return "silent"
        if hang.state not in QUIET_STATES:
            return "hung"
    return "starting" if record.spent and record.step == record.spent.first_step else "running"


def first_to_fail(records: list[MonitorRecord]) -> MonitorRecord | None:
    """Return the rank whose failure ended the job."""

    def order(record: MonitorRecord) -> tuple[bool, float]:
        # Once one rank has failed, its peers lose their connection, and a launcher sends SIGTERM to the rest.
        has_only_followed = record.has_lost_a_peer or record.got_sigterm
        return has_only_followed, record.written_at

    failed = [record for record in records if record.ending in ("failed", "killed")]
    return min(failed, key=order, default=None)


def state_of_run(states: Iterable[State], records: list[MonitorRecord]) -> State:
    """Return how the first rank to fail has ended, or else the worst of the ranks' states."""
    failed = first_to_fail(records)
    if failed and failed.ending:
        return failed.ending
    return worst_state(states)


def worst_state(states: Iterable[State]) -> State:
    return min(states, key=_WORST_FIRST.index, default="silent")


def state_of_script(script: ScriptStatus) -> State:
    """Return the state of the script of `profiler run`, as its own status has it."""
    if script.ending:
        return script.ending
    return "silent" if script.is_silent else "running"
