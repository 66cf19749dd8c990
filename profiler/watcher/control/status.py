"""One rank's status in the control folder."""

import time
from pathlib import Path
from typing import NamedTuple

from profiler.ranks import format_ranks, select_ranks
from profiler.store.attempt import Ending
from profiler.store.control import JobChannel, Status
from profiler.store.journal_notes import CaptureState, JobDescription
from profiler.watcher.record_files import shared_folder

_WRITES_PER_SECOND = 64


class Health(NamedTuple):
    """What the monitor knows of the rank just now."""

    is_hanging: bool = False
    is_quiet: bool = False
    is_at_work: bool = False
    where: str | None = None


_NOTHING_KNOWN = Health()


def listening_ranks(job: JobDescription) -> list[int]:
    return list(range(job.world_size)) if job.monitor.enable else select_ranks(job.ranks, job.world_size)


class StatusFile:
    def __init__(self, job: JobDescription) -> None:
        listening = listening_ranks(job)
        self.channel = JobChannel(Path(job.dynamic_param.config_path), job.run)
        self.interval_seconds = max(2.0, len(listening) / _WRITES_PER_SECOND)
        self._job, self._listening = job, format_ranks(listening)
        self._written: tuple[float, object] = (0.0, None)

    def report(
        self,
        state: CaptureState,
        step: int,
        steps_per_second: float | None,
        cause: str | None = None,
        ending: Ending | None = None,
        health: Health = _NOTHING_KNOWN,
    ) -> None:
        """It is written if it has news, and otherwise once in each interval."""
        job, (written_at, written) = self._job, self._written
        news = (state, cause, ending, health.is_at_work, step == job.first_step)
        if news == written and time.monotonic() - written_at < self.interval_seconds:
            return
        self._written = (time.monotonic(), news)
        self.channel.write_status(
            Status(
                rank=job.rank,
                world_size=job.world_size,
                listening_ranks=self._listening,
                host=job.host,
                pid=job.process,
                step=step,
                steps_per_second=steps_per_second,
                state=state.state,
                last_error=state.last_error,
                interval_seconds=self.interval_seconds,
                outcomes=state.outcomes,
                records=str(shared_folder(job)) if job.monitor.enable else None,
                cause=cause,
                ending=ending,
                first_step=job.first_step,
                where=health.where,
                is_at_work=health.is_at_work,
            )
        )
