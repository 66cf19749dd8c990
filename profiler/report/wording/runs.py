"""The first line of the answer for a monitored run, or for flight recorder dumps."""

from profiler.analysis.summary import Finding
from profiler.figures import duration, ranks_label
from profiler.report.wording.hangs import how_it_ended
from profiler.report.wording.terms import Job
from profiler.store.monitor_record import MonitorRecord

NOBODY_WAITS = "No rank was waiting in a collective when these dumps were taken."
ONLY_COUNTS_DIFFER = "No call is pending, and only the ranks' counts differ. If the job was running, it is no hang."


def run_verdict(findings: list[Finding], killed: MonitorRecord | None, step_us: float | None, job: Job) -> str:
    """`killed` is the first rank that was, and `step_us` the median step."""
    if killed and killed.ended and not (findings and findings[0].id == "hang"):
        how = f"{job.subject([killed.rank])} {how_it_ended(killed.ended)}, in step {killed.step}."
        return " ".join([how, *(finding.message for finding in findings[:1])])
    if findings:
        return findings[0].message
    if step_us is None:
        return "The monitor has timed no step, so it has nothing to judge."
    late_rank = "late rank, " * job.has_ranks
    return (
        f"A step takes {duration(step_us)}. The monitor has found no {late_rank}hang, stall, slowdown or wait for "
        "data. It does not look inside a step, which a capture does."
    )


def from_steps(first: int, last: int) -> str:
    return f"This is from steps {first} to {last}."


def no_dump(ranks: list[int]) -> str:
    return f"{ranks_label(ranks)}: no readable dump. A rank that has died leaves none."
