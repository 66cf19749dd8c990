"""What costs a job time outside its steps: starting, and failing. The shares here are of the job's wall clock."""

import math
from dataclasses import dataclass

from profiler.analysis import thresholds
from profiler.analysis.findings.fixes import define_fix, fix_for
from profiler.analysis.findings.problem import Description, Problem
from profiler.analysis.findings.wording import Wording, sentences
from profiler.analysis.rank_summary import Place
from profiler.analysis.summary import WallClock
from profiler.common.units import counted, seconds_text
from profiler.records.attempt import JobActivity, Spent

_MIN_STARTUP_SECONDS = 2.5
"""Of the job's own start-up, without imports. Building a small model and its optimizer takes less."""
_MIN_FAILURES_FOR_AN_INTERVAL = 2
"""One failure gives no time between failures."""
_MIN_FAILURES_FOR_A_RATE = 3
_NO_PREPARATION = ("imports", "model", "waiting")
"""Every job imports torch. Running a model, or waiting for a process that does, is the job itself."""
_MAX_LISTED_PARTS = 4

PREPARE_BEFORE_THE_JOB = define_fix(
    "prepare_before_the_job",
    "Read and prepare that data once, ahead of the job, and load the result.",
    treats={"startup_detail": ["reading_data"]},
)
INSPECT_STARTUP = define_fix(
    "inspect_startup",
    "No fix is known to apply. That code runs before the first step, and may be work that the job needs each time.",
    is_remedy=False,
)
RESUME_LOADER_STATE = define_fix(
    "resume_loader_state",
    "Save the DataLoader's position with the checkpoint, as torchdata's StatefulDataLoader does. In transformers, "
    "ignore_data_skip=True goes on without the exact position.",
    treats={"startup_detail": ["skipping_batches"]},
)
LOAD_FASTER = define_fix(
    "load_faster",
    "Copy the checkpoint to a local disk first, and load it with mmap=True, or each rank its own shard.",
    treats={"startup_detail": ["loading"]},
)
START_TOGETHER = define_fix(
    "start_together",
    "Ranks wait there for the last one to start. Look at that rank's host and its own start-up.",
    treats={"startup_detail": ["process_group"]},
)
CACHE_COMPILATION = define_fix(
    "cache_compilation",
    "Point TORCHINDUCTOR_CACHE_DIR at a disk that stays, so that later starts reuse the kernels.",
)
CHECKPOINT_INTERVAL = define_fix("checkpoint_interval", "Save checkpoints, and resume from the latest.")

