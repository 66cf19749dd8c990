"""What the monitor keeps of one rank. The record is bounded in size, however long the job runs.

The watcher writes a `MonitorRecord` as JSON, and analysis reads it with `read_monitor_record`. A field that is named
`at` or ends in `_at` is a Unix time in seconds. `where` is a place in the code as a short text for people, and
`location` is the same with its full path.

Records of earlier releases must still open, and users pickle these classes by position. So names and the order of
fields never change, and a `Literal` keeps every value that a release has written.
"""

import math
import os
from collections.abc import Sized
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct, field

from profiler.common.errors import ProfilerError
from profiler.common.ranks import Rank
from profiler.common.stacks import Location
from profiler.common.waits import WaitKind
from profiler.records.attempt import STATUS_UNKNOWN, Ending, Failure, TimeSpent, read_ending
from profiler.records.capture_notes import CoreUse
from profiler.records.compile_history import CompileHistory
from profiler.records.memory import MemoryHistory
from profiler.records.stack_times import StackTimes
from profiler.records.step_on import StepFound
from profiler.storage.file_systems import read_bytes, require_known_version

FORMAT_VERSION = 2
_MAX_RECORD_BYTES = 32 << 20
BUCKET_RATIO = 1.02
"""A histogram's buckets are 2% wide, so a percentile is within 1% of the true one."""

GC_STALL = "garbage collection"
"""The key in `MonitorRecord.stalls` of the slow steps that Python's garbage collector made."""
COMPILE_STALL = "torch.compile"
"""The key in `MonitorRecord.stalls` of the slow steps in which torch.compile was at work."""

CALL_COLUMNS = ("step_index", "group_index", "number", "since_step_began", "until_next_act")
"""The columns of `Arrivals.calls`. The last two are microseconds. A rank can have been waiting until its next act.

A row of the group that has no name is no call, but the end of a wait that Python made.
"""
_BYTES_PER_CALL = 4 * len(CALL_COLUMNS)

HangState = Literal["own", "peers", "native", "suspended", "idle", "listening"]
QUIET_STATES: tuple[HangState, ...] = ("idle", "listening", "suspended")
"""The states of a `Hang` that are no hang by themselves."""

RequestScope = Literal["event_loop", "http", "connection", "work_item", "handed_on", "queue", "span", "model", "step"]
"""What a request's latency covers, from the best evidence to the weakest.

It is the handler of an async server, of `http.server` or of a `socketserver`'s connection, a work item of a thread
pool, a handler that has handed its work on, or the time between two calls of `Queue.get`. Or it lasts until the step:
from the thread's first span, from its first call of the model, or from its step before.
"""
REQUEST_SCOPES: tuple[RequestScope, ...] = get_args(RequestScope)
HANDLER_SCOPES = REQUEST_SCOPES[: REQUEST_SCOPES.index("span")]
"""The scopes that have all of a thread's work on a request."""

# No job comes near these limits. A figure beyond them is damage, on which analysis would overflow or run out of memory.
_Count = Annotated[int, Meta(ge=0, le=1 << 53)]
_Bucket = Annotated[int, Meta(ge=0, le=2000)]

Throttle = Literal["heat", "power_brake", "hardware", "power", "settings"]
"""Why a GPU runs slower: heat, its power supply, other hardware, its power limit, or a clock that was set."""


class GpuHealth(Struct, kw_only=True, gc=False):
    """What NVML says of a rank's GPU over the last minute."""

    index: int
    """The GPU's number, as nvidia-smi shows it."""
    clock_mhz: int | None = None
    """The median clock of its multiprocessors."""
    max_clock_mhz: int | None = None
    throttled_by: list[Throttle] = []
    """What throttled it in half of the samples or more. The gravest comes first."""
    temperature: int | None = None
    """In degrees Celsius."""
    watts: int | None = None
    limit_watts: int | None = None
    memory_errors: int = 0
    """The errors that could not be corrected, counted since the driver was loaded."""
    other_processes: int = 0
    """How many other processes use the GPU."""


