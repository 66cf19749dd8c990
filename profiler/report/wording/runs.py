"""The first line of the answer for a monitored run, or for flight recorder dumps."""

from profiler.analysis.states import State
from profiler.analysis.summary import MonitoredRun
from profiler.common.units import duration, long_time, ranks_label, utc_time
from profiler.records.monitor_record import MonitorRecord
from profiler.report.wording.hangs import how_it_ended
from profiler.report.wording.terms import Job, agreeing

RankLine = tuple[int, State, str | None, str | None]
"""A rank with its state, why it does not run, and where it is."""
MAY_BE_RUNNING = "Dumps of a job that is running can look the same. If it was running, it is no hang."
ONLY_COUNTS_DIFFER = "No call is pending, and only the ranks' counts differ. If the job was running, it is no hang."


def headline(run: MonitoredRun, failed: MonitorRecord | None, silent: list[int], job: Job) -> str:
    """`failed` is the first rank that did."""
    if failed and failed.ended and _has_only_waited(run, failed.rank):
        # A rank that times out first has only waited longest.
        return f"The job {how_it_ended(failed.ended)}, after it had hung in step {failed.step}."
    if failed and failed.ended:
        where = f", at {failed.failure.where}" if failed.failure and failed.failure.where else ""
        first = " It was the first to fail." * (job.has_ranks and not failed.has_lost_a_peer)
        return f"{job.subject([failed.rank])} {how_it_ended(failed.ended)}{where}, in step {failed.step}.{first}"
    if run.state == "silent" and run.heard_at:
        return (
            f"{job.subject(silent)} {agreeing(len(silent), 'is', 'are')} silent, and may be dead, frozen or suspended. "
            f"The latest record is from {utc_time(run.heard_at)}."
        )
    return "The job is starting, and has finished no step yet." * (run.state == "starting")


def _has_only_waited(run: MonitoredRun, rank: int) -> bool:
    hangs = [finding for finding in run.findings if finding.is_ongoing_hang and finding.fix != "find_cause_of_death"]
    return bool(hangs) and rank not in hangs[0].ranks


def run_verdict(run: MonitoredRun, step_us: float | None, job: Job) -> str:
    """`step_us` is the mean step."""
    if run.headline or run.findings:
        return " ".join(filter(None, [run.headline, *(finding.message for finding in run.findings[:1])]))
    if step_us is None:
        return "The monitor's latest record has too few steps. It leaves out the first ten, and those of a capture."
    late_rank, limit = "late rank, " * job.has_ranks, " in what it can tell" * bool(run.warnings)
    return (
        f"A step takes {duration(step_us)}. The monitor has found no {late_rank}hang, stall, slowdown, leak or wait "
        f"for data{limit}. It does not look inside a step, which a capture does."
    )


def status_verdict(state: State, ranks: list[RankLine], run: MonitoredRun | None, is_monitored: bool) -> str:
    """Of a job as it is now."""
    findings = run.findings if run else []
    hang = next((finding.message for finding in findings if finding.is_ongoing_hang), None)
    current = hang or next((finding.message for finding in findings if finding.id != "hang"), "")
    own = [(rank, cause, where) for rank, its_state, cause, where in ranks if its_state == state]
    who = ranks_label([rank for rank, _, _ in own]) if len(own) < len(ranks) else "The job"
    cause, where = (own[0][1], own[0][2]) if own else (None, None)
    if state == "starting":
        return still_starting(where, None)
    if state in ("failed", "killed"):
        return f"{run.headline if run and run.headline else f'{who} {how_it_ended(cause or state)}.'} {current}".strip()
    if state == "silent":
        why = (
            f"It {how_it_ended(cause)}."
            if cause
            else "A silent rank is dead, frozen, or cut off from the control folder."
        )
        return f"{who}: silent. {why} {current}".strip()
    if state == "ended":
        return f"{who} has ended. Its exit status is not known, so it may have failed. {current}".strip()
    if state == "finished":
        return f"The job has finished. {current}".strip()
    if state == "hung":
        return hang or f"The job makes no progress{f', at {where}' if where else ''}."
    if run is None:
        remedy = (
            "The monitor has no record that can be read."
            if is_monitored
            else "Set monitor.enable: true to learn which rank holds it up."
        )
        return f"The job is running. {remedy}"
    return current or ("The job is running again, after a hang." if findings else run.verdict)


def still_starting(where: str | None, seconds: float | None) -> str:
    since = f"has been starting for {long_time(seconds)}" if seconds else "is starting"
    return f"The job {since}{f', and is at {where}' if where else ''}."


def from_steps(first: int, last: int) -> str:
    return f"This is from steps {first} to {last}."


def nobody_waits(unseen: list[int]) -> str:
    """`unseen` are the ranks that have no dump, or an empty one."""
    if unseen:
        return f"Whether the job hung cannot be told, since no call of {ranks_label(unseen).lower()} can be read."
    return "No rank was waiting in a collective when these dumps were taken."


def no_dump(ranks: list[int]) -> str:
    return f"{ranks_label(ranks)}: no readable dump. A rank that has died leaves none."
