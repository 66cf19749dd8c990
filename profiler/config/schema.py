"""The config keys, their defaults and their ranges.

Users' checkpoints can hold these classes as pickles, so the classes keep their names and their module, and the fields
keep their order. The annotations say how `values.py` converts and checks each value.
"""

import os
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from msgspec import Meta

from profiler.common.ranks import ALL_RANKS
from profiler.common.urls import is_url
from profiler.config.values import FolderPath, Ranks

_DEFAULT_CONTROL_FOLDER = "./profiling/control"

Level = Literal["level0", "level1", "level2"]
AicMetrics = Literal[
    "PipeUtilization",
    "ArithmeticUtilization",
    "Memory",
    "MemoryL0",
    "MemoryUB",
    "ResourceConflictRatio",
    "L2Cache",
    "MemoryAccess",
    "AiCoreNone",
]
Count = Annotated[int, Meta(ge=0)]
PositiveCount = Annotated[int, Meta(ge=1)]
PositiveNumber = Annotated[float, Meta(gt=0)]


@dataclass(frozen=True)
class StaticParam:
    """What is recorded, and when. In dynamic mode these are the defaults for each request."""

    level: Level = "level1"
    """level0: operators and device activity. level1: adds shapes. level2: adds memory, stacks and device syncs."""
    with_cpu: bool = True
    """Record host activity."""
    record_shapes: bool | None = None
    """Record input shapes. None leaves it to the level."""
    with_memory: bool | None = None
    """Record allocations. None leaves it to the level."""
    with_stack: bool | None = None
    """Record Python calls. None leaves it to the level."""
    save_path: FolderPath = "./profiling"
    """The folder or fsspec URL that all output goes below."""
    start_step: Count = 10
    """The first recorded step."""
    end_step: Count = 11
    """The first step that is no longer recorded."""
    warmup_steps: Count = 1
    """Steps taken before start_step, as far as there is room."""
    every: PositiveCount | None = None
    """Repeat the window every N steps."""
    repeat: PositiveCount | None = None
    """At most this many windows."""
    data_simplification: bool = True
    """False also keeps the raw export."""
    aic_metrics_type: AicMetrics = "PipeUtilization"
    """The counter set on Ascend. Elsewhere ArithmeticUtilization turns shapes on, for FLOP/s."""
    analyse_flag: bool = True
    """Analyse each capture and write its report."""

    @property
    def shapes(self) -> bool:
        """Whether input shapes are recorded, by their own key or else by the level and the counter set."""
        if self.record_shapes is not None:
            return self.record_shapes
        return self.level != "level0" or self.aic_metrics_type == "ArithmeticUtilization"

    @property
    def memory(self) -> bool:
        """Whether allocations are recorded, by their own key or else by the level."""
        return self.level == "level2" if self.with_memory is None else self.with_memory

    @property
    def stacks(self) -> bool:
        """Whether Python calls are recorded, by their own key or else by the level."""
        return self.level == "level2" if self.with_stack is None else self.with_stack


@dataclass(frozen=True)
class DynamicParam:
    """How a running job takes requests."""

    config_path: FolderPath = _DEFAULT_CONTROL_FOLDER
    """The control folder, shared by all ranks. A config that leaves it out gets `control` below a local save_path."""
    signal: Literal["SIGUSR1", "SIGUSR2"] | None = None
    """A signal that asks for a capture."""
    max_steps: PositiveCount = 100
    """Requests for more steps are refused."""


@dataclass(frozen=True)
class MonitorParam:
    """The always-on monitor."""

    enable: bool = False
    """Run the monitor, on every rank."""
    ignore_steps: Count = 10
    """The first steps never count as slow."""
    slow_factor: Annotated[float, Meta(gt=1)] = 2.0
    """A step is slow when it takes this many times the recent median."""
    slowdown_factor: Annotated[float, Meta(gt=1)] = 1.3
    """A slowdown is lasting when `slowdown_steps` steps take this many times the earlier median."""
    slowdown_steps: Annotated[int, Meta(ge=5)] = 20
    """How many steps make a slowdown lasting."""
    max_captures: Count = 3
    """The job's budget of automatic captures."""
    cooldown_seconds: Annotated[float, Meta(ge=0)] = 600.0
    """The least time between two automatic captures."""
    hang_seconds: PositiveNumber = 300.0
    """No progress for this long is a hang. Left at its default, it is at most half of the process groups' timeout."""
    flush_seconds: PositiveNumber = 10.0
    """How often figures are written."""
    samples_per_step: PositiveNumber | None = None
    """Samples or tokens in one step on one rank, for throughput."""


