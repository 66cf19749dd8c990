"""What a job and its watcher tell each other. The job writes notes in the journal, and gets messages on a socket."""

import functools
from typing import Literal

from msgspec import Struct, field

from profiler.common.stacks import Location, Stack
from profiler.config.schema import DynamicParam, MonitorParam, StaticParam
from profiler.records.attempt import Ending, Failure, Launch, Spent
from profiler.records.compile_history import CompileHistory
from profiler.records.control import Outcome, Plan
from profiler.records.memory import HeldMemory
from profiler.records.monitor_record import Call

STOP_WAS_CALLED = "stop() was called"
GOT_SIGTERM = "the job got SIGTERM"


class JobDescription(Struct, kw_only=True):
    """One rank at its start(). Paths are absolute, and hold no credentials."""

    run: str
    rank: int
    world_size: int
    host: str
    process: int
    thread: int
    first_step: int
    began_ns: int
    unix_offset_ns: int
    """Added to a monotonic time, it gives Unix time as the host's clock stood at start()."""
    seconds_without_a_core: float = 0.0
    """How long that thread had had to wait for a core until then."""
    native_thread: int = 0
    launch: Launch = field(default_factory=Launch)
    before_start: list[Spent] = []
    is_dynamic: bool
    ranks: tuple[int, ...]
    static_param: StaticParam
    dynamic_param: DynamicParam
    monitor: MonitorParam
    monitor_folder: str
    monitor_destination: str | None = None
    """Where that folder must be copied to, if save_path is a URL."""
    request_file_at_start: str | None = None
    """The fingerprint of profiler_config.json, which asks for nothing as it was found."""

    @property
    def schedule(self) -> StaticParam | None:
        return None if self.is_dynamic else self.static_param

    def hang_seconds(self, group_timeout: float | None) -> float:
        """NCCL ends a job at its timeout, so by default a hang is reported well before that."""
        wanted = self.monitor.hang_seconds
        return min(wanted, group_timeout / 2) if group_timeout and wanted == MonitorParam.hang_seconds else wanted

    def unix_seconds(self, monotonic_ns: float) -> float:
        return (monotonic_ns + self.unix_offset_ns) / 1e9


class _Tagged(Struct, tag=True, array_like=True):
    pass


class StackSample(_Tagged, dict=True):
    """Of the thread that steps, or of the DataLoader worker or the thread that holds it up."""

    step: int
    at: int
    weight_ns: int
    """How much time it stands for."""
    in_step_ns: int
    """The same, without the part that belongs to earlier steps."""
    frames: list[tuple[str, int | None, str]]
    """The stack as `pack` returns it, since the fields' names would fill the journal."""
    waits_for_loader: bool

    @functools.cached_property
    def stack(self) -> Stack:
        return [Location(*frame) for frame in self.frames]


class Namesakes(_Tagged):
    """The user's files that share their name with another."""

    files: list[str]


class DeviceMemory(_Tagged):
    allocated_bytes: int | None
    spare_bytes: int | None
    reserved_bytes: int | None = None
    peak_bytes: int | None = None


class DeviceIdentity(_Tagged):
    uuid: str
    """As NVML knows it."""


class OptimizerSize(_Tagged):
    weights: int


class GroupTimeout(_Tagged):
    """The shortest of the process groups'."""

    seconds: float


class HeldAtError(_Tagged):
    """The job has run out of memory."""

    held: list[HeldMemory]


class Compiled(_Tagged):
    history: CompileHistory


class CaptureState(_Tagged):
    state: str
    """What `profiler status` shows as `capture`."""
    outcomes: dict[int, Outcome]
    last_error: str | None


class PlannedWindow(_Tagged):
    """Of any rank, since the others will wait for it."""

    warm_up_from: int
    start: int
    end: int
    source: str


class IgnoredStep(_Tagged):
    """It holds work such as validation, and is not slow."""

    step: int


class LastStep(_Tagged):
    """What follows, such as the wait for its traces, is no hang."""


class CaptureWanted(_Tagged):
    source: str
    steps: int | None
    at_step: int
    is_for_memory: bool = False


class Collectives(_Tagged):
    """The answer to the questions `collectives` and `standing`. Only the second is sure to say which have finished."""

    step: int
    at: int
    """When the reading began. Calls after that may be missing."""
    reading_ns: int
    """How long the reading held the job up."""
    native_thread: int
    recorded: list[list[Call]]
    """From each of torch's flight recorders, oldest first. Their times are on the wall clock, which can be set."""
    has_lost_calls: list[bool]
    messages: list[Call]
    """Sends and receives on gloo. Their times are monotonic, in seconds."""
    has_lost_messages: bool
    waits: list[tuple[int, int]]
    """The start and the end of each wait for a collective that Python made."""
    is_standing: bool = False


class AllStacks(_Tagged):
    """The answer to the question `stacks`."""

    sample: StackSample
    text: str


class Ended(_Tagged):
    reason: str
    at: int
    has_lost_a_peer: bool = False
    was_killed: bool = False
    ending: Ending = "finished"
    failure: Failure | None = None


Note = (
    StackSample
    | Namesakes
    | DeviceMemory
    | DeviceIdentity
    | OptimizerSize
    | GroupTimeout
    | HeldAtError
    | Compiled
    | CaptureState
    | PlannedWindow
    | IgnoredStep
    | LastStep
    | CaptureWanted
    | Collectives
    | AllStacks
    | Ended
)


class Question(_Tagged):
    about: Literal["collectives", "standing", "stacks"]


class NewPlan(_Tagged):
    number: int
    plan: Plan


class News(_Tagged):
    """An event for `on_event`."""

    kind: Literal["slow_step", "slowdown", "hang", "memory_growth"]
    step: int
    message: str
    where: str | None


class LogLine(_Tagged):
    level: int
    text: str


class Fault(_Tagged):
    message: str
    cause: str
    """Each cause is logged once."""


Message = Question | NewPlan | News | LogLine | Fault
