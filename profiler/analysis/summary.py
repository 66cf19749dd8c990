"""The result of analysis, as plain data. `profiler analyse --json` prints exactly this, each answer before its details.

Times are microseconds. rank_summary.py defines what is known of each rank.
"""

from collections import defaultdict
from itertools import zip_longest
from typing import Protocol

from msgspec import Struct

from profiler.analysis.ids import FindingCause, FindingId, FixId
from profiler.analysis.rank_summary import Event, RankSummary
from profiler.analysis.states import State
from profiler.common.stacks import Location
from profiler.records.attempt import Failure, Spent
from profiler.records.memory import MemoryHistory
from profiler.records.monitor_record import GpuHealth, Hang, Incident, RecentStep, SlowStep, Stretch

SCHEMA_VERSION = 1
"""Of the JSON that the commands print. It only rises when a field is removed or changes its meaning."""


class Alternative(Struct):
    """Another fix for the same cause, in place of the advised one."""

    fix: FixId
    gain_us: float
    gain_low_us: float
    gain_high_us: float


class Finding(Struct, kw_only=True):
    """One thing that is slow or wrong, with what to change."""

    id: FindingId
    fix: FixId | None = None
    """A stable id for the change that `advice` describes."""
    ranks: list[int]
    where: str | None = None
    """The place as a short text for people."""
    location: Location | None = None
    """The same place with its full path, where it is in the source code."""
    gain_us: float = 0.0
    """How much shorter that fix makes a step. Time that an earlier finding's fix saves is not counted again."""
    gain_low_us: float = 0.0
    gain_high_us: float = 0.0
    share: float
    """The part of the step in which it occurs."""
    message: str
    advice: str
    saving: str = ""
    """The gain and its range, in words."""
    evidence: list[str] = []
    cause: FindingCause | None = None
    """For a straggler: the phase, or the id of the finding, that makes it late. For a past hang: `ended`.

    For memory that grows in a run, its holder.
    """
    explains: FindingId | None = None
    """`straggler` or `imbalance`, if this says why the finding before it is late. The two have one fix and one gain."""
    alternative: Alternative | None = None
    during: str | None = None
    """`prefill` or `decode`, if nearly all of it lies there."""
    event: tuple[int, Event] | None = None
    """A rank, and the event in its trace that shows it best."""

    def is_same_as(self, other: "Finding") -> bool:
        """Whether this finding of a monitored run is one that it has taken over from a capture."""
        is_equal = (self.id, self.fix, self.ranks, self.where) == (other.id, other.fix, other.ranks, other.where)
        # Memory that grows has other figures over a run than in a capture, so both are told.
        return is_equal and self.id != "memory_growth"

    @property
    def is_ongoing_hang(self) -> bool:
        return self.id == "hang" and self.cause != "ended"


def with_causes(findings: list[Finding]) -> list[tuple[Finding, Finding | None]]:
    """Pair each late rank with the finding after it that explains it. People see the two as one item."""
    items = []
    for finding, following in zip_longest(findings, findings[1:]):
        if not finding.explains:
            items.append((finding, following if following and following.explains else None))
    return items


class PathPart(Struct):
    """The time that one cause has on the critical path."""

    cause: str
    time_us: float
    ranks: list[int]
    where: str | None = None
    unrecorded_us: float | None = None
    """Its part of `unrecorded_step_us`."""
    during: str | None = None
    """`prefill`, `decode` or `mixed`, where the capture has such passes."""
    location: Location | None = None


class Unreadable(Struct):
    """A trace that could not be read."""

    rank: int | None
    trace: str
    error: str


