"""Join the attempts of a job, and account for its time from the first process's start."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import zip_longest

from msgspec.structs import replace

from profiler.analysis.states import ALIVE, State
from profiler.analysis.summary import Attempt, WallClock
from profiler.records.attempt import Launch, Spent, TimeSpent
from profiler.records.monitor_record import MonitorRecord

_SLICE_COUNT = 120
"""The page draws the wall clock as this many columns."""
_MAX_OVERLAP_SECONDS = 5.0
"""An attempt's last record can be written a moment after its launcher has started the next."""
_MAX_UNRECORDED_ATTEMPTS = 100
"""A launcher's count of restarts may be damaged."""
_MIN_SECONDS = 0.001
"""Times are rounded to this."""

SecondsByActivity = dict[str, float]
_Period = tuple[float, SecondsByActivity]
"""The length of a period, and the mix of activities in it."""


@dataclass
class AttemptTimes:
    """The times of one run, as its most telling rank has them."""

    run: str
    state: State
    spent: TimeSpent
    last_step: int

    @property
    def ended_at(self) -> float:
        return self.spent.began_at + self.spent.seconds

    @property
    def resumed_step(self) -> int:
        """The step from which it says that it goes on, or 0. A helper, and a loop that counts from 1, begin at 1."""
        return self.spent.first_step if self.spent.first_step > 1 else 0

    @property
    def has_stepped(self) -> bool:
        return self.last_step > self.spent.first_step or self.spent.launch.is_helper


def times_of_attempt(run: str, state: State, records: list[MonitorRecord]) -> AttemptTimes | None:
    """Return the times of the rank that saves or evaluates, since the others only wait then. None if none has any."""
    timed = [(record.spent, record) for record in records if record.spent]
    if not timed:
        return None

    def how_telling(pair: tuple[TimeSpent, MonitorRecord]) -> tuple[int, int, int]:
        spent, record = pair
        return spent.checkpoints, round(spent.seconds_in("evaluation")), -record.rank

    spent, record = max(timed, key=how_telling)
    return AttemptTimes(run, state, spent, record.step)


def join_attempts(attempts: list[AttemptTimes], unreadable_runs: list[str]) -> list[list[AttemptTimes]]:
    """Group the attempts in one save_path into jobs. The job whose last attempt is the latest comes last."""
    jobs: list[list[AttemptTimes]] = []
    for attempt in sorted(attempts, key=lambda attempt: attempt.spent.began_at):
        resumed = next((job for job in reversed(jobs) if _resumes(job[-1], attempt, unreadable_runs)), [])
        jobs = [job for job in jobs if job is not resumed]
        jobs.append([*resumed, attempt])
    return jobs


def _resumes(earlier: AttemptTimes, later: AttemptTimes, unreadable_runs: list[str]) -> bool:
    """Return whether there is evidence that the later run goes on with the work of the earlier one."""
    old = earlier.spent.launch
    new = later.spent.launch
    allowed_overlap = 0 if earlier.state in ALIVE else _MAX_OVERLAP_SECONDS
    if not _is_same_program(old, new) or later.spent.began_at < earlier.ended_at - allowed_overlap:
        return False
    is_same_launch = new.job_id is not None and new.job_id == old.job_id
    if is_same_launch and new.restarts > old.restarts:
        return True
    if later.resumed_step:
        return _goes_on_from(earlier, later, unreadable_runs)
    # A script that is run again in the same allocation does not say that it resumes. It can if a checkpoint was left.
    are_siblings = new.script_id is not None and new.script_id == old.script_id
    return is_same_launch and not are_siblings and earlier.state != "finished" and earlier.spent.checkpoints > 0


def _is_same_program(old: Launch, new: Launch) -> bool:
    """What a record does not say is taken to be the same."""
    return len({old.script, new.script} - {""}) <= 1 and len({old.role, new.role} - {""}) <= 1


def _goes_on_from(earlier: AttemptTimes, later: AttemptTimes, unreadable_runs: list[str]) -> bool:
    """Return whether the later run begins at a step that the earlier one has reached."""
    if later.resumed_step == earlier.resumed_step:
        return earlier.state != "finished"  # The runs of a sweep may all begin from one checkpoint.
    could_have_saved = later.resumed_step <= earlier.last_step + 1 or _runs_between(earlier, later, unreadable_runs)
    return later.resumed_step > earlier.resumed_step and bool(could_have_saved)


def may_be_resumed(earlier: AttemptTimes, later: AttemptTimes) -> bool:
    """Whether a job that counts its steps from 0 may go on from a checkpoint, without having told start() so."""
    launch = later.spent.launch
    has_left_checkpoint = earlier.state in ("failed", "killed") and earlier.spent.checkpoints > 0
    has_said_nothing = not (later.resumed_step or launch.job_id or launch.is_helper)
    return _is_same_program(earlier.spent.launch, launch) and has_left_checkpoint and has_said_nothing


def _runs_between(earlier: AttemptTimes, later: AttemptTimes, runs: list[str]) -> list[str]:
    """A run's name begins with its time, so names sort by time."""
    return [run for run in runs if earlier.run < run < later.run]


