"""Note where this rank stands when a step does not end. Analysis sets the ranks' notes side by side."""

import time
from collections.abc import Callable
from pathlib import Path

from profiler.capture.events import Event
from profiler.capture.monitor.arrivals import ArrivalLog
from profiler.capture.monitor.sampler import Spot, all_stacks
from profiler.logs import log
from profiler.store.files import write_atomic
from profiler.store.flight_entries import standing
from profiler.store.monitor_record import QUIET_STATES, Hang, MonitorRecord, hang_in_dump

_MOST_HANGS = 8


class Hangs:
    def __init__(
        self, record: MonitorRecord, folder: Path, arrivals: ArrivalLog, send: Callable[[Event], None]
    ) -> None:
        self.open: Hang | None = None
        self._record, self._folder, self._arrivals, self._send = record, folder, arrivals, send

    def begin(self, step: int, seconds: float, spot: Spot | None, activity: str, has_trained: bool) -> None:
        """An idle rank is noted too, since others may be waiting for it, but nothing is said."""
        now, where = time.time(), spot.where if spot else "a thread that has ended"
        hang = self.open = Hang(step, where, "", now - seconds, now, None, spot.stack if spot else [], activity)
        self._keep(hang)
        if self._record.world_size > 1:
            hang.calls = standing(self._arrivals.latest_calls()[0])
        # A server's other ranks wait for the next request to be passed on to them.
        pending = {call.operation for call in hang.calls if call.is_pending}
        if activity == "peers" and not has_trained and pending and pending <= {"broadcast", "recv"}:
            hang.state = "listening"
        if hang.state not in QUIET_STATES:
            self._tell(hang, seconds, all_stacks().encode(errors="replace"))

    def end(self, at: float) -> None:
        if self.open:
            self.open.ended_at, self.open = at, None

    def note_stuck(self, dump: bytes, step: int, since: float) -> None:
        """The interpreter lock was held for a hang's time, and is free again. The hang ends with its step."""
        if hang := hang_in_dump(dump, self._record):
            hang.step, hang.began_at, hang.noticed_at = step, since, since
            self.end(since)
            self.open = hang
            self._keep(hang)
            self._tell(hang, time.time() - since, dump)

    def _keep(self, hang: Hang) -> None:
        earlier = [one for one in self._record.hangs if one.state not in QUIET_STATES or self._record.world_size > 1]
        self._record.hangs = [*earlier[1 - _MOST_HANGS :], hang]

    def _tell(self, hang: Hang, seconds: float, stacks: bytes) -> None:
        hang.file = f"hang-step{hang.step}.txt"
        if hang.state == "peers":
            message = f"Step {hang.step} has waited for other ranks for {seconds:.0f} s, at {hang.where}."
            hint = "To see for which, run profiler status."
        else:
            message, hint = (
                f"Step {hang.step} has run for {seconds:.0f} s, at {hang.where}.",
                "The job is left running.",
            )
        log.warning("Rank %d: %s %s All stacks: %s", self._record.rank, message, hint, self._folder / hang.file)
        self._send(Event("hang", self._record.rank, hang.step, message, hang.where))
        write_atomic(self._folder / hang.file, stacks)
