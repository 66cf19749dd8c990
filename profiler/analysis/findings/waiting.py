"""The thread that steps is blocked: on a queue, a lock, a socket, a file, a sleep or another process.

Only the user knows whether what is waited for may change, come later or be left out. So each piece of advice either
keeps the results as they are, or says on what it depends.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from profiler.analysis import thresholds
from profiler.analysis.findings.costs import Cost
from profiler.analysis.findings.fixes import SAVES_MOST, SAVES_NEARLY_ALL, Fix, define_fix, fix_for
from profiler.analysis.findings.gains import Change
from profiler.analysis.findings.problem import Description, Evidence, Gain, Problem
from profiler.analysis.findings.wording import Wording, at_place, sentences
from profiler.analysis.lines import Line, lines_of, margin_of_error
from profiler.analysis.model.graph import Floats
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.rank_summary import Place, Wait
from profiler.common.stacks import Location, path_in_torch
from profiler.common.waits import RUNNING_STATES, WAIT_NAMES, WaitKind
from profiler.records.monitor_record import MonitorRecord
from profiler.records.stack_times import StackTimes

_MIN_SAMPLES_OF_RUN = 10
"""A run's samples can be far apart, and fewer may all be of one wait."""
_MIN_WAIT_OVER_TIMED = 2
"""A run's samples do not show which wait lies inside timed(). One that is this many times as long cannot be that."""
_KINDS_WITH_OWN_FINDING: tuple[WaitKind, ...] = ("loader", "peers", "gpu")
_KINDS_LIKE_WAIT_FOR_GPU: tuple[WaitKind, ...] = ("lock", "socket", "other")
"""Without a trace, a thread that is blocked inside a GPU's driver looks like these."""
_TORCH_FILES_WITH_OWN_FINDING = ("utils/data/", "serialization.py")

SPEED_UP_HELPER = define_fix(
    "speed_up_helper",
    "Make that work faster{at}, or share it among more helpers if its parts are independent.",
    SAVES_MOST,
    is_remedy=False,
)
SHORTEN_SLEEP = define_fix(
    "shorten_sleep",
    "Shorten or remove that sleep, unless it is there to set the pace. If it polls for something, block on that "
    "instead, as Event.wait() and Queue.get() do.",
    SAVES_NEARLY_ALL,
    treats={"wait": ["sleep"]},
    is_remedy=False,
)
HOLD_LOCK_BRIEFLY = define_fix(
    "hold_lock_briefly",
    "Make that work faster{at}. If it holds a lock meanwhile, move what the lock does not protect out of it.",
    SAVES_MOST,
    is_remedy=False,
)
OVERLAP_IO = define_fix(
    "overlap_io",
    "Use a faster disk or server, or make fewer and larger calls. If the next step does not need the result, make the "
    "call on a background thread.",
    SAVES_MOST,
    treats={"wait": ["socket", "file"]},
    is_remedy=False,
)
FIND_WHAT_IS_AWAITED = define_fix(
    "find_what_is_awaited",
    "The time is lost in whatever that line waits for, so look there. Faster code on this line would not help.",
    SAVES_MOST,
    treats={"cause": ["waiting"]},
    is_remedy=False,
)


@dataclass(kw_only=True)
class _Blocked(Problem):
    """The words for a wait, which are the same for a capture and for a monitored run."""

    @property
    def wait(self) -> Wait | None:
        return self.place.wait if self.place else None

    def clause(self, wording: Wording) -> str:
        if self.wait is None:
            return "the job is blocked at several places"
        if self.wait.kind == "sleep":
            return "the job sleeps"
        return f"the job waits for {WAIT_NAMES[self.wait.kind]}"

    def who_holds_it_up(self) -> str:
        holder = self.wait.held_up_by if self.wait else None
        if holder is None:
            return ""
        return f"It is held up by {holder.name}" + (f", at {holder.where}." if holder.where else ".")

    def evidence_on_holder(self) -> list[str]:
        if self.wait is None or self.wait.held_up_by is None:
            return []
        if self.wait.is_holder_always_busy:
            return ["That thread also works while the job does, so until it is faster no other fix shortens a step."]
        if self.wait.held_up_by.where is None:
            return ["Its line is not known. A Python process can only tell it if it began after the profiler did."]
        if self.wait.kind == "queue":
            return ["If that helper also works while the job does, other fixes only make this wait longer."]
        return []

    def advice(self, wording: Wording) -> str:
        holder = self.wait.held_up_by if self.wait else None
        return self.fix.advice.format(at=f" at {holder.where}" if holder and holder.where else "")


@dataclass(kw_only=True)
class Waiting(_Blocked, Cost):
    causes = ("waiting",)
    is_split_by_function = True

    def plan_fix(self, model: StepModel, part: Floats) -> Change | None:
        # Ranks always wait a little for each other, and a trace cannot tie each such wait to a collective.
        if self.wait and self.wait.kind == "peers" and self.share < thresholds.MIN_COMMON_SHARE:
            return None
        self.fix = _fix_of(self.wait)
        return super().plan_fix(model, part)

    def describe(self, wording: Wording) -> Description:
        message, evidence = super().describe(wording)
        return Description(sentences(message, self.who_holds_it_up()), evidence)

    def evidence_of_cause(self, wording: Wording) -> list[str]:
        return self.evidence_on_holder()


