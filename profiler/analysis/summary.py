"""The result of analysis, as plain data. `profiler analyse --json` prints exactly this, each answer before its details.

Start at `Summary`, at the end of this file. rank_summary.py defines what is known of each rank of a capture.
A field that ends in `_us` is in microseconds, and one that ends in `_at` is a Unix time in seconds. A share is a
number from 0 to 1.

These classes are stored, printed as JSON and pickled by position. So their names, their module and the names and the
order of their fields never change, and a new field goes at the end.
"""

import os
from collections import defaultdict
from itertools import zip_longest
from typing import Literal, Protocol

from msgspec import Struct

from profiler.analysis.causes import Cause
from profiler.analysis.ids import FindingCause, FindingId, FixId
from profiler.analysis.lines import FunctionShare, Line
from profiler.analysis.rank_summary import Event, RankSummary
from profiler.analysis.states import State
from profiler.common.stacks import COMPREHENSIONS, Location, is_user_code
from profiler.records.attempt import Failure, JobActivity, Spent
from profiler.records.memory import MemoryHistory
from profiler.records.monitor_record import GpuHealth, Hang, Incident, RecentStep, RequestScope, SlowStep, Stretch
from profiler.records.step_on import StepFound
from profiler.trace.classify import ServingStepKind

SCHEMA_VERSION = 1
"""The version of the JSON that the commands print. It only rises when a field is removed or changes its meaning."""

_WHOLE_JOB_FINDINGS: tuple[FindingId, ...] = ("hang", "out_of_memory", "worker_killed", "memory_growth")
"""These stop a job, or will, so they count as costing all of it."""


# Findings


class Alternative(Struct):
    """Another fix for the same cause, in place of the advised one. The fields mean what they do in `Finding`."""

    fix: FixId
    gain_us: float
    gain_low_us: float
    gain_high_us: float


class Finding(Struct, kw_only=True):
    """One thing that is slow or wrong, with what to change."""

    id: FindingId
    """A stable id for what is slow or wrong, such as `data_loading`. ids.py lists them, and those of the fixes."""
    fix: FixId | None = None
    """A stable id for the change that `advice` describes."""
    ranks: list[int]
    """The ranks that have the problem."""
    where: str | None = None
    """The place as a short text for people, such as `train.py:17 in main`."""
    location: Location | None = None
    """The same place with its full path, where it is in the source code."""
    gain_us: float = 0.0
    """How much shorter the fix is likely to make a step. What an earlier finding's fix saves is not counted again."""
    gain_low_us: float = 0.0
    """The low end of the gain's range."""
    gain_high_us: float = 0.0
    """The high end of the gain's range."""
    share: float
    """The part of the step that the problem takes. For `lost_work` and a job's start-up, the part of the whole job."""
    message: str
    """What is slow or wrong, in words."""
    advice: str
    """What to change, in words."""
    saving: str = ""
    """The gain and its range, in words."""
    evidence: list[str] = []
    """Sentences with the figures that support the finding."""
    cause: FindingCause | None = None
    """What lies behind the finding.

    For a straggler, it is the phase, or the id of the finding, that makes the rank late. For a hang that is over, it
    is `ended`. For memory that grows in a run, it is what holds that memory, such as `workers`.
    """
    explains: FindingId | None = None
    """`straggler` or `imbalance`, if this says why the finding before it is late. The two have one fix and one gain."""
    alternative: Alternative | None = None
    during: ServingStepKind | None = None
    """`prefill`, `decode` or `mixed`, if nearly all of the time lies in that kind of pass."""
    event: tuple[int, Event] | None = None
    """A rank, and the event in its trace that shows the problem best."""

    def is_same_as(self, captured: "Finding") -> bool:
        """Return whether a capture's finding is about the same thing as this one, which the monitor has made.

        The two need not have one fix. A capture sees more, and may know that the monitor's fix would not help.
        """
        if (self.id, self.ranks) != (captured.id, captured.ranks):
            return False
        if self.id == "recompile":
            return self.fix == captured.fix and not _are_in_different_functions(self.location, captured.location)
        if self.id == "graph_break":
            return True
        if self.id == "waiting":
            return not _are_in_different_functions(self.location, captured.location)
        if not self.gain_high_us:
            # A failure or a leak has other figures over a run than in a capture, so both are told.
            return False
        if self.id == "data_loading":
            # The wait for each epoch's first batch is another problem than a wait in every step.
            return (self.fix == "persistent_workers") == (captured.fix == "persistent_workers")
        if self.fix == "remove_extra_work":
            return not _are_in_different_functions(self.location, captured.location)
        return True

    @property
    def is_ongoing_hang(self) -> bool:
        return self.id == "hang" and self.cause != "ended"


