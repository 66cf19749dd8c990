"""Join the attempts of a job, and account for its time from the first process's start."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from profiler.analysis.states import State
from profiler.analysis.summary import Attempt, WallClock
from profiler.records.attempt import Launch, Spent, TimeSpent
from profiler.records.monitor_record import MonitorRecord

_SLICES = 120
# An attempt's last record can be written a moment after its launcher has started the next.
_MAX_OVERLAP_SECONDS = 5.0


@dataclass
class AttemptTimes:
    """One run, as its most telling rank has it."""

    run: str
    state: State
    spent: TimeSpent
    last_step: int

    @property
    def ended_at(self) -> float:
        return self.spent.began_at + self.spent.seconds


def try_of(run: str, state: State, records: list[MonitorRecord]) -> AttemptTimes | None:
    """Where one rank saves or evaluates, the others only wait. None for the first release's records, with no times."""
    own = [(record.spent or _from_chart(record), record) for record in records if record.spent or record.began_at]
    if not own:
        return None
    spent, record = max(
        own, key=lambda pair: (pair[0].checkpoints, round(pair[0].seconds_in("evaluation")), -pair[1].rank)
    )
    return AttemptTimes(run, state, spent, record.step)


def _from_chart(record: MonitorRecord) -> TimeSpent:
    """A record from before 0.5 has its steps, from start() on."""
    whole = max(record.written_at - record.began_at, 0)
    steps = min(max(sum(stretch.total_us for stretch in record.stretches) / 1e6, 0), whole)
    first_step = record.stretches[0].first_step if record.stretches else 0
    parts = [Spent("training", steps), Spent("other", whole - steps)]
    return TimeSpent(began_at=record.began_at, launch=Launch(), first_step=first_step, parts=parts)


def join_attempts(tries: list[AttemptTimes], damaged: list[str]) -> list[list[AttemptTimes]]:
    """`damaged` are the names of runs whose records cannot be read."""
    jobs: list[list[AttemptTimes]] = []
    for one in sorted(tries, key=lambda one: one.spent.began_at):
        job = next((job for job in reversed(jobs) if _goes_on(job[-1], one, damaged)), None)
        jobs = [other for other in jobs if other is not job] + [[*(job or []), one]]
    return jobs


def _goes_on(before: AttemptTimes, after: AttemptTimes, damaged: list[str]) -> bool:
    old, new = before.spent, after.spent
    scripts = {old.launch.script, new.launch.script} - {""}
    if len(scripts) > 1 or (before.state in ("starting", "running", "hung") and new.began_at < before.ended_at):
        return False
    if new.began_at < before.ended_at - _MAX_OVERLAP_SECONDS:
        return False
    is_same_launch = new.launch.job_id is not None and new.launch.job_id == old.launch.job_id
    if is_same_launch and (before.state != "finished" or new.launch.restarts > old.launch.restarts):
        return True
    could_have_saved = new.first_step <= before.last_step + 1 or bool(_between(before, after, damaged))
    return new.first_step > 0 and new.first_step >= old.first_step and could_have_saved


def may_be_resumed(before: AttemptTimes, after: AttemptTimes) -> bool:
    """A job that goes on from a checkpoint counts its steps from 0 again, unless it tells start() otherwise."""
    is_same_script = before.spent.launch.script == after.spent.launch.script
    has_ended_early = before.state in ("failed", "killed") and before.spent.checkpoints > 0
    return is_same_script and has_ended_early and not (after.spent.first_step or after.spent.launch.job_id)


def _between(before: AttemptTimes, after: AttemptTimes, damaged: list[str]) -> list[str]:
    """A run's name begins with its time."""
    return [name for name in damaged if before.run < name < after.run]


