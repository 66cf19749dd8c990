"""What a job and its watcher tell each other.

The job writes notes in the journal, and gets messages on a socket. Each is stored as its class's name and then its
fields in order, so those names and that order are part of the journal's format. A time named `at` is in nanoseconds on
the monotonic clock.
"""

import functools
from typing import Literal

from msgspec import Struct, field

from profiler.common.stacks import Location, Stack
from profiler.config.schema import DynamicParam, MonitorParam, StaticParam
from profiler.records.attempt import Ending, Failure, Launch, Spent
from profiler.records.capture_notes import Samples
from profiler.records.compile_history import CompileHistory
from profiler.records.control import Outcome, Plan, StatusState
from profiler.records.memory import HeldMemory
from profiler.records.monitor_record import Call
from profiler.records.stack_times import StackTimes
from profiler.records.step_on import StepFound

# These are reasons why a job has ended, as `Ended` and the monitor's record have them.
STOP_WAS_CALLED = "stop() was called"
GOT_SIGTERM = "the job got SIGTERM"
ENDED_BY_THE_JOB = "the job no longer needed this process"
# NCCL ends a job at its timeout, so by default a hang is reported after this share of that time.
_HANG_SHARE_OF_TIMEOUT = 0.5


class JobDescription(Struct, kw_only=True):
    """One rank at its start(). Paths are absolute, and hold no credentials."""

    run: str
    rank: int
    world_size: int
    host: str
    process: int
    thread: int
    """Python's id of the thread that called start()."""
    first_step: int
    began_ns: int
    unix_offset_ns: int
    """Added to a monotonic time, it gives Unix time as the host's clock stood at start()."""
    seconds_without_a_core: float = 0.0
    """How long that thread had had to wait for a core until then."""
    native_thread: int = 0
    """The kernel's id of that thread."""
    launch: Launch = field(default_factory=Launch)
    before_start: list[Spent] = []
    """Where the time from the start of the process until start() has gone."""
    is_dynamic: bool
    ranks: tuple[int, ...]
    """The ranks that the config selects for captures."""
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
        """The static schedule, if the job has one."""
        return None if self.is_dynamic else self.static_param

    def hang_seconds(self, group_timeout: float | None) -> float:
        """Return after how long without progress the job is hung. A value that the user has set always holds."""
        seconds = self.monitor.hang_seconds
        if group_timeout and seconds == MonitorParam.hang_seconds:
            return min(seconds, _HANG_SHARE_OF_TIMEOUT * group_timeout)
        return seconds

    def unix_seconds(self, monotonic_ns: float) -> float:
        return (monotonic_ns + self.unix_offset_ns) / 1e9


class _Tagged(Struct, tag=True, array_like=True):
    """The base of all notes and messages."""


class StackSample(_Tagged, dict=True):
    """A sample of the thread that steps, or of the DataLoader worker or the thread that holds it up."""

    step: int
    at: int
    weight_ns: int
    """How much time it stands for."""
    in_step_ns: int
    """The part of `weight_ns` that lies in this step."""
    frames: list[tuple[str, int | None, str]]
    """The stack as `pack` returns it, since the fields' names would fill the journal."""
    waits_for_loader: bool

    @functools.cached_property
    def stack(self) -> Stack:
        """The stack, which is empty if the thread has ended."""
        return [Location(*frame) for frame in self.frames]


class LineSamples(_Tagged):
    """About a second's samples of the job's threads, for its costliest lines."""

    at: int
    """When the batch began. Its samples' `after_ns` count from here."""
    samples: Samples


class Namesakes(_Tagged):
    """The user's files that share their name with another."""

    files: list[str]


class DeviceMemory(_Tagged):
    """The memory of the rank's GPU."""

    allocated_bytes: int | None
    spare_bytes: int | None
    reserved_bytes: int | None = None
    peak_bytes: int | None = None


class DeviceIdentity(_Tagged):
    """Which GPU the rank uses, by the id under which NVML knows it."""

    uuid: str