def _are_in_different_functions(first: Location | None, second: Location | None) -> bool:
    """Return whether two places are known to be in different functions of the user's own."""
    functions = set()
    for location in (first, second):
        # A name such as `<listcomp>` does not say which function it lies in, and a trace may lack a file's folder.
        if location and is_user_code(location.file) and location.function not in COMPREHENSIONS:
            functions.add((os.path.basename(location.file), location.function))
    return len(functions) > 1


def with_causes(findings: list[Finding]) -> list[tuple[Finding, Finding | None]]:
    """Pair each finding with the one after it, if that explains why its rank is late. People see a pair as one item."""
    items: list[tuple[Finding, Finding | None]] = []
    for finding, following in zip_longest(findings, findings[1:]):
        if finding.explains:
            continue
        explanation = following if following and following.explains else None
        items.append((finding, explanation))
    return items


# Captures


class PathPart(Struct):
    """The time that one cause has on the critical path, which is the chain of work that sets the step's length."""

    cause: Cause | Literal["uncaptured"]
    """One of `compute`, `small_ops`, `python`, `waiting`, `startup`, `allocator`, `data_loading`, `copies`,
    `host_sync`, `gc_pause`, `recompile`, `communication` and `unknown`. The finer causes in causes.py do not occur.
    `uncaptured` is the part of a monitored run's mean step that the captured steps do not have, such as rollouts."""
    time_us: float
    """Its part of the capture's `step_us`."""
    ranks: list[int]
    """The ranks on which this time lies. Those with very little of it are left out."""
    where: str | None = None
    """The place in the code as a short text for people, where it is known."""
    unrecorded_us: float | None = None
    """Its part of the capture's `unrecorded_step_us`."""
    during: ServingStepKind | None = None
    """`prefill`, `decode` or `mixed`, where the capture has such passes."""
    location: Location | None = None
    """The place in `where`, with its full path."""


class Unreadable(Struct):
    """A trace that could not be read."""

    rank: int | None
    """The rank in the file's name, if it has one."""
    trace: str
    """The file's path."""
    error: str
    """Why it could not be read, in words."""


class CaptureSummary(Struct, kw_only=True):
    """The answer for one capture: the traces that a job's ranks recorded of the same steps."""

    name: str
    verdict: str = ""
    """The answer in a few sentences."""
    warnings: list[str] = []
    step_us: float = 0.0
    """The mean step of the slowest rank as it was recorded, until its work on the GPU ends."""
    unrecorded_step_us: float | None = None
    """The step without recording. Beside the monitor's record, it is the run's `step_us`. Where it is known, shares,
    gains and `best_step_us` refer to it."""
    best_step_us: float | None = None
    """The step with all of the advised fixes."""
    mfu: float | None = None
    """The model's FLOPs in a step, over what the device could do in that time at its dense 16-bit peak."""
    findings: list[Finding] = []
    not_checked: list[str] = []
    """What this capture cannot show, and how to find out."""
    critical_path: list[PathPart] = []
    """The chain that sets the step's length, by cause, largest first. The parts add up to `step_us`."""
    notes: list[str] = []
    """More on what bounds the step, such as its rate of computation."""
    memory_notes: list[str] = []
    """What takes the memory and what fits, on the rank with the highest peak."""
    missing_ranks: list[int] = []
    """The ranks that should have a trace in this capture, and have none."""
    unreadable: list[Unreadable] = []
    ranks: list[RankSummary]
    lines: list[Line] = []
    """This and the next two are as in `Lines`, for the rank that has most of the critical path."""
    functions: list[FunctionShare] = []
    samples: int = 0
    step_on: StepFound | None = None
    """What `profiler run` has taken for a step. It is None where the script calls step() itself."""

    @property
    def reported_step_us(self) -> float:
        """The one step time that the answer refers to."""
        return self.unrecorded_step_us or self.step_us

    @property
    def shares_by_cause(self) -> list[tuple[str, float]]:
        """Each cause's share of the critical path in the reported step, largest first."""
        shares: defaultdict[str, float] = defaultdict(float)
        for part in self.critical_path:
            time_us = part.time_us if part.unrecorded_us is None else part.unrecorded_us
            shares[part.cause] += time_us / self.reported_step_us
        return sorted(shares.items(), key=lambda pair: -pair[1])


