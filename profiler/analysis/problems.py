"""What detectors find, as typed data. report/wording makes the sentences, and nothing reads those."""

from dataclasses import dataclass, field

from profiler.analysis.model.step_model import RankFacts
from profiler.analysis.rank_summary import Collective, Decoding, Memory, MemoryBudget, Place
from profiler.records.attempt import Shortage, Spent
from profiler.records.compile_history import CompiledFunction, GraphBreak
from profiler.records.memory import Growth, MemoryHistory
from profiler.records.monitor_record import Slowdown, Throttle


@dataclass(frozen=True)
class Gain:
    likely_us: float = 0.0
    low_us: float = 0.0
    high_us: float = 0.0
    with_others_us: float = 0.0
    """What the fix saves once all others are made. It is more where another problem hides this one."""
    is_additional: bool = False
    """An earlier fix saves some of the same time, which is left out here."""


@dataclass(kw_only=True)
class Problem:
    id: str
    ranks: list[int]
    share: float
    """The part of the step in which it occurs."""
    time_us: float = 0.0
    """That part of a step, on the worst rank."""
    place: Place | None = None
    cause: str | None = None
    fix: str | None = None
    gain: Gain = Gain()
    explains: "Lateness | None" = None
    alternative: tuple[str, Gain] | None = None
    """Another fix, in place of `fix`."""
    during: str | None = None


@dataclass(kw_only=True)
class Cost(Problem):
    """Time in one cause."""

    worst: RankFacts
    column: str
    """The finer cause that has most of it."""
    is_whole_cause: bool = True
    other_places: list[Place] = field(default_factory=list)
    workers: int | None = None
    """How many DataLoader workers are advised."""
    lacks_cores: bool = False
    """More DataLoader workers would have none to run on."""


@dataclass(kw_only=True)
class Waste(Cost):
    """Computation that could be less or faster."""


@dataclass(kw_only=True)
class SmallBatch(Problem):
    decoding: Decoding
    bandwidth: float | None


@dataclass(kw_only=True)
class EagerFallBack(Problem):
    function: CompiledFunction


@dataclass(kw_only=True)
class GraphBreaks(Problem):
    breaks: list[GraphBreak]


@dataclass(kw_only=True)
class Lateness(Problem):
    worst: RankFacts
    explained_by: Cost | None = field(default=None, repr=False, compare=False)


@dataclass(kw_only=True)
class Straggler(Lateness):
    is_slow_device: bool = False
    throttle: Throttle | None = None
    is_shared: bool = False
    """Its GPU has more processes than the others'."""
    usual_clock_mhz: int | None = None
    own_us: float
    usual_us: float
    """Its time in the cause, and that of the ranks that are on time."""
    late_steps: list[int]
    step_count: int
    longest_us: float
    late_start_us: float = 0.0
    """How long after the first rank it begins its step, if that is why it is late."""
    is_stage: bool = False
    is_hidden: bool = False
    """Nobody waits for it yet, since the other ranks have extra work of their own."""
    hosts: list[str] = field(default_factory=list)
    """Its hosts, if the job has others."""
    slowest_operator: tuple[str, float] | None = None
    """The one that differs most from the other ranks', and by how much."""


@dataclass(kw_only=True)
class Imbalance(Lateness):
    late_in_turn: list[int]
    """The last rank in each step."""
    has_uneven_stages: bool = False


@dataclass(kw_only=True)
class Communication(Problem):
    worst: RankFacts
    kind: str
    costliest: Collective | None
    calls_per_step: float
    may_be_waiting: bool


@dataclass(kw_only=True)
class SlowLink(Problem):
    kind: str
    bytes: int
    own_us: float
    usual_us: float


@dataclass(kw_only=True)
class Bubble(Problem):
    pass


@dataclass(kw_only=True)
class CrowdedCores(Problem):
    worst: RankFacts


@dataclass(kw_only=True)
class StepGrowth(Problem):
    """Memory that grows in every step of a capture."""

    bytes: int
    growing: list[tuple[int, Memory]]
    """With its rank, fastest first."""


@dataclass(kw_only=True)
class MemoryAtPeak:
    """One device in an allocator's snapshot, at its peak or when it ran out."""

    memory: Memory
    budget: MemoryBudget
    allocated: int
    reserved: int
    failed_bytes: int | None
    failed_at: str | None
    is_fragmented: bool
    allocated_at_end: int
    reserved_at_end: int
    entries: int


@dataclass(kw_only=True)
class RunGrowth(Problem):
    """Memory that grows all through a monitored run."""

    growth: Growth
    """On the rank that runs out first."""
    seconds_left: float | None


@dataclass(kw_only=True)
class RanOut(Problem):
    shortage: Shortage | None
    """None where the rank itself was killed."""
    memory: MemoryHistory
    is_by_kernel: bool
    is_fragmented: bool


@dataclass(kw_only=True)
class Stalls(Problem):
    """Slow steps at one place, or a trainer's checkpoints or validations."""

    count: int
    total_us: float
    steps: list[int]
    """The latest."""
    restarts_workers: bool = False
    function: CompiledFunction | None = None
    """The one that is compiled again, if that is the cause."""


@dataclass(kw_only=True)
class LastingSlowdown(Problem):
    slowdown: Slowdown
    capture: str | None
    """The name of the one that it set off."""


@dataclass(kw_only=True)
class SlowStart(Problem):
    """Its share is of the whole job. So is that of the next."""

    seconds: float
    parts: list[Spent]
    """The one that the fix is for comes first."""
    attempts: int


@dataclass(kw_only=True)
class LostWork(Problem):
    failures: int
    steps: int
    lost_seconds: float
    down_seconds: float
    seconds_between_failures: float
    checkpoint_seconds: float | None
    present_interval: float | None
    best_interval: float | None


@dataclass
class Answer:
    problems: list[Problem]
    """By gain. What explains a late rank follows it."""
    best_step_us: float
    doubted: list[Straggler]
    """Late, but by no more than a core's speed varies."""