class CaptureSummary(Struct, kw_only=True):
    name: str
    verdict: str = ""
    warnings: list[str] = []
    step_us: float = 0.0
    """The mean step of the slowest rank as it was recorded, until its device work ends."""
    unrecorded_step_us: float | None = None
    """The same without what recording added. Where it is known, shares, gains and `best_step_us` refer to it."""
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
    unreadable: list[Unreadable] = []
    ranks: list[RankSummary]

    @property
    def reported_step_us(self) -> float:
        """The one step time that the answer refers to."""
        return self.unrecorded_step_us or self.step_us

    @property
    def shares_by_cause(self) -> list[tuple[str, float]]:
        """Each cause's share of the critical path in that step, largest first."""
        totals: defaultdict[str, float] = defaultdict(float)
        for part in self.critical_path:
            time_us = part.time_us if part.unrecorded_us is None else part.unrecorded_us
            totals[part.cause] += time_us / self.reported_step_us
        return sorted(totals.items(), key=lambda pair: -pair[1])


class Timer(Struct, gc=False):
    name: str
    count: int
    mean_us: float
    p50_us: float
    p90_us: float
    p99_us: float
    max_us: float


class Attempt(Struct):
    """One run of a job, from its start or its restart."""

    run: str | None
    state: State
    began_at: float
    seconds: float
    first_step: int | None = None
    last_step: int | None = None
    """None for an attempt that has left no readable record."""
    steps_lost: int = 0


class _HasShare(Protocol):
    """A finding, or the problem from which it is made."""

    id: FindingId
    ranks: list[int]
    share: float


class WallClock(Struct, kw_only=True):
    """A job's time over all of its attempts, in seconds."""

    total_seconds: float = 0.0
    parts: list[Spent] = []
    """They add up to the total. The largest comes first."""
    attempts: list[Attempt] = []
    checkpoints: int = 0
    began_at: float = 0.0
    slices: list[dict[str, float]] = []
    """The seconds of each activity, in slices of equal length."""

    def seconds_in(self, *activities: str) -> float:
        return sum(part.seconds for part in self.parts if part.activity in activities)

    def share_of(self, finding: _HasShare) -> float:
        """Return the share of the whole job that a finding costs. Most findings give theirs as a share of a step."""
        if finding.id in ("hang", "out_of_memory", "worker_killed", "memory_growth"):
            return 1.0
        if finding.id == "lost_work" or (finding.id == "startup" and not finding.ranks):
            return finding.share
        outside_steps = self.seconds_in("startup", "down", "other") / (self.total_seconds or 1)
        return finding.share * (1 - outside_steps)


class MonitoredRank(Struct):
    rank: int
    host: str
    timers: list[Timer]
    steps_per_second: float | None
    samples_per_second: float | None
    peak_host_bytes: int
    peak_device_bytes: int | None
    slow_step_count: int
    slow_steps: list[SlowStep]
    hangs: list[Hang]
    captures: list[tuple[int, int]]
    stretches: list[Stretch]
    incidents: list[Incident] = []
    recent_steps: list[RecentStep] = []
    ended: str | None = None
    capture_sources: dict[int, str] = {}
    """For each capture, by its first step, what asked for it."""
    state: State = "silent"
    failure: Failure | None = None
    memory: MemoryHistory | None = None
    gpu: GpuHealth | None = None
    step: int = 0
    """The step that it was in when it was last heard."""


class MonitoredRun(Struct, kw_only=True):
    name: str
    state: State = "silent"
    verdict: str = ""
    headline: str = ""
    """The first part of the verdict, where the job has failed, was killed, is silent or is still starting."""
    warnings: list[str] = []
    findings: list[Finding] = []
    heard_at: float = 0.0
    """When a rank last wrote its record, in Unix time."""
    mfu: float | None = None
    """At the monitor's mean step, from the FLOPs in the run's latest capture."""
    began_at: float = 0.0
    """Unix time, or 0 where it was not recorded. Runs are listed in this order."""
    missing_ranks: list[int] = []
    wall_clock: WallClock | None = None
    """Only the last attempt of each job has it."""
    ranks: list[MonitoredRank] = []


class Summary(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    warnings: list[str] = []
    wall_clock: WallClock | None = None
    """Of the latest job."""
    captures: list[CaptureSummary]
    runs: list[MonitoredRun] = []
    slow_steps: list[SlowStep] = []