class OptimizerSize(_Tagged):
    """How many weights the optimizer updates on this rank."""

    weights: int


class GroupTimeout(_Tagged):
    """The shortest timeout of the job's process groups."""

    seconds: float


class HeldAtError(_Tagged):
    """What the job held when it ran out of memory."""

    held: list[HeldMemory]


class Compiled(_Tagged):
    """What torch.compile has done so far."""

    history: CompileHistory


class CaptureState(_Tagged):
    """What the rank's status says of its captures."""

    state: StatusState
    """What `profiler status` shows as `capture`."""
    outcomes: dict[int, Outcome]
    """What became of the latest plans, by their numbers."""
    last_error: str | None


class PlannedWindow(_Tagged):
    """A window that any rank will capture. It concerns all ranks, since the others will wait for that one."""

    warm_up_from: int
    start: int
    end: int
    source: str


class IgnoredStep(_Tagged):
    """A step that holds work such as validation, and so does not count as slow."""

    step: int


class StepsFound(_Tagged):
    """What `profiler run` takes for a step."""

    step_on: StepFound


class EarlierLines(_Tagged):
    """The samples from before `profiler run` began to count another kind of step."""

    stack_times: StackTimes


class LastStep(_Tagged):
    """The job has taken its last step. What follows, such as the wait for its traces, is no hang."""


class CaptureWanted(_Tagged):
    """A request for a capture that arose inside the rank."""

    source: str
    steps: int | None
    """None asks for as many as the static schedule has."""
    at_step: int
    """The step in which it arose."""
    is_for_memory: bool = False
    seconds: float | None = None
    """How long to capture, in place of `steps`."""


class Collectives(_Tagged):
    """The answer to the questions `collectives` and `standing`. Only the second is sure to say which have finished."""

    step: int
    at: int
    """When the reading began. Calls after that may be missing."""
    reading_ns: int
    """How long the reading held the job up."""
    native_thread: int
    recorded: list[list[Call]]
    """The calls in each of torch's flight recorders, oldest first. Their times are Unix times, which can jump."""
    has_lost_calls: list[bool]
    """For each recorder, whether earlier calls are missing."""
    messages: list[Call]
    """Sends and receives on gloo. Their times are monotonic, in seconds."""
    has_lost_messages: bool
    waits: list[tuple[int, int]]
    """The start and the end of each wait for a collective that Python made."""
    is_standing: bool = False
    """It answers the question `standing`."""


class AllStacks(_Tagged):
    """The answer to the question `stacks`."""

    sample: StackSample
    text: str
    """The stacks of all threads, for people to read."""


class Ended(_Tagged):
    """How the job has ended. `MonitorRecord` describes the fields. For a job that died, the watcher makes this."""

    reason: str
    at: int
    has_lost_a_peer: bool = False
    was_killed: bool = False
    ending: Ending = "finished"
    failure: Failure | None = None
    got_sigterm: bool = False
    wait_status: int | None = None
    """Of a job that died, the status as wait() gives it, if that is known."""


Note = (
    StackSample
    | LineSamples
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
    | StepsFound
    | EarlierLines
    | LastStep
    | CaptureWanted
    | Collectives
    | AllStacks
    | Ended
)


QuestionTopic = Literal["collectives", "standing", "stacks"]


class Question(_Tagged):
    """The watcher asks for something that only the job can read. The answer comes as a note."""

    about: QuestionTopic


class NewPlan(_Tagged):
    """A plan that has appeared in the control folder."""

    number: int
    plan: Plan


class News(_Tagged):
    """An event for `on_event`."""

    kind: Literal["slow_step", "slowdown", "hang", "memory_growth"]
    step: int
    message: str
    where: str | None


class LogLine(_Tagged):
    """A line for the job's own logger."""

    level: int
    text: str


class Fault(_Tagged):
    """An error in the watcher, which goes on."""

    message: str
    cause: str
    """Each cause is logged once."""


Message = Question | NewPlan | News | LogLine | Fault
