"""
What every detector draws on: the ranks, their graph, and the job as it runs unrecorded.

What detectors know of a rank beyond its times. A trace and a monitor's record both give it.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median

import numpy as np
from msgspec import structs

from profiler.analysis import thresholds
from profiler.analysis.causes import COLUMN, COMPUTE, columns
from profiler.analysis.model.graph import Floats, Graph, Replay, Scenario
from profiler.analysis.rank_summary import Place, RankSummary, Symptom
from profiler.records.manifest import CoreUse
from profiler.records.monitor_record import GpuHealth
from profiler.trace import classify

PASSES = ("forward", "backward", "optimizer")


@dataclass(kw_only=True)
class RankFacts:
    number: int
    host: str | None
    on_device: bool
    places: dict[str, list[Place]]
    """By cause."""
    phases_us: dict[str, float]
    starved_share: float
    core_use: CoreUse | None
    loader: str | None
    """`no_workers`, `no_data_loader`, a `LoaderTrouble.kind`, or None where it is not known."""
    workers: int | None = None
    symptoms: dict[str, Symptom] = field(default_factory=dict)
    trace: RankSummary | None = None
    gpu: GpuHealth | None = None
    device_slowness: float | None = None
    """From the monitor: its kernels' time over its peers'."""
    is_speed_from_optimizer: bool = False

    def places_of(self, *causes: str) -> list[Place]:
        """Largest first, with one for each function."""
        joined: dict[str, Place] = {}
        every = [place for cause in causes for place in self.places.get(cause, ())]
        for place in sorted(every, key=lambda place: -place.time_us):
            if first := joined.get(place.function):
                place = structs.replace(
                    first, time_us=first.time_us + place.time_us, samples=first.samples + place.samples
                )
            joined[place.function] = place
        return sorted(joined.values(), key=lambda place: -place.time_us)

    def time_at(self, function: str, *causes: str) -> float:
        return sum(one.time_us for cause in causes for one in self.places.get(cause, ()) if one.function == function)

    def symptom(self, cause: str) -> Symptom:
        return self.symptoms.get(cause, Symptom())


def facts_of_trace(rank: RankSummary) -> RankFacts:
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


def with_parts(cause: str) -> tuple[str, ...]:
    return COMPUTE if cause == "compute" else (cause,)


def loader_kind(rank: RankSummary) -> str | None:
    waits = rank.symptoms.get("data_loading")
    if rank.loader or waits is None:
        return rank.loader.kind if rank.loader else None
    if classify.is_loading_without_workers(waits.culprit):
        return "no_workers"
    return None if classify.is_data_loader(waits.culprit) else "no_data_loader"


@dataclass(kw_only=True)
class StepModel:
    ranks: list[RankFacts]
    graph: Graph
    replay: Replay
    job: Scenario
    """What gains are measured from."""
    is_whole: bool
    """Every rank of the job is there."""
    is_unrecorded: bool = False
    """What recording added has been taken out of `job`."""
    has_doubtful_links: bool = False
    core_speed_noise: float = 0.0
    """How much of a step a rank may take longer for the same work, only because its core is slower for a while."""

    def __post_init__(self) -> None:
        self.step_us = self.replay.step_us(self.job)
        self.times = self.graph.by_step(self.job.work)
        """By rank, step and column."""
        self.means = self.graph.for_one_step(self.job.work)
        """By rank and column."""
        # Workers that keep a rank waiting deliver no faster when the rest of its step gets shorter.
        has_workers = np.array([rank.loader in ("few_workers", "not_followed") for rank in self.ranks])
        waits = self.means[:, COLUMN["data_loading"]] >= thresholds.MIN_GAIN * self.step_us
        self.job = replace(self.job, loader_us=self.step_us * (has_workers & waits))

    @property
    def on_device(self) -> bool:
        return self.ranks[0].on_device

    @cached_property
    def starved_share(self) -> float:
        return median(rank.starved_share for rank in self.ranks)

    def mean(self, *causes: str) -> Floats:
        """For each rank, its time in these causes for one step."""
        return self.means[:, columns(*causes)].sum(1)

    def gain(self, scenario: Scenario) -> float:
        return max(self.step_us - self.replay.step_us(scenario), 0.0)

    def least_us(self, share: float, spread_us: float = math.inf) -> float:
        """That share of the step, or more where noise could explain it. `spread_us` is a time's standard error."""
        noise = thresholds.DEVICE_NOISE_US if self.on_device else thresholds.HOST_NOISE_US
        if self.times.shape[1] >= thresholds.MIN_REPETITIONS:
            noise = min(noise, thresholds.MIN_GAIN_US + thresholds.STANDARD_ERRORS * spread_us)
        return max(share * self.step_us, noise)

    def share(self, time_us: float) -> float:
        return min(float(time_us) / max(self.step_us, 1e-9), 1.0)

    def affected(self, times: Floats) -> list[int]:
        """The numbers of the ranks that have nearly as much of `times` as the worst."""
        is_affected = times >= thresholds.AFFECTED_SHARE * times.max()
        return [rank.number for rank, is_one in zip(self.ranks, is_affected.tolist(), strict=True) if is_one]

    @cached_property
    def may_be_waiting(self) -> bool:
        """Whether time in communication may be a wait for a rank that cannot be seen."""
        calls = [call for rank in self.ranks if rank.trace for call in rank.trace.collectives]
        unmatched = sum(call.held_up_us for call in calls if call.wait_us is None)
        return not self.is_whole or unmatched > thresholds.UNMATCHED_SHARE * sum(call.held_up_us for call in calls)
