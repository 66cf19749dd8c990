"""The first line of the answer for a monitored run, or for flight recorder dumps."""

from profiler.analysis.summary import MonitoredRun
from profiler.figures import duration, ranks_label
from profiler.report.wording.hangs import how_it_ended
from profiler.report.wording.terms import Job
from profiler.store.monitor_record import MonitorRecord

NOBODY_WAITS = "No rank was waiting in a collective when these dumps were taken."
ONLY_COUNTS_DIFFER = "No call is pending, and only the ranks' counts differ. If the job was running, it is no hang."


def run_verdict(run: MonitoredRun, killed: MonitorRecord | None, step_us: float | None, job: Job) -> str:
    """`killed` is the first rank that was, and `step_us` the mean step."""
    findings = run.findings
    if killed and killed.ended and not (findings and findings[0].id == "hang"):
        how = f"{job.subject([killed.rank])} {how_it_ended(killed.ended)}, in step {killed.step}."
        return " ".join([how, *(finding.message for finding in findings[:1])])
    if findings:
        return findings[0].message
    if step_us is None:
        return "The job has made too few steps for the monitor, which leaves out the first ten and those of a capture."
    late_rank, limit = "late rank, " * job.has_ranks, " in what it can tell" * bool(run.warnings)
    return (
        f"A step takes {duration(step_us)}. The monitor has found no {late_rank}hang, stall, slowdown or wait for "
        f"data{limit}. It does not look inside a step, which a capture does."
    )


def from_steps(first: int, last: int) -> str:
    return f"This is from steps {first} to {last}."


def no_dump(ranks: list[int]) -> str:
    return f"{ranks_label(ranks)}: no readable dump. A rank that has died leaves none."
