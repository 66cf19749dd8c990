"""What is said of a job's wall clock, its start-up and its failures."""

from profiler.analysis.problems import LostWork, SlowStart
from profiler.analysis.summary import WallClock
from profiler.common.units import counted, seconds_text
from profiler.records.attempt import Spent
from profiler.report.wording.terms import Job, Words

ACTIVITIES = {
    "training": "steps that were kept",
    "startup": "start-up",
    "lost": "steps that were lost",
    "down": "down between attempts",
    "evaluation": "evaluation",
    "checkpoint": "checkpoints",
    "first_batch": "first batches of epochs",
    "compile": "compiling",
    "stall": "stalls",
    "profiling": "profiling",
    "idle": "waiting for requests",
    "other": "other",
}
_DETAILS = {
    "imports": "imports",
    "process_group": "building the process group",
    "loading": "loading a checkpoint",
    "skipping_batches": "skipping batches",
    "no_record": "an attempt that left no readable record",
}
_LISTED_PARTS = 4


def headline(clock: WallClock) -> str:
    kept = clock.seconds_in("training") / (clock.total_seconds or 1)
    attempts = f" over {len(clock.attempts)} attempts" * (len(clock.attempts) > 1)
    return f"Of the job's {seconds_text(clock.total_seconds)}{attempts}, {kept:.0%} went to steps that were kept."


def not_joined(earlier: str) -> str:
    return f"It is counted as a new job. If it resumes {earlier}, call start(step=...) with the checkpoint's step."


def part_text(part: Spent) -> str:
    what = _DETAILS.get(part.detail or "") or ("" if part.where else ACTIVITIES.get(part.activity, part.activity))
    what = "compiling" if part.activity == "compile" else what
    where = part.where and (part.where if part.where.startswith("before ") else f"at {part.where}")
    return " ".join(filter(None, (what, where)))


def slow_start(problem: SlowStart, _job: Job) -> Words:
    largest, *others = problem.parts
    what = (
        "Start-up and compiling take" if any(part.activity == "compile" for part in problem.parts) else "Start-up takes"
    )
    attempts = f" over {problem.attempts} attempts" * (problem.attempts > 1)
    message = (
        f"{what} {seconds_text(problem.seconds)}{attempts}, {problem.share:.0%} of the job. "
        f"Of that, {seconds_text(largest.seconds)} is {part_text(largest)}."
    )
    listed = "; ".join(
        f"{seconds_text(part.seconds)} {part_text(part)}"
        for part in others[:_LISTED_PARTS]
        if part.where or part.detail
    )
    return message, [f"Also: {listed}."] * bool(listed)


def lost_work(problem: LostWork, _job: Job) -> Words:
    down = f", and the job was down for {seconds_text(problem.down_seconds)}" * bool(problem.down_seconds)
    message = (
        f"After {counted(problem.failures, 'failure')}, {counted(problem.steps, 'step')} had not been saved. They took "
        f"{seconds_text(problem.lost_seconds)}{down}. That is {problem.share:.0%} of the job."
    )
    if problem.checkpoint_seconds is None:
        return message, ["No checkpoint was seen."]
    rate = f"A failure came after {seconds_text(problem.seconds_between_failures)} on average"
    doubt = " So few failures say little of their rate." * (problem.failures < 3)
    return message, [f"{rate}, and a checkpoint takes {seconds_text(problem.checkpoint_seconds)}.{doubt}"]


def checkpoint_interval(problem: LostWork) -> str:
    if not (problem.best_interval and problem.present_interval):
        return "Save checkpoints, and resume from the latest."
    best, present = seconds_text(problem.best_interval), seconds_text(problem.present_interval)
    return f"At this rate of failures, save after every {best} of training. Now it is after every {present}."