def account_for(attempts: list[AttemptTimes], unreadable_runs: list[str]) -> WallClock:
    """Return the wall clock of one job, whose parts add up to the time from its first start to its last word."""
    clock = WallClock(began_at=attempts[0].spent.began_at)
    periods: list[_Period] = []
    for attempt, following in zip_longest(attempts, attempts[1:]):
        periods += _add_attempt(clock, attempt, following)
        if following:
            periods += _add_gap(clock, attempt, following, unreadable_runs)
    clock.parts = _with_equal_parts_joined(clock.parts)
    clock.total_seconds = round(sum(part.seconds for part in clock.parts), 3)
    clock.slices = _in_equal_slices(periods)
    return clock


def _add_attempt(clock: WallClock, attempt: AttemptTimes, following: AttemptTimes | None) -> list[_Period]:
    spent = attempt.spent
    lost_seconds, lost_steps = _lost_work(attempt, following)
    # The next attempt's start-up is its own, even if this one was still writing its traces.
    overlap = max(attempt.ended_at - following.spent.began_at, 0) if following else 0
    scale = 1 - overlap / spent.seconds if spent.seconds else 1
    for part in spent.parts:
        if part.is_before_line and spent.launch.is_helper:
            # Nothing samples a helper before its first step, and it may only have waited for a task.
            part = Spent(part.activity, part.seconds)
        kept_seconds = part.seconds - lost_seconds if part.activity == "training" else part.seconds
        clock.parts.append(replace(part, seconds=kept_seconds * scale))
    clock.parts.append(Spent("lost", lost_seconds * scale))
    clock.checkpoints += spent.checkpoints
    clock.has_trained |= spent.has_trained
    clock.attempts.append(
        Attempt(
            run=attempt.run,
            state=attempt.state,
            began_at=spent.began_at,
            seconds=spent.seconds * scale,
            first_step=spent.first_step,
            last_step=attempt.last_step,
            steps_lost=lost_steps,
        )
    )
    slices: list[SecondsByActivity] = spent.slices or [{part.activity: part.seconds for part in spent.parts}]
    return [(sum(mix.values()) * scale, mix) for mix in _with_last_training_lost(slices, lost_seconds)]


def _add_gap(clock: WallClock, earlier: AttemptTimes, later: AttemptTimes, unreadable_runs: list[str]) -> list[_Period]:
    """Add the time between two attempts. The job was down then, unless attempts without a record lie in it."""
    seconds = later.spent.began_at - earlier.ended_at
    if seconds <= 0:
        return []
    unrecorded: list[str | None] = [*_runs_between(earlier, later, unreadable_runs)]
    if not unrecorded:
        count = later.spent.launch.restarts - earlier.spent.launch.restarts - 1
        unrecorded = [None] * min(count, _MAX_UNRECORDED_ATTEMPTS)
    for run in unrecorded:
        clock.attempts.append(Attempt(run, "silent", earlier.ended_at, seconds / len(unrecorded)))
    part = Spent("other", seconds, detail="no_record") if unrecorded else Spent("down", seconds)
    clock.parts.append(part)
    return [(seconds, {part.activity: seconds})]


def _lost_work(attempt: AttemptTimes, following: AttemptTimes | None) -> tuple[float, int]:
    """Return the seconds and the steps that were lost. If the next attempt says where it goes on, that decides."""
    spent = attempt.spent
    training_seconds = spent.seconds_in("training")
    if attempt.state == "finished":
        return 0, 0
    if following and following.resumed_step:
        lost_steps = max(attempt.last_step - following.spent.first_step, 0)
        all_steps = max(attempt.last_step - spent.first_step, 1)
        return min(training_seconds * lost_steps / all_steps, training_seconds), lost_steps
    has_ended_early = attempt.state in ("failed", "killed") or following is not None
    if has_ended_early and spent.has_trained:
        return min(spent.unsaved_seconds, training_seconds), spent.unsaved_steps
    return 0, 0


def _with_last_training_lost(slices: list[SecondsByActivity], lost_seconds: float) -> list[SecondsByActivity]:
    changed = []
    for mix in reversed(slices):
        lost_here = min(mix.get("training", 0), lost_seconds)
        if lost_here:
            mix = mix | {"training": mix["training"] - lost_here, "lost": lost_here}
        changed.append(mix)
        lost_seconds -= lost_here
    return changed[::-1]


def _with_equal_parts_joined(parts: list[Spent]) -> list[Spent]:
    """Add up the parts that have the same activity and place, and return them largest first."""
    equal_parts = defaultdict(list)
    for part in parts:
        equal_parts[part.activity, part.where, part.detail].append(part)
    joined = [
        replace(equal[0], seconds=round(sum(part.seconds for part in equal), 3)) for equal in equal_parts.values()
    ]
    return sorted((part for part in joined if part.seconds > 0), key=lambda part: -part.seconds)


def _in_equal_slices(periods: list[_Period]) -> list[SecondsByActivity]:
    """Cut periods of any length into slices of one length."""
    width = sum(length for length, _ in periods) / _SLICE_COUNT
    if not width:
        return []
    slices = [Counter[str]() for _ in range(_SLICE_COUNT)]
    start = 0.0
    for length, mix in periods:
        if length <= 0:
            continue
        end = start + length
        for index in range(int(start / width), min(int(end / width) + 1, _SLICE_COUNT)):
            inside = min(end, (index + 1) * width) - max(start, index * width)
            slices[index].update({activity: inside * seconds / sum(mix.values()) for activity, seconds in mix.items()})
        start = end
    return [
        {activity: round(seconds, 3) for activity, seconds in mix.items() if seconds >= _MIN_SECONDS} for mix in slices
    ]