# A job's whole time


class Attempt(Struct):
    """One run of a job, from its start or its restart."""

    run: str | None
    """The name of its monitored run."""
    state: State
    """How it has ended, or how it is doing. The values are those of `MonitoredRun.state`."""
    began_at: float
    seconds: float
    first_step: int | None = None
    last_step: int | None = None
    """This and `first_step` are None for an attempt that has left no readable record."""
    steps_lost: int = 0
    """The steps that it trained but that no checkpoint kept."""


class _HasShare(Protocol):
    """A finding, or the problem from which it is made."""

    id: FindingId
    ranks: list[int]
    share: float


class WallClock(Struct, kw_only=True):
    """Where a job's time has gone over all of its attempts, in seconds."""

    total_seconds: float = 0.0
    parts: list[Spent] = []
    """The time by activity and place, largest first. The parts add up to `total_seconds`."""
    attempts: list[Attempt] = []
    checkpoints: int = 0
    """How many checkpoints the job has saved."""
    began_at: float = 0.0
    slices: list[dict[str, float]] = []
    """The job's time cut into slices of equal length, each with its seconds by activity."""
    has_trained: bool = False
    """An attempt has run a backward pass. Otherwise `training` is the time in steps that train nothing."""

    def seconds_in(self, *activities: JobActivity) -> float:
        return sum(part.seconds for part in self.parts if part.activity in activities)

    def share_of(self, finding: _HasShare) -> float:
        """Return the share of the whole job that a finding costs. Most findings give theirs as a share of a step."""
        if finding.id in _WHOLE_JOB_FINDINGS:
            return 1.0
        is_share_of_job = finding.id == "lost_work" or (finding.id == "startup" and not finding.ranks)
        if is_share_of_job:
            return finding.share
        share_outside_steps = self.seconds_in("startup", "down", "other") / (self.total_seconds or 1)
        return finding.share * (1 - share_outside_steps)


# Monitored runs


class Timer(Struct, gc=False):
    """How long one part of a step takes over a monitored run. `p50_us` is the median, and so on."""

    name: str
    """`step`, `data`, `forward`, `backward`, `optimizer`, `gc`, `checkpoint`, `validation`, or `span/NAME`."""
    count: int
    """The steps in which it was timed."""
    mean_us: float
    p50_us: float
    p90_us: float
    p99_us: float
    max_us: float


SlowRequestCause = Literal["other_work", "other_thread", "gc_pause", "larger_input", "overlap", "same_work", "unknown"]


class SlowRequests(Struct, kw_only=True):
    """What a server's slow requests do that its usual ones do not."""

    message: str
    cause: SlowRequestCause
    """`overlap` is more requests at once. With `same_work` no line stands out, and `unknown` has too few samples."""
    count: int
    mean_us: float
    usual_us: float
    samples: int
    """The stack samples that fell in slow requests."""
    where: str | None = None
    location: Location | None = None


class RequestLatency(Struct, kw_only=True):
    """The latency of a server's requests over a monitored run, on all ranks together."""

    message: str = ""
    """The percentiles and what they cover, in words."""
    scope: RequestScope
    count: int
    per_second: float
    mean_us: float
    p50_us: float
    p90_us: float
    p99_us: float
    max_us: float
    slow: SlowRequests | None = None


