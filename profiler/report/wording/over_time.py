"""What is said of stalls and slowdowns."""

from itertools import pairwise

from profiler.analysis.problems import LastingSlowdown, Stalls
from profiler.common.units import counted, duration, utc_time
from profiler.report.wording import compiling
from profiler.report.wording.terms import Job, Words, agreeing, at

_MAX_STEPS = 6


def stalls(problem: Stalls, job: Job) -> Words:
    if function := problem.function:
        what = job.on(problem.ranks, compiling.recompiled(function))
        where = "" if function.where else at(problem.place)
        total = f"That took {duration(problem.total_us)} in all, {problem.share:.0%} of the run."
        steps = f"It made these steps slow: {', '.join(map(str, problem.steps[-_MAX_STEPS:]))}."
        return f"{what}{where}. {total}{compiling.failed_guard(function)}", [steps] * bool(problem.steps)
    each = f"{duration(problem.total_us / problem.count)} {_period(problem.steps)}"
    if problem.cause in ("checkpoint", "validation"):
        what = f"A {problem.cause} takes {each}"
    elif problem.cause == "first_batch":
        why = "The DataLoader starts new workers for each epoch, so its" if problem.restarts_workers else "An epoch's"
        what = f"{why} first batch takes {each}"
    else:
        what = f"{job.subject(problem.ranks)} {agreeing(len(problem.ranks), 'stalls', 'stall')} for {each}"
        what += ", in garbage collection" * (problem.cause == "gc_pause")
    message = f"{what}{at(problem.place)}. That is {duration(problem.total_us)} in all, {problem.share:.0%} of the run."
    latest = f" The latest: {', '.join(map(str, problem.steps[-_MAX_STEPS:]))}." if problem.steps else ""
    return message, [f"It was seen in {counted(problem.count, 'step')}.{latest}"]


def _period(steps: list[int]) -> str:
    if len(steps) < 2:
        return f"once, in step {steps[0]}" if steps else "once"
    gaps = [after - before for before, after in pairwise(steps)]
    usual = sorted(gaps)[len(gaps) // 2]
    return f"{'' if gaps.count(usual) > len(gaps) / 2 else 'about '}every {counted(usual, 'step')}"


def slowdown(problem: LastingSlowdown, job: Job) -> Words:
    change = problem.slowdown
    message = (
        f"Steps slowed from {duration(change.before_us)} to {duration(change.after_us)} at step {change.step} "
        f"({utc_time(change.at)}). "
    )
    if problem.place:
        message += job.on(problem.ranks, f"the time at {problem.place.where} grew by {job.time(change.grew_us)}.")
    else:
        message += f"No line of the job's own code was seen to grow, so it may be the network or a {job.device}."
    return message, [f"Its capture is {problem.capture}."] * bool(problem.capture)