@dataclass(kw_only=True)
class WaitingInRun(_Blocked):
    samples: int
    may_be_hidden: bool
    """The job runs on a GPU, and no trace shows whether that has work meanwhile."""

    def describe(self, wording: Wording) -> Description:
        what = wording.on_ranks(self.ranks, self.clause(wording))
        message = sentences(f"{what}{at_place(self.place)}.", self.takes(wording), self.who_holds_it_up())
        evidence = [*self.evidence_on_holder(), f"The monitor has found it there in {self.samples:,} samples."]
        if self.may_be_hidden:
            evidence.append(f"It costs less if the {wording.device} has work meanwhile, which a capture shows.")
        return Description(message, evidence)


def _fix_of(wait: Wait | None) -> Fix:
    if wait is None:
        return FIND_WHAT_IS_AWAITED
    if wait.held_up_by:
        return HOLD_LOCK_BRIEFLY if wait.kind == "lock" else SPEED_UP_HELPER
    return fix_for("wait", wait.kind, default=FIND_WHAT_IS_AWAITED)


# A monitored run


def find_waits_in_run(evidence: Evidence) -> Iterator[WaitingInRun]:
    """Find the lines at which the monitor's samples show a wait."""
    model = evidence.model
    if model is None or not evidence.records or (model.on_device and evidence.captures):
        return
    waits_by_rank = {record.rank: _waits_of(record, model.on_device) for record in evidence.records}
    for where in dict.fromkeys(where for waits in waits_by_rank.values() for where in waits):
        lines = {rank: waits[where] for rank, waits in waits_by_rank.items() if where in waits}
        worst = max(lines.values(), key=lambda line: line.waiting)
        # The ranks go on together, so a step only gets shorter by what all of them wait.
        common_share = min(line.waiting for line in lines.values()) if len(lines) == len(waits_by_rank) else 0.0
        assert worst.waits_for
        wait = Wait(worst.waits_for, worst.held_up_by)
        place = Place.of_line(where, worst.location)
        assert place
        fix = _fix_of(wait)
        yield WaitingInRun(
            id="waiting",
            ranks=sorted(lines),
            share=worst.waiting,
            fix=fix,
            time_us=worst.waiting * model.step_us,
            place=replace(place, wait=wait),
            gain=_gain_in_run(model, fix, common_share, worst),
            samples=worst.samples,
            may_be_hidden=model.on_device,
        )


def without_repeats(problems: list[Problem]) -> list[Problem]:
    """Leave out a run's waits that another problem tells of already, as a stall does of a rare one."""
    others = [problem for problem in problems if not isinstance(problem, WaitingInRun)]
    return [
        problem
        for problem in problems
        if not (isinstance(problem, WaitingInRun) and any(_tells_of(other, problem) for other in others))
    ]


def _tells_of(other: Problem, wait: WaitingInRun) -> bool:
    if other.id == "imbalance" or (other.id == "straggler" and set(wait.ranks) <= set(other.ranks)):
        return True
    return _line_of(other.best_place()) == _line_of(wait.place)


def _line_of(place: Place | None) -> tuple[str, int | None] | None:
    return (place.location.file, place.location.line) if place and place.location else None


def _waits_of(record: MonitorRecord, on_device: bool) -> dict[str, Line]:
    """Return the lines at which a rank waits for long enough, by their names."""
    steps = record.timers.get("step")
    if record.stack_times is None or not (steps and steps.total):
        return {}
    try:
        lines = lines_of(_with_loading_marked(record.stack_times)).lines
    except IndexError:
        return {}  # The stacks are damaged.
    has_trained = bool(record.spent and record.spent.has_trained)
    timed = record.timers.get("data") if record.has_data_loader is False else None
    timed_share = timed.total / steps.total if timed else 0.0
    min_share = max(thresholds.MIN_COMMON_SHARE, _MIN_WAIT_OVER_TIMED * timed_share)
    # One long stop is no wait in each step.
    stops = {hang.location for hang in record.hangs}
    if record.standstill:
        stops.add(record.standstill.location)
    return {
        line.where: line
        for line in lines
        if line.waiting >= min_share and line.location not in stops and _is_own_finding(line, has_trained, on_device)
    }


def _with_loading_marked(stack_times: StackTimes) -> StackTimes:
    """Give the state `loader` to all waits inside a DataLoader or torch.save, which have findings of their own."""

    def has_own_finding(frame: Location) -> bool:
        return path_in_torch(frame.file).startswith(_TORCH_FILES_WITH_OWN_FINDING)

    times = []
    for time in stack_times.times:
        is_marked = time.state not in RUNNING_STATES and any(map(has_own_finding, stack_times.stacks.stack(time.stack)))
        times.append(replace(time, state="loader") if is_marked else time)
    return replace(stack_times, times=times)


def _is_own_finding(line: Line, has_trained: bool, on_device: bool) -> bool:
    kind = line.waits_for
    if kind is None or kind in _KINDS_WITH_OWN_FINDING or line.samples < _MIN_SAMPLES_OF_RUN:
        return False
    if on_device and kind in _KINDS_LIKE_WAIT_FOR_GPU and not line.held_up_by:
        return False
    # Any other wait of a process that does not train may be for its next request.
    return has_trained or kind == "file" or (kind in ("process", "thread") and line.held_up_by is not None)


def _gain_in_run(model: StepModel, fix: Fix, share: float, line: Line) -> Gain:
    if not share:
        return Gain()
    margin = margin_of_error(share, round(line.samples / max(line.share, thresholds.TINY)))
    likely_us = share * (1 - fix.kept.likely) * model.step_us
    low_us = 0.0 if model.on_device else max(share - margin, 0) * (1 - fix.kept.worst) * model.step_us
    high_us = min(share + margin, 1) * model.step_us
    return Gain(likely_us, low_us, high_us, with_others_us=likely_us)