class Histogram(Struct):
    """The distribution of some durations, in microseconds."""

    count: _Count = 0
    total: float = 0.0
    largest: float = 0.0
    buckets: dict[_Bucket, _Count] = {}
    """The count in each bucket. Bucket `n` holds the durations from `BUCKET_RATIO ** n` up to the next."""

    def percentile(self, percent: float) -> float:
        """Return the duration that this percentage of all do not exceed, or 0 if there are none."""
        remaining = math.ceil(self.count * percent / 100)
        for bucket in sorted(self.buckets):
            remaining -= self.buckets[bucket]
            if remaining <= 0:
                middle_of_bucket: float = BUCKET_RATIO ** (bucket + 0.5)
                return min(middle_of_bucket, self.largest)
        return 0.0

    def count_up_to(self, microseconds: float) -> int:
        """Return how many of the durations do not exceed this one, to the precision of a bucket."""
        return sum(count for bucket, count in self.buckets.items() if BUCKET_RATIO ** (bucket + 0.5) <= microseconds)

    def add(self, other: "Histogram") -> None:
        self.count += other.count
        self.total += other.total
        self.largest = max(self.largest, other.largest)
        for bucket, count in other.buckets.items():
            self.buckets[bucket] = self.buckets.get(bucket, 0) + count


class Stretch(Struct, array_like=True, gc=False):
    """Some consecutive steps, which make one point of the chart of step time and memory."""

    first_step: _Count
    steps: Annotated[int, Meta(ge=1, le=1 << 53)]
    total_us: float
    max_us: float
    host_bytes: int
    device_bytes: int | None


class SlowStep(Struct):
    """A step that took much longer than usual."""

    rank: int
    step: int
    duration_us: float
    where: str
    normal_us: float = 0.0
    """The length of a usual step at that time."""
    gc_us: float = 0.0
    """The time in Python's garbage collector."""
    stack: list[str] = []
    """The stack that was sampled most often, outermost frame first."""
    only_waited: bool = False
    """The rank was waiting for other ranks."""
    location: Location | None = None


class StallLine(Struct, array_like=True, gc=False):
    """A line that has a part of a stall's time."""

    where: str
    function: str
    """The key that a stall of this line has in `MonitorRecord.stalls`."""
    extra_us: float


class Stall(Struct):
    """All slow steps that were blamed on one function."""

    where: str | None
    """For garbage collection and torch.compile, this is the line that set it off, if that is known."""
    stack: list[str]
    count: int = 0
    extra_us: float = 0.0
    """What these steps took beyond the usual, all together."""
    steps: list[int] = []
    """The numbers of the latest ones."""
    location: Location | None = None
    lines: list[StallLine] = []
    """The lines with most of `extra_us`, largest first."""


class Cycle(Struct, kw_only=True):
    """The work between bursts of steps that runs the model and is not known to be evaluation, such as rollouts."""

    count: _Count = 0
    """The steps that have such work."""
    total_us: float = 0.0
    passes: _Count = 0
    """The forward passes or batches in all of it."""
    steps: list[int] = []
    """The numbers of the latest ones."""
    captured_steps: list[int] = []
    """Those that a capture may hold."""
    function: str | None = None
    """The function that the loop calls for it, such as `ppo.py in collect`. None if the loop itself does the work."""
    where: str | None = None
    """Its costliest line."""
    location: Location | None = None
    line_share: float | None = None
    """That line's share of the work. None where the line only calls the library that runs the loop."""
    samples: _Count = 0


class Slowdown(Struct):
    """A lasting rise in the length of steps."""

    step: int
    at: float
    before_us: float
    """The length of a step before the rise."""
    after_us: float
    where: str | None = None
    """The line whose time grew most."""
    grew_us: float = 0.0
    """How much that line's time in a step grew."""
    only_waited: bool = False
    """The rank was waiting for other ranks."""
    ended_step: int | None = None
    """The step at which it was over, if it is."""
    location: Location | None = None


class Call(Struct, array_like=True):
    """One call of a collective, or one send or receive."""

    at: float
    group: str
    """An id of its process group that is the same on all of the group's ranks."""
    label: str
    """The group's name for people."""
    members: str
    """The group's global ranks, such as `0-3`. For a send or a receive, they are its two ends."""
    number: int
    """Its number among the group's collectives, or 0 for a send or a receive."""
    operation: str
    sizes: str
    is_pending: bool
    has_started: bool = False
    """It has started on the GPU. NCCL only records that with TORCH_NCCL_ENABLE_TIMING=1."""