def account_for(tries: list[AttemptTimes], damaged: list[str]) -> WallClock:
    clock, stretches = WallClock(began_at=tries[0].spent.began_at), list[tuple[float, dict[str, float]]]()
    for one, after in pairwise([*tries, None]):
        assert one is not None
        spent = one.spent
        lost, steps = _lost(one, after)
        # The next attempt's start-up is its own, even if this one was still writing its traces.
        overlap = max(one.ended_at - after.spent.began_at, 0) if after else 0
        scale = 1 - overlap / spent.seconds if spent.seconds else 1
        parts = [
            Spent(part.activity, (part.seconds - lost * (part.activity == "training")) * scale, part.where, part.detail)
            for part in spent.parts
        ]
        clock.parts += [*parts, Spent("lost", lost * scale)]
        clock.attempts.append(
            Attempt(one.run, one.state, spent.began_at, spent.seconds * scale, spent.first_step, one.last_step, steps)
        )
        clock.checkpoints += spent.checkpoints
        slices = _with_lost(spent.slices or [{part.activity: part.seconds for part in spent.parts}], lost)
        stretches += [(sum(own.values()) * scale, own) for own in slices]
        if after and (gap := after.spent.began_at - one.ended_at) > 0:
            missing: list[str | None] = [*_between(one, after, damaged)]
            missing = missing or [None] * min(after.spent.launch.restarts - spent.launch.restarts - 1, 100)
            clock.attempts += [Attempt(name, "silent", one.ended_at, gap / len(missing)) for name in missing]
            clock.parts.append(Spent("other", gap, detail="no_record") if missing else Spent("down", gap))
            stretches.append((gap, {clock.parts[-1].activity: gap}))
    clock.parts = _joined(clock.parts)
    clock.total_seconds = round(sum(part.seconds for part in clock.parts), 3)
    clock.slices = _resliced(stretches)
    return clock


def _lost(one: AttemptTimes, after: AttemptTimes | None) -> tuple[float, int]:
    """The seconds and the steps. Where the next attempt says at which step it goes on, that decides."""
    spent, training = one.spent, one.spent.seconds_in("training")
    if after and after.spent.first_step:
        steps = max(one.last_step - after.spent.first_step, 0)
        return min(training * steps / max(one.last_step - spent.first_step, 1), training), steps
    has_ended_early = one.state in ("failed", "killed") or (after is not None and one.state != "finished")
    return (
        (min(spent.unsaved_seconds, training), spent.unsaved_steps) if has_ended_early and spent.has_trained else (0, 0)
    )


def _with_lost(slices: list[dict[str, float]], lost: float) -> list[dict[str, float]]:
    changed = []
    for own in reversed(slices):
        part = min(own.get("training", 0), lost)
        changed.append(own | {"training": own["training"] - part, "lost": part} if part else own)
        lost -= part
    return changed[::-1]


def _joined(parts: list[Spent]) -> list[Spent]:
    totals: dict[tuple[str, str | None, str | None], float] = {}
    for part in parts:
        key = (part.activity, part.where, part.detail)
        totals[key] = totals.get(key, 0) + part.seconds
    joined = [
        Spent(activity, round(seconds, 3), where, detail) for (activity, where, detail), seconds in totals.items()
    ]
    return sorted((part for part in joined if part.seconds > 0), key=lambda part: -part.seconds)


def _resliced(stretches: list[tuple[float, dict[str, float]]]) -> list[dict[str, float]]:
    """Each stretch has its length and its mix of activities. Returns the seconds of each in slices of one length."""
    width = sum(length for length, _ in stretches) / _SLICES
    slices, start = [Counter[str]() for _ in range(_SLICES if width else 0)], 0.0
    for length, own in (stretch for stretch in stretches if stretch[0] > 0):
        for at in range(int(start / width), min(int((start + length) / width) + 1, _SLICES)):
            inside = min(start + length, (at + 1) * width) - max(start, at * width)
            slices[at].update({name: inside * seconds / sum(own.values()) for name, seconds in own.items()})
        start += length
    return [{name: round(seconds, 3) for name, seconds in own.items() if seconds >= 0.001} for own in slices]
