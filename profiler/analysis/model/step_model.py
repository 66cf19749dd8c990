"""What every detector draws on: the ranks, their graph, and the job as it runs unrecorded."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import COLUMN, columns
from profiler.analysis.model.graph import Graph
from profiler.analysis.model.links import Floats
from profiler.analysis.model.replay import Replay, Scenario
from profiler.analysis.rank_facts import RankFacts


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
        waits = self.means[:, COLUMN["data_loading"]] >= thresholds.LEAST_GAIN * self.step_us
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
        if self.times.shape[1] >= thresholds.LEAST_REPETITIONS:
            noise = min(noise, thresholds.LEAST_GAIN_US + thresholds.STANDARD_ERRORS * spread_us)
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
