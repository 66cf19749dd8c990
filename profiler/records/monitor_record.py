"""What the monitor keeps of one rank. The record is bounded in size, however long the job runs."""

import math
import os
from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from profiler.common.errors import ProfilerError
from profiler.common.ranks import Rank
from profiler.common.stacks import Location
from profiler.records.attempt import STATUS_UNKNOWN, Ending, Failure, TimeSpent, read_ending
from profiler.records.capture_notes import CoreUse
from profiler.records.compile_history import CompileHistory
from profiler.records.memory import MemoryHistory
from profiler.storage.file_systems import read_bytes, require_known_version

FORMAT_VERSION = 2
_MAX_BYTES = 32 << 20
BUCKET_RATIO = 1.02
"""A histogram's buckets are 2% wide, so a percentile is within 1% of the true one."""
# No job comes near these limits. A figure beyond them is damage, on which analysis would overflow or run out of memory.
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
_Bucket = Annotated[int, msgspec.Meta(ge=0, le=2000)]

Throttle = Literal["heat", "power_brake", "hardware", "power", "settings"]


class GpuHealth(Struct, kw_only=True, gc=False):
    """What NVML says of a rank's GPU over the last minute."""

    index: int
    """As nvidia-smi numbers it."""
    clock_mhz: int | None = None
    """The median of its SMs' clock."""
    max_clock_mhz: int | None = None
    throttled_by: list[Throttle] = []
    """In half of the samples or more. The gravest comes first."""
    temperature: int | None = None
    watts: int | None = None
    limit_watts: int | None = None
    memory_errors: int = 0
    """That could not be corrected, since the driver was loaded."""
    other_processes: int = 0


class Histogram(msgspec.Struct):
    """Durations in microseconds."""

    count: _Count = 0
    total: float = 0.0
    largest: float = 0.0
    buckets: dict[_Bucket, _Count] = {}

    def percentile(self, percent: float) -> float:
        remaining = math.ceil(self.count * percent / 100)
        for bucket in sorted(self.buckets):
            remaining -= self.buckets[bucket]
            if remaining <= 0:
                return min(BUCKET_RATIO ** (bucket + 0.5), self.largest)
        return 0.0


class Stretch(msgspec.Struct, array_like=True, gc=False):
    """Consecutive steps: one point of the step-time chart."""

    first_step: _Count
    steps: Annotated[int, msgspec.Meta(ge=1, le=1 << 53)]
    total_us: float
    max_us: float
    host_bytes: int
    device_bytes: int | None


class SlowStep(msgspec.Struct):
    rank: int
    step: int
    duration_us: float
    where: str
    normal_us: float = 0.0
    gc_us: float = 0.0
    stack: list[str] = []
    """The stack that was sampled most often, outermost frame first."""
    only_waited: bool = False
    """The rank was waiting for other ranks."""
    location: Location | None = None


GC_STALL = "garbage collection"
"""The key in `stalls` of the slow steps that Python's garbage collector made."""
COMPILE_STALL = "torch.compile"
"""The key of those in which torch.compile was at work."""


class Stall(msgspec.Struct):
    """All slow steps that were blamed on one function."""

    where: str | None
    """For garbage collection and torch.compile, this is the line that set it off, if that is known."""
    stack: list[str]
    count: int = 0
    extra_us: float = 0.0
    steps: list[int] = []
    """The latest."""
    location: Location | None = None


class Slowdown(msgspec.Struct):
    step: int
    at: float
    """Unix time."""
    before_us: float
    after_us: float
    where: str | None = None
    """The line that grew most."""
    grew_us: float = 0.0
    only_waited: bool = False
    ended_step: int | None = None
    location: Location | None = None


class Call(msgspec.Struct, array_like=True):
    """A collective, or a send or a receive."""

    at: float
    group: str
    """The same on all of its ranks."""
    label: str
    members: str
    """Global ranks. For a send or a receive, the two ends."""
    number: int
    """Counted within the group, or 0 for a send or a receive."""
    operation: str
    sizes: str
    is_pending: bool
    has_started: bool = False
    """On the device. NCCL only records that with TORCH_NCCL_ENABLE_TIMING=1."""


# States of a `Hang` that are no hang by themselves.
QUIET_STATES = ("idle", "listening", "suspended")


class Hang(msgspec.Struct):
    step: int
    where: str
    file: str
    began_at: float = 0.0
    noticed_at: float = 0.0
    """Unix time, or 0 where the times of the hang are not known."""
    ended_at: float | None = None
    stack: list[str] = []
    state: str = "own"
    """In its `own` code, waiting for `peers`, in `native` code that holds the GIL, `suspended`, `idle` until a request
    comes, or `listening` for another rank to pass one on."""
    calls: list[Call] = []
    """For each group, its first pending call and its last."""
    stack_age_seconds: float | None = None
    """If no stack could be read in the hang, `stack` is the last sample, which was this old when it was noticed."""
    location: Location | None = None


class RecentStep(msgspec.Struct, array_like=True, gc=False):
    step: int
    at: float
    duration_us: float
    timers: dict[str, float]
    where: str | None


