"""Make one job of the runs under one `profiler run`: its one state, and the runs that matter.

`status` and `analyse` both describe each run as a `Member`, and take the job's state and verdict from `judge_job`.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from profiler.analysis.findings.hangs import how_it_ended
from profiler.analysis.findings.wording import sentences
from profiler.analysis.states import WELL, State, first_to_fail, state_of_script, worst_state
from profiler.analysis.summary import CaptureSummary, Finding, Job, MonitoredRun, Summary
from profiler.records.attempt import Launch
from profiler.records.monitor_record import MonitorRecord
from profiler.records.script import ScriptStatus

# A verdict lists this many roles, and a brief answer covers this many.
_MAX_LISTED_ROLES = 6
_MAX_ANSWERED_ROLES = 3
_TRAINING_TIMERS = ("backward", "optimizer")


@dataclass
class Member:
    """One run of a job: a process, or the ranks of one process group."""

    name: str
    launch: Launch
    state: State
    verdict: str
    findings: list[Finding]
    records: list[MonitorRecord]
    process_count: int
    has_stepped: bool
    stands_still: bool

    @property
    def is_working(self) -> bool:
        """Whether it runs, and is not only waiting for a task."""
        hangs = [hang for record in self.records for hang in record.hangs]
        return self.state == "running" and not any(hang.state == "idle" and hang.ended_at is None for hang in hangs)


def judge_job(members: list[Member], scripts: list[ScriptStatus]) -> Job:
    """Return the state and the verdict of a job. It is named after its first run."""
    present = _latest_attempts(members)
    script = min(scripts, key=lambda script: state_of_script(script) in WELL, default=None)
    job = Job(name=min(member.name for member in members), runs=[member.name for member in members])
    failed = [member for member in present if member.state in ("failed", "killed")]
    stuck = _stuck_members(present)

    if script and (script.ending == "killed" or (script.ending == "failed" and not failed)):
        job.state = script.ending
        subject = f"A process that runs {script.role}" if script.is_helper else f"The script {script.role}"
        job.verdict = _how_it_failed(subject, script.cause or script.ending, script.where)
    elif failed:
        first = min(failed, key=_order_of_failure)
        job.state = first.state
        job.verdict = _failure_of(first)
    elif stuck:
        job.state = stuck[0].state
        job.verdict = _in_role(stuck[0], stuck[0].verdict)
    else:
        job.state = _state_without_trouble(present, script)
        standing = sorted((member for member in present if member.stands_still), key=_may_only_wait)
        job.verdict = _in_role(standing[0], standing[0].verdict) if standing else _overview(job.state, present)
    return job


def says_more(job: Job, members: list[Member]) -> bool:
    """Return whether the job needs an answer of its own, beside that of its run or runs."""
    return len(members) > 1 or job.state != members[0].state


def main_finding(members: list[Member]) -> str:
    """Return a sentence on the costliest finding of any run, or nothing. A hang that is over does not count."""
    pairs = [(member, finding) for member in members for finding in member.findings if finding.id != "hang"]
    if not pairs:
        return ""
    member, finding = max(pairs, key=lambda pair: pair[1].share)
    return _in_role(member, finding.message)


def _may_only_wait(member: Member) -> tuple[bool, bool]:
    """Return the signs that a run stands still only because another does."""
    waits_for_job = any(record.standstill and record.standstill.waits_for_job for record in member.records)
    return waits_for_job, not member.has_stepped


def _latest_attempts(members: list[Member]) -> list[Member]:
    """Leave out the runs that torchrun has since started again."""
    restarts = max(member.launch.restarts for member in members)
    return [member for member in members if member.launch.restarts == restarts]


def _stuck_members(members: list[Member]) -> list[Member]:
    """Return the runs that are hung or silent. One that has never stepped only waits, as long as another works."""
    is_any_working = any(member.is_working for member in members)
    hung = [member for member in members if member.state == "hung" and (member.has_stepped or not is_any_working)]
    hung.sort(key=lambda member: (not member.has_stepped, not member.launch.is_helper))
    return hung + [member for member in members if member.state == "silent"]


def _state_without_trouble(members: list[Member], script: ScriptStatus | None) -> State:
    states = {member.state for member in members}
    if "running" in states:
        return "running"
    if "starting" in states or (script and script.is_alive):
        return "running" if any(member.has_stepped for member in members) else "starting"
    if script:
        return state_of_script(script)
    return worst_state(states)


def _order_of_failure(member: Member) -> tuple[bool, bool, float]:
    """A script that has failed after its helper has mostly only passed that on."""
    record = first_to_fail(member.records)
    if record is None:
        return True, True, 0.0
    return record.has_lost_a_peer or record.got_sigterm, not member.launch.is_helper, record.written_at


def _failure_of(member: Member) -> str:
    record = first_to_fail(member.records)
    if member.process_count > 1 or record is None or not member.launch.is_helper:
        return _in_role(member, member.verdict)
    where = record.failure.where if record.failure else None
    return _how_it_failed(f"A process that runs {member.launch.role}", record.ended or member.state, where)


def _how_it_failed(subject: str, cause: str, where: str | None) -> str:
    if where:
        return f"{subject} {how_it_ended(cause)}, at {where}."
    return f"{subject} {how_it_ended(cause)}."


def _in_role(member: Member, text: str) -> str:
    return f"In {member.launch.role or member.name}: {text}"


def _overview(state: State, members: list[Member]) -> str:
    counts = Counter[str]()
    for member in members:
        counts[member.launch.role or member.name] += member.process_count
    roles = [role if count == 1 else f"{role} ({count})" for role, count in counts.most_common(_MAX_LISTED_ROLES)]
    if len(counts) > len(roles):
        roles.append(f"{len(counts) - len(roles)} more")
    headlines: dict[State, str] = {
        "finished": "The job has finished.",
        "ended": "The job has ended. Its exit status is not known, so it may have failed.",
        "silent": "The job's script is silent, and may be dead, frozen or suspended.",
    }
    return sentences(headlines.get(state, f"The job is {state}."), f"Its profiled processes: {', '.join(roles)}.")


def answers_by_role(summary: Summary) -> list[Summary]:
    """Return a run and a capture for each of the main roles in the summary's job, the most important first."""
    names = set(summary.job.runs) if summary.job else set()
    runs = [run for run in summary.runs if run.name in names]
    # A process that has only waited for the others has nothing to show.
    runs = [run for run in runs if _seconds_in_steps(run) or run.state in ("failed", "killed")] or runs
    capture_of_run = {run.name: _best_capture(summary.captures, run.name) for run in runs}

    def importance(run: MonitoredRun) -> tuple[bool, bool, bool, bool, float]:
        trains = any(timer.name in _TRAINING_TIMERS for rank in run.ranks for timer in rank.timers)
        has_capture = capture_of_run[run.name] is not None
        return run.state not in (*WELL, "ended"), trains, bool(run.findings), has_capture, _seconds_in_steps(run)

    runs_by_role = defaultdict(list)
    for run in sorted(runs, key=importance, reverse=True):
        runs_by_role[run.role].append(run)
    answers = []
    for siblings in list(runs_by_role.values())[:_MAX_ANSWERED_ROLES]:
        captures = [capture for run in siblings if (capture := capture_of_run[run.name])]
        answers.append(Summary(wall_clock=siblings[0].wall_clock, captures=captures[:1], runs=siblings[:1]))
    return answers


def _seconds_in_steps(run: MonitoredRun) -> float:
    return run.wall_clock.seconds_in("training", "lost") if run.wall_clock else 0.0


def _best_capture(captures: Sequence[CaptureSummary], run: str) -> CaptureSummary | None:
    own = [capture for capture in captures if capture.ranks and capture.ranks[0].run == run]
    return latest_whole_capture(own)


def latest_whole_capture(captures: list[CaptureSummary]) -> CaptureSummary | None:
    """Return the last capture that the end of its process has not cut short, or else the last."""
    whole = [capture for capture in captures if not any(rank.partial for rank in capture.ranks)]
    return next(reversed(whole or captures), None)