class Hang(Struct):
    """A step that did not end for a long time."""

    step: int
    where: str
    file: str
    """The name of the file beside the record that has the stacks of all threads, if one was written."""
    began_at: float = 0.0
    noticed_at: float = 0.0
    """This and `began_at` are 0 where the times of the hang are not known."""
    ended_at: float | None = None
    """None while the hang lasts."""
    stack: list[str] = []
    state: HangState = "own"
    """The rank is in its `own` code, waiting for `peers`, in `native` code that holds the GIL, `suspended`, `idle`
    until a request comes, or `listening` for another rank to pass one on."""
    calls: list[Call] = []
    """For each process group, its first pending call and its last call."""
    stack_age_seconds: float | None = None
    """If no stack could be read in the hang, `stack` is the last sample, which was this old when it was noticed."""
    location: Location | None = None
    is_at_rendezvous: bool = False
    """The rank is making a process group, and waits for the other ranks to come."""


class Standstill(Struct, kw_only=True):
    """A rank that has stayed at one place without progress, for far longer than it usually does."""

    began_at: float
    where: str | None = None
    """None if native code holds the GIL, so that no stack could be read."""
    location: Location | None = None
    is_busy: bool = False
    """Its thread runs. That may be a long computation or an endless one."""
    may_wait_for_peers: bool = False
    waits_for_job: bool = False
    """It waits on a queue, a lock or the like, and so for another thread or process that may stand still too."""


class RecentStep(Struct, array_like=True, gc=False):
    """One of the latest steps, or one that led up to an incident."""

    step: int
    at: float
    duration_us: float
    timers: dict[str, float]
    """The step's microseconds in each timer, under the names in `MonitorRecord.timers`."""
    where: str | None


class Incident(Struct):
    """The steps that led up to a slow step, a hang, an exception or SIGTERM."""

    reason: str
    step: int
    steps: list[RecentStep]
    calls: list[Call] = []


class SampledPlace(Struct, array_like=True, gc=False):
    """A place in the code at which stack samples have found the thread that steps."""

    where: str
    function: str
    callers: list[str]
    step_us: float
    """Its mean time in one step."""
    samples: int
    location: Location | None = None


class Arrivals(Struct):
    """When a rank reached which collective, in some usual steps. Analysis sets the ranks' arrivals side by side."""

    steps: list[int]
    began_us: list[int]
    """When each step began, in microseconds of Unix time."""
    duration_us: list[float]
    timers: dict[str, list[float]]
    """Each step's time in the timers of `MonitorRecord.timers`, and in some more.

    `waits` is the time in waits for collectives that Python made.

    On a GPU, `kernels` is the passes and the optimizer's step. `own/PART/EDGES` are the stretches without a
    collective, where PART is `passes`, `optimizer` or `between`, and EDGES numbers the two edges of a kind of stretch.
    `busy/PART/EDGES` is the same where the GPU set the pace. `host_late` is how long the GPU had to wait for the
    host in `own/between`, and `before_call` the same before a collective there.
    """
    groups: list[tuple[str, str]]
    """The name and the members of each process group."""
    calls: bytes
    """Rows of CALL_COLUMNS, as little-endian 32-bit integers."""
    places: list[SampledPlace]
    starved_share: float = 0.0
    """The part of the time in which the thread was ready to run but had no core."""
    on_device: bool = False
    """The job runs on a GPU."""
    optimizer_size: _Count = 0
    """How many weights the optimizer updates on this rank."""

    def __post_init__(self) -> None:
        lists_by_step: list[Sized] = [self.began_us, self.duration_us, *self.timers.values()]
        lengths_differ = any(len(values) != len(self.steps) for values in lists_by_step)
        if lengths_differ or len(self.calls) % _BYTES_PER_CALL:
            raise ValueError("its lists of steps differ in length")


class RequestGroup(Struct, gc=False):
    """The slow requests of a server, or its usual ones. Each figure is a sum over them."""

    count: _Count = 0
    total_us: float = 0.0
    gc_us: float = 0.0
    """The time in Python's garbage collector, on any thread."""
    in_flight: float = 0.0
    """How many requests ran at once during each, on average and with itself."""
    samples: _Count = 0
    measured_inputs: _Count = 0
    """The requests whose input is in `input_size`."""
    input_size: float = 0.0
    """The values in the first tensor that the model was given."""


class RequestLine(Struct):
    """A line at which stack samples have found requests, either at work or in one kind of wait."""

    where: str
    function: str
    location: Location | None
    callers: list[str]
    waits_for: WaitKind | None
    is_beside: bool = False
    """Another thread was at this line while a request was sampled."""
    slow_samples: _Count = 0
    usual_samples: _Count = 0


