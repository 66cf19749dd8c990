"""What every detector draws on: the facts of each rank, their graph, and the job as it runs when it is not recorded.

`from_traces` builds a `StepModel` of a capture, and `from_journals` builds one of a monitored run. So a detector that
only uses the model works for both.

The code that words findings imports this module too, and starts faster without numpy. So numpy and the graph are only
imported for type checking, or where a model is made.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import TYPE_CHECKING, Literal

from msgspec import structs

from profiler.analysis import thresholds
from profiler.analysis.causes import COLUMN, COMPUTE, columns
from profiler.analysis.ids import Phase
from profiler.analysis.rank_summary import Collective, Place, RankSummary, Symptom
from profiler.records.capture_notes import CoreUse
from profiler.records.monitor_record import GpuHealth
from profiler.trace import classify

if TYPE_CHECKING:
    from profiler.analysis.model.graph import Floats, Graph, Replay, Scenario

PASSES: tuple[Phase, ...] = ("forward", "backward", "optimizer")

LoaderKind = Literal[
    "no_workers",
    "no_data_loader",
    "few_workers",
    "slow_sample",
    "epoch_start",
    "handing_over",
    "not_followed",
]
"""Why a rank waits for data. All but the first two are the values of `LoaderTrouble.kind`."""

_HOST_NOISE_US = 2000.0
"""The scheduler moves a host's times by a millisecond."""
_DEVICE_NOISE_US = 100.0
"""A GPU's clock is steady, so far shorter times count there."""
_STANDARD_ERRORS = 3
"""A time below the noise counts too if it stands this far above its own spread from step to step."""
_MAX_PROFILER_COST_US = 200.0
"""The profiler's own step() and its stack samples take up to this much of a recorded step."""
_MAX_UNMATCHED_SHARE = 0.25
"""With more of the communication unmatched across ranks, it may be waiting."""
_MIN_STEP_US = 1e-9
"""This stands in for a step of no length in a division."""


@dataclass(kw_only=True)
class RankFacts:
    """What detectors know of a rank beyond its times. Both a trace and a monitor's record give it."""

    number: int
    host: str | None
    on_device: bool
    """Whether the rank computes on a GPU or another accelerator."""
    places: dict[str, list[Place]]
    """By cause."""
    phases_us: dict[str, float]
    """The time of each of `PASSES` in one step."""
    starved_share: float
    """The share of the time in which the rank could have run, but had no core."""
    core_use: CoreUse | None
    loader: LoaderKind | None
    """None where it is not known."""
    workers: int | None = None
    """The number of DataLoader workers."""
    symptoms: dict[str, Symptom] = field(default_factory=dict)
    """By cause."""
    trace: RankSummary | None = None
    """None in a monitored run."""
    gpu: GpuHealth | None = None
    device_slowness: float | None = None
    """The time of its kernels over that of its peers' kernels, as the monitor measured it."""
    is_speed_from_optimizer: bool = False
    """Whether `device_slowness` was measured on the optimizer's step alone."""

    @property
    def has_busy_helper(self) -> bool:
        """Whether its longest wait is for a thread that never rests, and so sets the pace."""
        places = self.places.get("waiting")
        return bool(places and places[0].wait and places[0].wait.is_holder_always_busy)

    def places_of(self, *causes: str) -> list[Place]:
        """Return the places of these causes, merged into one for each function, and largest first."""
        places = [place for cause in causes for place in self.places.get(cause, ())]
        by_function: dict[str, Place] = {}
        for place in _largest_first(places):
            merged = by_function.get(place.function)
            if merged is None:
                by_function[place.function] = place
            else:
                by_function[place.function] = structs.replace(
                    merged, time_us=merged.time_us + place.time_us, samples=merged.samples + place.samples
                )
        return _largest_first(list(by_function.values()))

    def time_in_function(self, function: str, *causes: str) -> float:
        """Return the microseconds of one step that this function spends in these causes."""
        places = [place for cause in causes for place in self.places.get(cause, ())]
        return sum(place.time_us for place in places if place.function == function)

    def symptom(self, cause: str) -> Symptom:
        """Return what the trace shows of this cause, or an empty symptom."""
        return self.symptoms.get(cause, Symptom())