class Incident(msgspec.Struct):
    """The steps that led up to a slow step, a hang, an exception or SIGTERM."""

    reason: str
    step: int
    steps: list[RecentStep]
    calls: list[Call] = []


class SampledPlace(msgspec.Struct, array_like=True, gc=False):
    where: str
    function: str
    callers: list[str]
    step_us: float
    """The mean for one step."""
    samples: int
    location: Location | None = None


# The columns of `Arrivals.calls`. Times are microseconds. A rank can have been waiting until its next act.
# A row of the group with no name is no call, but the end of a wait that Python made.
CALL_COLUMNS = ("step_index", "group_index", "number", "since_step_began", "until_next_act")


class Arrivals(msgspec.Struct):
    """When a rank reached which collective, in some usual steps."""

    steps: list[int]
    began_us: list[int]
    """Unix time."""
    duration_us: list[float]
    timers: dict[str, list[float]]
    """As in the record. `waits` is the time in waits for collectives that Python made.

    On a GPU, `kernels` is the passes and the optimizer's step. `own/PART/EDGES` are the stretches without a
    collective, where PART is `passes`, `optimizer` or `between`, and EDGES numbers the two edges of a kind of stretch.
    `busy/PART/EDGES` is the same where the device set the pace. `host_late` is how long the device had to wait for the
    host in `own/between`, and `before_call` the same before a collective there.
    """
    groups: list[tuple[str, str]]
    """Name and members."""
    calls: bytes
    """Rows of CALL_COLUMNS, as little-endian 32-bit integers."""
    places: list[SampledPlace]
    starved_share: float = 0.0
    on_device: bool = False
    optimizer_size: _Count = 0
    """How many weights it updates on this rank."""

    def __post_init__(self) -> None:
        lengths = {len(self.steps), len(self.began_us), len(self.duration_us), *map(len, self.timers.values())}
        if len(lengths) > 1 or len(self.calls) % (4 * len(CALL_COLUMNS)):
            raise ValueError("its lists of steps differ in length")


class MonitorRecord(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    run: str
    rank: Rank
    host: str
    samples_per_step: float | None = None
    timers: dict[str, Histogram] = {}
    """`step`, `data`, `forward`, `backward`, `optimizer`, `gc`, `checkpoint`, `validation` and `span/NAME`, by step."""
    stretches: list[Stretch] = []
    slow_step_count: int = 0
    slow_steps: list[SlowStep] = []
    hangs: list[Hang] = []
    captures: list[tuple[int, int]] = []
    capture_sources: dict[int, str] = {}
    peak_host_bytes: int = 0
    peak_device_bytes: int | None = None
    world_size: Rank = 0
    step: _Count = 0
    began_at: float = 0.0
    written_at: float = 0.0
    ended: str | None = None
    """Why the rank stopped, once that is known."""
    ending: Ending | None = None
    failure: Failure | None = None
    spent: TimeSpent | None = None
    flush_seconds: float = 10.0
    """How often the record is brought up to date."""
    was_killed: bool = False
    """It died without running its exit handlers."""
    got_sigterm: bool = False
    """SIGTERM ended it. A launcher sends that to all other ranks once one has failed."""
    has_lost_a_peer: bool = False
    """It stopped on an error that says so."""
    interlude_steps: dict[str, list[int]] = {}
    """The latest steps with a checkpoint, and with validation."""
    busy_us: float = 0.0
    """The wall time of the counted steps. With several threads that step, it is less than their sum."""
    stalls: dict[str, Stall] = {}
    slowdowns: list[Slowdown] = []
    recent: list[RecentStep] = []
    incidents: list[Incident] = []
    arrivals: list[Arrivals] = []
    memory: MemoryHistory | None = None
    gpu: GpuHealth | None = None
    core_use: CoreUse | None = None
    has_data_loader: bool | None = None
    """False where `data` is only the time in `timed()`."""
    compiled: CompileHistory | None = None
    counted_until_step: _Count = 0
    """Where a watcher that is started again goes on."""


_decode = msgspec.json.Decoder(MonitorRecord).decode


def read_monitor_record(path: str) -> MonitorRecord:
    """Read a record of any version up to ours. Raises ProfilerError if it is damaged, or from a later release."""
    try:
        stored = read_bytes(path, _MAX_BYTES)
        record = _decode(stored)
        if record.format_version == 1:
            from profiler.records.migrations import upgrade_monitor_record

            upgrade_monitor_record(record, stored, path)
            record.format_version = FORMAT_VERSION
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProfilerError(
            f"The monitor record {path} is damaged ({error}), so that rank is left out. A running job writes it again."
        ) from None
    require_known_version(record.format_version, FORMAT_VERSION, path)
    if record.ending == "ended":
        _add_exit_status(record, os.path.dirname(path))
    return record


def _add_exit_status(record: MonitorRecord, folder: str) -> None:
    """Complete a record that was written before the job's exit status was known."""
    record.ending, record.ended = read_ending(folder, record.rank)
    for incident in record.incidents:
        if incident.reason == STATUS_UNKNOWN:
            incident.reason = record.ended
    if record.ending == "finished":
        record.incidents = [incident for incident in record.incidents if incident.reason != record.ended]