ACTIVITY_NAMES: dict[JobActivity, str] = {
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
_DETAIL_NAMES = {
    "imports": "imports",
    "process_group": "building the process group",
    "loading": "loading a checkpoint",
    "skipping_batches": "skipping batches",
    "reading_data": "reading data",
    "model": "running a model",
    "waiting": "waiting for another process",
    "no_record": "an attempt that left no readable record",
}


@dataclass(kw_only=True)
class SlowStart(Problem):
    seconds: float
    largest: Spent
    """The part that the fix is for."""
    other_parts: list[Spent]
    attempts: int

    def describe(self, wording: Wording) -> Description:
        has_compiled = any(part.activity == "compile" for part in (self.largest, *self.other_parts))
        what = "Start-up and compiling take" if has_compiled else "Start-up takes"
        message = (
            f"{what} {seconds_text(self.seconds)}{_over_attempts(self.attempts)}, {self.share:.0%} of the job. "
            f"Of that, {seconds_text(self.largest.seconds)} is {part_text(self.largest)}."
        )
        others = [
            f"{seconds_text(part.seconds)} {part_text(part)}"
            for part in self.other_parts[:_MAX_LISTED_PARTS]
            if part.where or part.detail
        ]
        return Description(message, [f"Also: {'; '.join(others)}."] if others else [])

    def advice(self, wording: Wording) -> str:
        if self.largest.is_before_line:
            return "Start the script with `profiler run`, which names the lines that take that time."
        return super().advice(wording)


@dataclass(kw_only=True)
class LostWork(Problem):
    failures: int
    steps: int
    lost_seconds: float
    down_seconds: float
    seconds_between_failures: float
    checkpoint_seconds: float | None = None
    """What one checkpoint takes."""
    interval_seconds: float | None = None
    """The training time between two checkpoints."""

    def describe(self, wording: Wording) -> Description:
        cost = f"They took {seconds_text(self.lost_seconds)}"
        if self.down_seconds:
            cost += f", and the job was down for {seconds_text(self.down_seconds)}"
        message = (
            f"After {counted(self.failures, 'failure')}, {counted(self.steps, 'step')} had not been saved. {cost}. "
            f"That is {self.share:.0%} of the job."
        )
        if self.checkpoint_seconds is None:
            return Description(message, ["No checkpoint was seen."])
        if self.failures < _MIN_FAILURES_FOR_AN_INTERVAL:
            return Description(message, [f"A checkpoint takes {seconds_text(self.checkpoint_seconds)}."])
        evidence = (
            f"A failure came after {seconds_text(self.seconds_between_failures)} on average, and a checkpoint takes "
            f"{seconds_text(self.checkpoint_seconds)}."
        )
        if self.failures < _MIN_FAILURES_FOR_A_RATE:
            evidence += " So few failures say little of their rate."
        return Description(message, [evidence])

    def advice(self, wording: Wording) -> str:
        if not (self.checkpoint_seconds and self.interval_seconds and self.seconds_between_failures):
            return super().advice(wording)
        if self.failures < _MIN_FAILURES_FOR_AN_INTERVAL:
            return "Resume from the latest checkpoint. One failure does not tell how often to save."
        # This is Young's formula for the interval that loses least to checkpoints and failures together.
        best = seconds_text(math.sqrt(2 * self.checkpoint_seconds * self.seconds_between_failures))
        present = seconds_text(self.interval_seconds)
        return f"At this rate of failures, save after every {best} of training. Now it is after every {present}."


def insert_job_costs(problems: list[Problem], clock: WallClock) -> None:
    """Put a slow start and lost work before the first problem that costs the whole job less. A hang stays first."""
    if not clock.total_seconds:
        return
    # Compiling again is a finding of its own.
    has_recompiles = any(problem.id == "recompile" for problem in problems)
    for new in (_find_slow_start(clock), _find_lost_work(clock)):
        if new is None or (has_recompiles and new.fix is CACHE_COMPILATION):
            continue
        cheaper = [
            index
            for index, problem in enumerate(problems)
            if clock.share_of(problem) < new.share and not problem.explains
        ]
        problems.insert(min(cheaper, default=len(problems)), new)


def _find_slow_start(clock: WallClock) -> SlowStart | None:
    if not _has_stepped(clock):
        return None  # Only a step shows that what came before it was start-up.
    parts = [part for part in clock.parts if part.activity in ("startup", "compile")]
    avoidable = [part for part in parts if part.detail not in _NO_PREPARATION and part.where]
    min_seconds = max(_MIN_STARTUP_SECONDS, thresholds.MIN_COMMON_SHARE * clock.total_seconds)
    if sum(part.seconds for part in avoidable) < min_seconds:
        return None
    seconds = sum(part.seconds for part in parts)
    largest = avoidable[0]
    if largest.activity == "compile":
        fix = CACHE_COMPILATION
    else:
        fix = fix_for("startup_detail", largest.detail, default=INSPECT_STARTUP)
    return SlowStart(
        id="startup",
        ranks=[],
        share=min(seconds / clock.total_seconds, 1),
        fix=fix,
        place=Place.of_line(largest.where, largest.location),
        seconds=seconds,
        largest=largest,
        other_parts=[part for part in parts if part is not largest],
        attempts=len(clock.attempts),
    )


def _has_stepped(clock: WallClock) -> bool:
    has_counted_a_step = any(attempt.last_step != attempt.first_step for attempt in clock.attempts)
    return has_counted_a_step or clock.seconds_in("training", "lost") > 0


def _find_lost_work(clock: WallClock) -> LostWork | None:
    failures = sum(attempt.state in ("failed", "killed") or attempt.steps_lost > 0 for attempt in clock.attempts)
    lost_seconds = clock.seconds_in("lost")
    down_seconds = clock.seconds_in("down")
    never_meant_to_resume = len(clock.attempts) == 1 and not clock.checkpoints
    if not (failures and lost_seconds) or never_meant_to_resume:
        return None
    problem = LostWork(
        id="lost_work",
        ranks=[],
        share=min((lost_seconds + down_seconds) / clock.total_seconds, 1),
        fix=CHECKPOINT_INTERVAL,
        failures=failures,
        steps=sum(attempt.steps_lost for attempt in clock.attempts),
        lost_seconds=lost_seconds,
        down_seconds=down_seconds,
        seconds_between_failures=(clock.total_seconds - down_seconds) / failures,
    )
    if clock.checkpoints:
        problem.checkpoint_seconds = clock.seconds_in("checkpoint") / clock.checkpoints
        problem.interval_seconds = clock.seconds_in("training", "lost") / clock.checkpoints
    return problem


def activity_names(clock: WallClock) -> dict[JobActivity, str]:
    """Return the names for this job. One that trains nothing has no steps to keep or to lose."""
    return ACTIVITY_NAMES if clock.has_trained else ACTIVITY_NAMES | {"training": "steps"}


def wall_clock_headline(clock: WallClock) -> str:
    kept = clock.seconds_in("training") / (clock.total_seconds or 1)
    total = f"{seconds_text(clock.total_seconds)}{_over_attempts(len(clock.attempts))}"
    if not _has_stepped(clock):
        return f"No step was seen in the job's {total}."
    return f"Of the job's {total}, {kept:.0%} went to {activity_names(clock)['training']}."


def part_text(part: Spent) -> str:
    """Name one part of the wall clock, such as "loading a checkpoint at train.py:20 in main"."""
    what = _DETAIL_NAMES.get(part.detail or "")
    if part.activity == "compile" or not (what or part.where):
        what = ACTIVITY_NAMES.get(part.activity, part.activity)
    if part.where and not part.is_before_line:
        return sentences(what, f"at {part.where}")
    return sentences(what, part.where)


def _over_attempts(count: int) -> str:
    return f" over {count} attempts" if count > 1 else ""