@dataclass(frozen=True)
class MemoryProfile:
    """Allocator snapshots. Here step 0 is set-up and step 1 the first iteration."""

    enable: bool = False
    """Record the allocator's history."""
    start_step: Count = 0
    """The first recorded step."""
    end_step: Count = 2
    """The snapshot is written when this step would begin."""
    save_path: FolderPath = "./memory_snapshot"
    """The local folder for snapshots."""
    dump_ranks: Ranks = (0,)
    """Global ranks that record."""
    stacks: Literal["python", "all"] = "all"
    """`all` adds C++ frames."""
    max_entries: PositiveCount | None = None
    """Keep only this many allocator events."""
    mem_info: bool = False
    """Log each step's peak allocated and reserved memory."""


@dataclass(frozen=True)
class ProfilerConfig:
    """The `profile` block."""

    enable: bool = True
    """False turns captures and the monitor off."""
    profile_type: Literal["static", "dynamic"] = "static"
    """Capture on a schedule, or on request."""
    ranks: Ranks = ALL_RANKS
    """Global ranks that capture. -1 is all."""
    static_param: StaticParam = field(default_factory=StaticParam)
    dynamic_param: DynamicParam = field(default_factory=DynamicParam)
    monitor: MonitorParam = field(default_factory=MonitorParam)
    engine: Literal["auto", "torch", "npu", "nsight"] = "auto"
    """What records. `auto` is torch_npu's profiler on Ascend, and torch's elsewhere."""
    strict: bool = False
    """Raise ProfilerError on a fault of profiling, instead of logging it."""
    stop_timeout: PositiveNumber = 120.0
    """Seconds that stop() waits for traces to be published."""
    keep_last: PositiveCount | None = None
    """Keep only this job's last N captures."""
    max_backlog_mb: PositiveNumber = 4096.0
    """Captures are skipped while a rank has this much raw export waiting for the worker."""
    staging_path: FolderPath | None = None
    """The local folder for output that has yet to reach save_path. None is one in the temporary folder."""
    memory_profile: MemoryProfile = field(default_factory=MemoryProfile)
    """In a file this block stands beside `profile`."""
    max_window_mb: PositiveNumber | None = None
    """A window ends early before it and its stop take this much memory. None draws it from what is left."""
    max_window_seconds: PositiveNumber | None = None
    """A window ends early after this long. None is ten minutes, or the process groups' shortest timeout if longer."""
    max_pause_seconds: PositiveNumber | None = None
    """A window ends early before its stop would take this long. None is a third of the groups' shortest timeout."""
    background_export: bool | None = None
    """Export while the job goes on, where this build of torch allows. None does so unless a device is recorded."""

    def __post_init__(self) -> None:
        # Only the default object itself counts as left out. A folder that is written out stays, even the same one.
        if isinstance(self.dynamic_param, DynamicParam) and self.dynamic_param.config_path is _DEFAULT_CONTROL_FOLDER:
            # The class is frozen, so the field is set through the instance's dict.
            vars(self)["dynamic_param"] = replace(self.dynamic_param, config_path=default_control_folder(self))


def default_control_folder(config: ProfilerConfig) -> str:
    """Return the control folder for a config that names none: `control` below its save_path, if that is local."""
    # A config that was built by hand has not been checked yet, and may hold anything.
    save_path = getattr(config.static_param, "save_path", None)
    if not isinstance(save_path, str | os.PathLike) or is_url(str(save_path)):
        return _DEFAULT_CONTROL_FOLDER
    folder = os.path.join(str(save_path), "control")
    if folder == _DEFAULT_CONTROL_FOLDER:
        # The very same object is returned, so that it still counts as left out in a copy of the config.
        return _DEFAULT_CONTROL_FOLDER
    return folder
