"""The status of a job under `profiler run` that has yet to start its profiler, from its processes' own word."""

from profiler.analysis.findings.hangs import Hung
from profiler.analysis.findings.wording import Wording, agreeing, sentences
from profiler.analysis.loading.job_status import JobStatus, still_starting
from profiler.analysis.model.deadlock import Standing, find_deadlock
from profiler.common.units import long_time, ranks_label
from profiler.records.control import JobChannel
from profiler.records.starting import Starting

_NO_NAME = "not named yet"


def takes_precedence(processes: list[Starting], running: list[JobChannel]) -> bool:
    """Return whether the word of these processes says more than the statuses of the jobs that are running.

    A process that waits at the rendezvous, or the one that has started it, may have a monitor already.
    """
    if not any(process.is_at_rendezvous for process in processes):
        return bool(processes) and not running
    statuses = [seen.status for job in running for seen in job.read_statuses().values()]
    return all(status.step == status.first_step for status in statuses)


def status_before_start(processes: list[Starting]) -> JobStatus:
    """Return the status of a job that has no monitor yet, and so no ranks to show."""
    at_rendezvous = [process for process in processes if process.is_at_rendezvous]
    if not at_rendezvous:
        longest = max(processes, key=lambda process: process.seconds)
        return JobStatus(_NO_NAME, "starting", still_starting(longest.where, longest.seconds))

    first = max(at_rendezvous, key=lambda process: process.seconds)
    of_this_job = [process for process in processes if process.world_size == first.world_size]
    waiting = {process.rank: process for process in of_this_job if process.is_at_rendezvous}
    on_their_way = {process.rank: process for process in of_this_job if process.rank not in waiting}
    missing = [rank for rank in range(first.world_size) if rank not in waiting]
    for_how_long = f"for {long_time(first.seconds)}"
    at_line = f", at {first.where}" if first.where else ""

    # A rank that still imports or computes is only late, however long that takes.
    quiet_seconds = min([first.seconds, *(process.quiet_seconds for process in on_their_way.values())])
    if quiet_seconds <= first.hang_seconds:
        wait = f"The job is starting. Rank {first.rank} has waited at the rendezvous {for_how_long}{at_line}."
        late = f"{ranks_label(missing)} {agreeing(len(missing), 'has', 'have')} not come yet." if missing else ""
        return JobStatus(_NO_NAME, "starting", sentences(wait, late))

    standings = [_standing(process) for process in (*waiting.values(), *on_their_way.values())]
    standings += [Standing(rank=rank, condition="no_record") for rank in missing if rank not in on_their_way]
    finding = Hung.of(find_deadlock(standings)).to_finding(Wording(has_ranks=True))
    verdict = sentences(f"The job is hung, and has stood still {for_how_long}.", finding.message)
    return JobStatus(_NO_NAME, "hung", verdict, findings=[finding])


def _standing(process: Starting) -> Standing:
    return Standing(
        rank=process.rank,
        where=process.where,
        location=process.location,
        waits=process.is_at_rendezvous,
        is_at_rendezvous=process.is_at_rendezvous,
    )