@dataclass(kw_only=True)
class StepModel:
    """The step of a job on all of its ranks. Arrays by rank are in the order of `ranks`, and hold microseconds."""

    ranks: list[RankFacts]
    graph: Graph
    replay: Replay
    job: Scenario
    """The job as it is, from which gains are measured."""
    is_whole: bool
    """Whether every rank of the job is there."""
    is_unrecorded: bool = False
    """Whether what recording added has been taken out of `job`."""
    has_doubtful_links: bool = False
    """Whether the groups of collectives had to be guessed, and some pairs of calls turned out to be wrong."""
    core_speed_noise: float = 0.0
    """The share of a step by which a rank may take longer for the same work, only because its core is slow."""

    def __post_init__(self) -> None:
        import numpy as np

        self.step_us = self.replay.step_us(self.job)
        self.times = self.graph.by_step(self.job.work)
        """The job's work by rank, step and column."""
        self.means = self.graph.for_one_step(self.job.work)
        """The work of its mean step by rank and column, without what recording added. `graph.means` has it with."""
        # Workers that keep a rank waiting deliver no faster when the rest of its step gets shorter.
        has_busy_workers = np.array([rank.loader in ("few_workers", "not_followed") for rank in self.ranks])
        waits_for_data = self.means[:, COLUMN["data_loading"]] >= thresholds.MIN_GAIN * self.step_us
        self.job = replace(self.job, loader_us=np.where(has_busy_workers & waits_for_data, self.step_us, 0.0))
        has_busy_helper = np.array([rank.has_busy_helper for rank in self.ranks])
        waits_for_helper = self.means[:, COLUMN["waiting"]] >= thresholds.MIN_GAIN * self.step_us
        self.job = replace(self.job, helper_us=np.where(has_busy_helper & waits_for_helper, self.step_us, 0.0))

    @property
    def on_device(self) -> bool:
        return self.ranks[0].on_device

    @cached_property
    def starved_share(self) -> float:
        """The median rank's share of time without a core."""
        return median(rank.starved_share for rank in self.ranks)

    @cached_property
    def may_be_waiting(self) -> bool:
        """Whether time in communication may be a wait for a rank that cannot be seen."""
        if not self.is_whole:
            return True
        calls: list[Collective] = []
        for rank in self.ranks:
            if rank.trace:
                calls += rank.trace.collectives
        total_us = sum(call.held_up_us for call in calls)
        unmatched_us = sum(call.held_up_us for call in calls if call.wait_us is None)
        return unmatched_us > _MAX_UNMATCHED_SHARE * total_us

    def mean(self, *causes: str) -> Floats:
        """Return each rank's time in these causes for one step."""
        return self.means[:, columns(*causes)].sum(1)

    def gain(self, scenario: Scenario) -> float:
        """Return by how many microseconds a step is shorter in the scenario, or 0 if it is not."""
        return max(self.step_us - self.replay.step_us(scenario), 0.0)

    def least_us(self, share: float, spread_us: float = math.inf) -> float:
        """Return the least time that counts: that share of the step, or more where noise could explain so much.

        `spread_us` is the standard error of the time that is being judged.
        """
        noise_us = _DEVICE_NOISE_US if self.on_device else _HOST_NOISE_US
        step_count = self.times.shape[1]
        if step_count >= thresholds.MIN_REPETITIONS:
            noise_us = min(noise_us, _MAX_PROFILER_COST_US + _STANDARD_ERRORS * spread_us)
        return max(share * self.step_us, noise_us)

    def share(self, time_us: float) -> float:
        """Return that time as a share of the step, which is at most 1."""
        return min(float(time_us) / max(self.step_us, _MIN_STEP_US), 1.0)

    def affected(self, times: Floats) -> list[int]:
        """Return the numbers of the ranks that have nearly as much of `times` as the worst rank."""
        is_affected = times >= thresholds.AFFECTED_SHARE * times.max()
        return [self.ranks[index].number for index in is_affected.nonzero()[0].tolist()]


def facts_of_trace(rank: RankSummary) -> RankFacts:
    """Return the facts of a rank from the summary of its trace."""
    return RankFacts(
        number=rank.number,
        host=rank.host,
        on_device=rank.device is not None,
        places=rank.places,
        phases_us={phase: rank.breakdown.of(phase) for phase in PASSES},
        starved_share=min(rank.starved_share or 0, 1),
        core_use=rank.core_use,
        loader=loader_kind(rank),
        workers=rank.loader.workers if rank.loader else None,
        symptoms=rank.symptoms,
        trace=rank,
    )


def loader_kind(rank: RankSummary) -> LoaderKind | None:
    """Return why the rank waits for data, or None if it does not wait or its trace does not say why."""
    if rank.loader:
        return rank.loader.kind
    data_wait = rank.symptoms.get("data_loading")
    if data_wait is None:
        return None
    if classify.is_loading_without_workers(data_wait.culprit):
        return "no_workers"
    if classify.is_data_loader(data_wait.culprit):
        return None
    return "no_data_loader"


def with_finer_causes(cause: str) -> tuple[str, ...]:
    """Return the cause itself, together with its finer causes if it is `compute`."""
    return COMPUTE if cause == "compute" else (cause,)


def _largest_first(places: list[Place]) -> list[Place]:
    return sorted(places, key=lambda place: -place.time_us)
