"""
The entries of torch's flight recorder, from the running job or from a dump, as our own calls.

What the monitor keeps of one rank. The record is bounded in size however long the job runs.

What NVML says of a rank's GPU over the last minute.
"""

import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from profiler.common.errors import ProfilerError
from profiler.common.ranks import Rank, format_ranks
from profiler.common.stacks import Location, name_line, own_line
from profiler.common.units import printable
from profiler.records.attempt import STATUS_UNKNOWN, Ending, Failure, TimeSpent, read_ending
from profiler.records.compile_history import CompileHistory
from profiler.records.manifest import CoreUse
from profiler.records.memory import MemoryHistory
from profiler.storage.file_systems import read_bytes, require_known_version
from profiler.storage.layout import MONITOR_SUFFIX, RANK_NAME, STUCK_SUFFIX

Throttle = Literal["heat", "power_brake", "hardware", "power", "settings"]


class GpuHealth(Struct, kw_only=True, gc=False):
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


FORMAT_VERSION = 1
_MAX_BYTES = 32 << 20
# Buckets 2% wide, so a percentile is within 1% of the true one.
BUCKET_RATIO = 1.02
# Limits that no job comes near. A figure beyond them is damage, on which analysis would overflow or run out of memory.
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
_Bucket = Annotated[int, msgspec.Meta(ge=0, le=2000)]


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


# The keys in `stalls` of the slow steps that Python's garbage collector made, and that torch.compile did.
GC_STALL, COMPILE_STALL = "garbage collection", "torch.compile"


class Stall(msgspec.Struct):
    """All slow steps that were blamed on one function."""

    where: str
    stack: list[str]
    count: int = 0
    extra_us: float = 0.0
    steps: list[int] = []
    """The latest."""
    location: Location | None = None

    @property
    def line(self) -> str | None:
        """For those two, `where` is stored with the key before the line that set it off, if that is known."""
        return self.where.removeprefix(GC_STALL).removeprefix(COMPILE_STALL).removeprefix(", at ") or None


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

    Beside a device, `kernels` is the passes and the optimizer's step. `own/PART/EDGES` are the stretches without a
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
    has_lost_a_peer: bool = False
    """It stopped on an error that says so."""
    interlude_steps: dict[str, list[int]] = {}
    """The latest steps with a checkpoint, and with validation."""
    busy_us: float = 0.0
    """The wall time of the counted steps. With several threads that step, it is less than their sum."""
    thread: int = 0
    """The one that steps, in records from before 0.5."""
    stalls: dict[str, Stall] = {}
    slowdowns: list[Slowdown] = []
    recent: list[RecentStep] = []
    incidents: list[Incident] = []
    arrivals: list[Arrivals] = []
    spare_host_bytes: int | None = None
    spare_device_bytes: int | None = None
    """These two are in records from before 0.5, in place of `memory`."""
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
    try:
        record = _decode(read_bytes(path, _MAX_BYTES))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProfilerError(
            f"The monitor record {path} is damaged ({error}), so that rank is left out. A running job writes it again."
        ) from None
    require_known_version(record.format_version, FORMAT_VERSION, path)
    if record.ending == "ended":
        record.ending, record.ended = read_ending(os.path.dirname(path), record.rank)
        for incident in record.incidents:
            incident.reason = record.ended if incident.reason == STATUS_UNKNOWN else incident.reason
        if record.ending == "finished":
            record.incidents = [incident for incident in record.incidents if incident.reason != record.ended]
    if record.written_at and record.ended is None:
        with contextlib.suppress(OSError, ValueError):
            dump = read_bytes(path.removesuffix(MONITOR_SUFFIX) + STUCK_SUFFIX, _MAX_BYTES)
            if hang := _hang_in_dump(dump, record):
                record.hangs.append(hang)
    return record


def _hang_in_dump(dump: bytes, record: MonitorRecord) -> Hang | None:
    """Before 0.5, a rank whose GIL was held for too long left faulthandler's dump beside its record."""
    text = dump.partition(b"%016x (most recent call first):\n" % record.thread)[2].partition(b"\n\n")[0]
    lines = [
        Location(_unescape(file), int(number), _unescape(function))
        for file, number, function in re.findall(rb'File "(.*)", line (\d+) in (.*)', text)
    ][::-1]
    if not lines:
        return None
    where, stack = name_line(own_line(lines)), [name_line(line) for line in lines]
    file = RANK_NAME.format(rank=record.rank) + STUCK_SUFFIX
    return Hang(record.step, where, file, record.written_at, record.written_at, None, stack, "native")


def _unescape(text: bytes) -> str:
    def character(found: re.Match[str]) -> str:
        return chr(min(int(found[0][2:], 16), 0x10FFFF))

    return printable(re.sub(r"\\(x[\da-f]{2}|u[\da-f]{4}|U[\da-f]{8})", character, text.decode("ascii", "replace")))


_POINT_TO_POINT = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
_BATCHES = ("coalesced", "batch_op_issue")
Entry = Mapping[str, Any]


def calls_of(
    entries: Sequence[Entry], members: Mapping[str, Sequence[int]], texts: Mapping[str, str]
) -> list[Call | None]:
    """One for each entry. `members` and `texts` have each group's ranks.

    NCCL never retires the calls inside a batch, such as `batch_isend_irecv` makes. An entry after them stands for all.
    """
    calls: list[Call | None] = []
    batch_is_pending: dict[str, bool] = {}
    for entry in reversed(entries):
        group, is_pending = entry["process_group"][0], not entry.get("retired") and entry.get("state") != "completed"
        if entry["profiling_name"].rpartition(":")[2] in _BATCHES:
            batch_is_pending[group] = is_pending
            calls.append(None)
        else:
            calls.append(_call(entry, members[group], texts[group], is_pending and batch_is_pending.get(group, True)))
    return calls[::-1]


def _call(entry: Entry, members: Sequence[int], members_text: str, is_pending: bool) -> Call | None:
    backend, _, operation = entry["profiling_name"].rpartition(":")
    name, description = entry["process_group"]
    label = name if description in ("", "undefined") else description
    at, has_started = entry["time_created_ns"] / 1e9, entry.get("state") == "started"
    if not entry.get("is_p2p"):
        number, sizes = entry["collective_seq_id"], str(entry.get("input_sizes", ""))
        return Call(
            at, f"{backend}:{name}", label, members_text, number, operation.strip("_"), sizes, is_pending, has_started
        )
    found = _POINT_TO_POINT.match(operation)
    if not found or max(int(found[2]), int(found[3])) >= len(members):
        return None
    return message_call(at, name, label, found[1], members[int(found[2])], members[int(found[3])], is_pending)


def message_call(at: float, group: str, label: str, operation: str, rank: int, peer: int, is_pending: bool) -> Call:
    """Each direction between two ranks counts as a group of its own."""
    direction = f"{rank}->{peer}" if operation == "send" else f"{peer}->{rank}"
    return Call(at, f"{group}:{direction}", label, format_ranks([rank, peer]), 0, operation, "", is_pending)


def standing(calls: Sequence[Call]) -> list[Call]:
    """Where a rank stands: for each group, its first pending call and its last."""
    first_pending = {call.group: call for call in reversed(calls) if call.is_pending}
    last = {call.group: call for call in calls if call.number}
    kept = {id(call): call for call in (*first_pending.values(), *last.values())}
    return sorted(kept.values(), key=lambda call: call.at)