class Requests(Struct):
    """The requests of a server, without the first ones and those of a capture."""

    scope: RequestScope
    latency: Histogram = field(default_factory=Histogram)
    steps: _Count = 0
    """The steps that have ended in them."""
    elapsed_us: float = 0.0
    """The time from the start of the first to the end of the last."""
    busy_us: float = 0.0
    """The time in which any request was running, whether it counts or not."""
    usual: RequestGroup = field(default_factory=RequestGroup)
    slow: RequestGroup = field(default_factory=RequestGroup)
    """This and `usual` lack the requests of the last seconds, whose samples are still to come."""
    lines: list[RequestLine] = []
    slowdown: Slowdown | None = None
    """A rise in latency that lasts, and that the load does not explain."""
    counted_until_step: _Count = 0


class MonitorRecord(Struct, kw_only=True):
    """All that the monitor has kept of one rank in one run."""

    format_version: int = FORMAT_VERSION
    run: str
    rank: Rank
    host: str
    samples_per_step: float | None = None
    timers: dict[str, Histogram] = {}
    """The time that a step has in `step`, `data`, `forward`, `backward`, `optimizer`, `gc`, `checkpoint`, `validation`
    and `span/NAME`."""
    stretches: list[Stretch] = []
    slow_step_count: int = 0
    slow_steps: list[SlowStep] = []
    """The slow steps whose details were kept. `slow_step_count` can be higher."""
    hangs: list[Hang] = []
    captures: list[tuple[int, int]] = []
    """The step at which each of the latest captures started, and the step at which it ended."""
    capture_sources: dict[int, str] = {}
    """For each capture, by its first step, what asked for it."""
    peak_host_bytes: int = 0
    peak_device_bytes: int | None = None
    world_size: Rank = 0
    step: _Count = 0
    """The step that the rank was in when the record was written."""
    began_at: float = 0.0
    written_at: float = 0.0
    ended: str | None = None
    """Why the rank stopped, in words, once that is known."""
    ending: Ending | None = None
    failure: Failure | None = None
    spent: TimeSpent | None = None
    flush_seconds: float = 10.0
    """How often the record is brought up to date."""
    was_killed: bool = False
    """The rank died without running its exit handlers."""
    got_sigterm: bool = False
    """SIGTERM ended the rank. A launcher sends that to all other ranks once one has failed."""
    has_lost_a_peer: bool = False
    """The rank stopped on an error which says that another rank is gone."""
    interlude_steps: dict[str, list[int]] = {}
    """The numbers of the latest steps with a checkpoint, and of those with validation."""
    busy_us: float = 0.0
    """The wall time of the counted steps. With several threads that step, it is less than their sum."""
    stalls: dict[str, Stall] = {}
    """The slow steps by the function that was blamed, or under `GC_STALL` or `COMPILE_STALL`."""
    slowdowns: list[Slowdown] = []
    recent: list[RecentStep] = []
    incidents: list[Incident] = []
    arrivals: list[Arrivals] = []
    memory: MemoryHistory | None = None
    gpu: GpuHealth | None = None
    core_use: CoreUse | None = None
    has_data_loader: bool | None = None
    """False where the `data` timer is only the time in `timed()`."""
    compiled: CompileHistory | None = None
    counted_until_step: _Count = 0
    """The step at which a watcher that is started again goes on counting."""
    requests: Requests | None = None
    """None unless the rank is a server."""
    stack_times: StackTimes | None = None
    """The time in each stack over the whole run, for its costliest lines."""
    cycle: Cycle | None = None
    interlude_us: float = 0.0
    """The time of all steps in validation, checkpoints, the first batches of epochs and the work of `cycle`."""
    counted_interlude_us: float = 0.0
    """The part of that which is in the timer `step`."""
    standstill: Standstill | None = None
    """Set while the rank stands still, and if it was killed or failed while it did."""
    step_on: StepFound | None = None
    """What `profiler run` has taken for a step. It is None where the script calls step() itself."""


_DECODER = msgspec.json.Decoder(MonitorRecord)


def read_monitor_record(path: str) -> MonitorRecord:
    """Read a record of any version up to ours. Raises ProfilerError if it is damaged, or from a later release."""
    try:
        stored = read_bytes(path, _MAX_RECORD_BYTES)
        record = _DECODER.decode(stored)
        if record.format_version == 1:
            # That module imports this one.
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