class MonitoredRank(Struct):
    """What the monitor has seen of one rank. profiler/records/ defines the classes that are not in this file."""

    rank: int
    host: str
    timers: list[Timer]
    steps_per_second: float | None
    samples_per_second: float | None
    """None unless the number of samples in a step is known."""
    peak_host_bytes: int
    peak_device_bytes: int | None
    slow_step_count: int
    slow_steps: list[SlowStep]
    """The slow steps whose details were kept. `slow_step_count` can be higher."""
    hangs: list[Hang]
    captures: list[tuple[int, int]]
    """The step at which each of the latest captures started, and the step at which it ended."""
    stretches: list[Stretch]
    """The points of the chart of step time and memory over the run."""
    incidents: list[Incident] = []
    recent_steps: list[RecentStep] = []
    ended: str | None = None
    """Why the rank stopped, in words, once that is known."""
    capture_sources: dict[int, str] = {}
    """For each capture, by its first step, what asked for it."""
    state: State = "silent"
    """The values are those of `MonitoredRun.state`."""
    failure: Failure | None = None
    """The exception that ended the rank, if one did."""
    memory: MemoryHistory | None = None
    gpu: GpuHealth | None = None
    step: int = 0
    """The step that it was in when it was last heard."""


class MonitoredRun(Struct, kw_only=True):
    """The answer for one attempt of a job, from the monitor's records or from the dumps of torch's flight recorder."""

    name: str
    state: State = "silent"
    """`starting`, `running`, `hung`, `finished`, `failed` or `killed`. It is `silent` if nothing has been heard of
    late, and `ended` if the job is over but its exit status is not known."""
    verdict: str = ""
    """The answer in a few sentences."""
    headline: str = ""
    """The first part of the verdict, where the job has failed, was killed, is silent, stands still or is starting."""
    warnings: list[str] = []
    findings: list[Finding] = []
    heard_at: float = 0.0
    """When a rank last wrote its record."""
    mfu: float | None = None
    """As in `CaptureSummary`, but at the monitor's mean step. The FLOPs come from the run's latest capture."""
    began_at: float = 0.0
    """It is 0 where it was not recorded. Runs are listed in this order."""
    missing_ranks: list[int] = []
    """The ranks that should have a record, and have none."""
    wall_clock: WallClock | None = None
    """The time of the whole job. Only the last attempt of each job has it."""
    ranks: list[MonitoredRank] = []
    lines: list[Line] = []
    """This and the next two are as in `Lines`, for the whole run of the rank that waits least."""
    functions: list[FunctionShare] = []
    samples: int = 0
    requests: RequestLatency | None = None
    """None unless the job is a server."""
    step_us: float | None = None
    """The mean step, with its share of rollouts, validation and checkpoints. No gain is larger."""
    stands_still: bool = False
    """A rank has stayed at one place without progress for far longer than usual. `headline` says where."""
    step_on: StepFound | None = None
    """What `profiler run` has taken for a step. It is None where the script calls step() itself."""
    role: str = ""
    """The function or the script that its process runs."""


class Job(Struct, kw_only=True):
    """The processes under one `profiler run`, where its script has started some that step."""

    name: str
    """That of its first run."""
    state: State = "silent"
    verdict: str = ""
    runs: list[str] = []
    """The names of its runs."""


class Summary(Struct, kw_only=True):
    """All that was found at a path. `profiler.analyse()` returns it."""

    schema_version: int = SCHEMA_VERSION
    warnings: list[str] = []
    """Trouble that belongs to no one capture or run, such as a file that could not be read."""
    wall_clock: WallClock | None = None
    """That of the latest job."""
    captures: list[CaptureSummary]
    runs: list[MonitoredRun] = []
    slow_steps: list[SlowStep] = []
    """The slow steps of all runs and ranks together."""
    job: Job | None = None
    """The latest job, if its runs alone do not say how it is doing."""
